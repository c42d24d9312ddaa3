"""Write the policy's weights where servers can load them."""

import json
import os
import shutil
import uuid
import weakref
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import xxhash

from burnish.batch import Episode
from burnish.config.engine import SyncRoute
from burnish.sampling.remote.buckets import Bucket
from burnish.sampling.remote.changed_files import ChangedFiles
from burnish.sampling.remote.checks import TRAINED_ROWS, EngineSpec
from burnish.sampling.remote.client import LABEL_PREFIX, WeightSnapshot
from burnish.storage.dir_handle import DirHandle
from burnish.utils.errors import InputError, WriteError, report_write_errors


class ServedModel(Protocol):
    """The model in training."""

    @property
    def version(self) -> int: ...
    def save_weights(self, folder: Path) -> None: ...
    def save_metadata(self, folder: Path) -> None: ...
    def buckets(self, gpus: Sequence[int] = (), zeros: bool = False) -> Generator[Bucket]: ...
    def logprobs(self, episode: Episode, temperature: float) -> list[float]: ...
    def make_room(self, release_cache: bool) -> None: ...


class WeightSync:
    """Each copy has a path of its own, so no network file system can show an old one for it."""

    def __init__(self, spec: EngineSpec, model: ServedModel) -> None:
        self._is_adapter, self._model = spec.model.settings.lora is not None, model
        run = spec.folder.resolve()
        self.owner = f"{LABEL_PREFIX}{xxhash.xxh32_hexdigest(bytes(run))}"
        shared = spec.config.weights_folder
        self._shared = Path(shared).expanduser().resolve() / self.owner if shared else None
        run.mkdir(parents=True, exist_ok=True)
        self._run = DirHandle(run)
        weakref.finalize(self, self._run.close)
        self._labels: list[str] = []
        self._files = ChangedFiles()
        self._metadata_name, self._has_metadata = f"metadata-{uuid.uuid4().hex[:8]}", False
        self.clear()

    @property
    def _root(self) -> Path:
        return self._shared or self._run.path() / "serving"

    def publish(self, version: int, route: SyncRoute, copy: Path | None = None) -> WeightSnapshot:
        """Write the trainer's weights, or link those in `copy`, under a new label.

        If the route takes all weights from the trainer itself, only the label is new.
        """
        label = f"{self.owner}-v{version}-{uuid.uuid4().hex[:8]}"
        folder = self._root / label
        weights = WeightSnapshot(folder, label, self.owner, version, self._is_adapter, route)
        with report_write_errors(folder):
            if weights.is_streamed:
                return replace(weights, folder=self._metadata())
            self._labels.append(label)
            self._write(folder, copy)
            for file in folder.glob("*.safetensors"):  # Written for their owner's eyes only.
                file.chmod(folder.stat().st_mode & 0o666)
            self._retire()
        if self._is_adapter and _trains_rows(folder):
            raise InputError(f"{TRAINED_ROWS}.")
        return weights

    def keep_last(self, folder: Path) -> None:
        shutil.copytree(self._root / self._labels[-1], folder, copy_function=_link)

    def clear(self) -> None:
        with suppress(WriteError):  # The run's folder has been deleted.
            shutil.rmtree(self._root, ignore_errors=True)

    def _write(self, folder: Path, copy: Path | None) -> None:
        if copy:
            self._files.forget()
            shutil.copytree(copy, folder, copy_function=_link)
        elif self._is_adapter:
            folder.mkdir(parents=True)
            self._model.save_weights(folder)
        else:
            shutil.copytree(self._metadata(), folder, copy_function=_link)
            with closing(self._model.buckets()) as buckets:
                self._files.write(buckets, folder)

    def _metadata(self) -> Path:
        """Return a folder with all files of the model but its weights."""
        folder = self._root / self._metadata_name
        if not self._has_metadata:
            folder.mkdir(parents=True, exist_ok=True)
            self._model.save_metadata(folder)
            self._has_metadata = True
        return folder

    def _retire(self) -> None:
        """Servers were started on the first copy's config and tokenizer, so those stay."""
        for first in self._labels[:-1][:1]:
            for file in (self._root / first).glob("*.safetensors"):
                file.unlink()
        while len(self._labels) > 2:
            shutil.rmtree(self._root / self._labels.pop(1), ignore_errors=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without links.
        shutil.copy(source, target)


def _trains_rows(adapter: Path) -> bool:
    """Which rows train_tokens: auto takes is known only once the weights are loaded."""
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    return bool(config.get("trainable_token_indices"))
