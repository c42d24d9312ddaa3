"""Find a model or tokenizer: in a folder, on the Hub, or in the Hub's cache."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import (
    _CACHED_NO_EXIST,
    get_hf_file_metadata,
    get_safetensors_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub import errors as hub_errors
from safetensors import safe_open

from burnish.models.files import fingerprints
from burnish.utils.errors import BurnishError, InputError, first_line

ADAPTER_MARKER = "adapter_config.json"
MODEL_MARKERS = ("config.json", ADAPTER_MARKER)
BASE_FILE = "base_model.json"
"""This file beside an adapter holds its base's fingerprint, overrides, dtype and quantization."""
WEIGHTS_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"

_SAFETENSORS_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Location:
    """A model or tokenizer that has been found, in a folder or on the Hub."""

    name: str  # This is a Hub id or an absolute path.
    marker: Path  # This is the local copy of the file by which it was recognized.
    commit: str | None = None
    offline: bool = False
    stamps: tuple[fingerprints.FileStamp, ...] = ()  # They were taken when it was found.
    rounding: torch.dtype | None = None
    """Rounding the stored values to this dtype gives the trained weights."""
    recorded: str | None = None  # A resumed run knows the model by this sampled fingerprint.

    @property
    def hub_kwargs(self) -> dict[str, Any]:
        return {"revision": self.commit, "local_files_only": self.offline}

    def file(self, name: str) -> Path | None:
        """Return the local copy of one of its files, or None if it has no such file."""
        if not self.commit:
            return path if (path := self.marker.with_name(name)).exists() else None
        if try_to_load_from_cache(self.name, name, revision=self.commit) is _CACHED_NO_EXIST:
            return None  # A commit never changes, so the Hub need not be asked again.
        try:
            return Path(hf_hub_download(self.name, name, **self.hub_kwargs))
        except hub_errors.EntryNotFoundError:
            return None

    def json(self, name: str) -> dict[str, Any]:
        """Read one of its files. The result is empty if there is no such file."""
        return dict(json.loads(path.read_bytes())) if (path := self.file(name)) else {}

    def weight_files(self, name: str = WEIGHTS_FILE) -> list[Path]:
        """Return that file, or else the shards that its index lists, or else nothing."""
        if single := self.file(name):
            return [single]
        paths = []
        for shard in sorted({*self.json(name + INDEX_SUFFIX).get("weight_map", {}).values()}):
            if (path := self.file(shard)) is None:
                raise InputError(
                    f"model.name: {self.name} lacks its weights file {shard}. Restore it."
                )
            paths.append(path)
        return paths

    def tensor_files(self) -> dict[str, Path]:
        """Return the safetensors file that holds each weight, by the weight's name."""
        files: dict[str, Path] = {}
        for path in self.weight_files():
            with safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        return files

    def tensor_names(self) -> list[str]:
        """Return the names in its safetensors files, without downloading those."""
        if self.commit:
            if index := self.json(WEIGHTS_FILE + INDEX_SUFFIX):
                return [*index["weight_map"]]
            cached = try_to_load_from_cache(self.name, WEIGHTS_FILE, revision=self.commit)
            if cached is None and not self.offline:
                return [*get_safetensors_metadata(self.name, revision=self.commit).weight_map]
        return [*self.tensor_files()]

    def fingerprint(self) -> str:
        """Return the Hub commit, or a hash of the folder's config and weights."""
        return self.commit or self.recorded or fingerprints.fingerprint(self.stamps)

    def sampled_fingerprint(self) -> str:
        return self.commit or fingerprints.sampled_fingerprint(self.marker)

    def matches(self, fingerprint: str) -> bool:
        return fingerprint == self.sampled_fingerprint() or fingerprint == self.fingerprint()


def locate(name: str, revision: str | None, markers: tuple[str, ...], key: str) -> Location:
    """Find the folder or Hub repository that holds a marker file. Errors name the setting `key`."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return _in_folder(folder, markers, key)
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{key}: there is no folder {name}. Give a folder or a Hub id.")
    failure: Exception | None = None
    for marker in markers:
        try:
            found = get_hf_file_metadata(hf_hub_url(name, marker, revision=revision), timeout=10)
            cached = try_to_load_from_cache(name, marker, revision=revision)
            if isinstance(cached, str) and Path(cached).parent.name == found.commit_hash:
                return Location(name, Path(cached), found.commit_hash)
            return _from_hub(name, revision, marker, offline=False)
        except Exception as error:  # The Hub's client raises its HTTP library's errors as well.
            failure = error
            if not isinstance(error, hub_errors.RemoteEntryNotFoundError):
                break
    for marker in markers:
        with suppress(OSError, ValueError):
            return _from_hub(name, revision, marker, offline=True)
    raise InputError(f"{key}: {_explain(failure, name, revision, markers[0])}")


def stored_dtype(location: Location) -> torch.dtype | None:
    """Return the dtype of its safetensors weights, or None unless they all have the same one."""
    sizes = stored_sizes(location)
    return _SAFETENSORS_DTYPES.get(sizes.popitem()[0]) if len(sizes) == 1 else None


def stored_sizes(location: Location) -> Counter[str]:
    """Count the values in its safetensors files, by safetensors' name for their dtype."""
    sizes: Counter[str] = Counter()
    with suppress(InputError):
        for path in location.weight_files():
            with safe_open(path, "pt") as file:
                for tensor in map(file.get_slice, file.keys()):
                    sizes[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return sizes


@contextmanager
def report_load_errors(name: str, key: str = "model.name") -> Iterator[None]:
    """Turn the errors of reading a model's files into an `InputError`."""
    try:
        yield
    except (BurnishError, MemoryError):
        raise
    except Exception as error:  # Damaged files surface as many types, some of them bare.
        if "out of memory" in str(error):
            raise
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{key}: {name} needs its own Python code to run. "
                "If you trust that code, set model.trust_remote_code=true."
            ) from None
        cause = first_line(error)
        if cause.endswith(":"):  # torch lists what does not fit on the lines that follow.
            cause = " ".join(" ".join(str(error).strip().splitlines()[:2]).split()).rstrip(".")
        raise InputError(f"{key}: {name} cannot be loaded: {cause}.") from error


def _in_folder(folder: Path, markers: tuple[str, ...], key: str) -> Location:
    # A run folder stands for the model that the run produced.
    for candidate in (folder.resolve(), folder.resolve() / "model"):
        for marker in markers:
            if (candidate / marker).is_file():
                stamps = fingerprints.stamp_model(candidate / marker)
                return Location(str(candidate), candidate / marker, stamps=stamps)
    advice = "Give a folder that transformers saved."
    if any(folder.glob("*.gguf")):
        advice = "Burnish does not read GGUF, so give the run, or open that file in llama.cpp."
    raise InputError(f"{key}: {folder} holds no {markers[0]}. {advice}")


def _from_hub(name: str, revision: str | None, marker: str, offline: bool) -> Location:
    path = Path(hf_hub_download(name, marker, revision=revision, local_files_only=offline))
    return Location(name, path, path.parent.name, offline)


def _explain(failure: Exception | None, name: str, revision: str | None, marker: str) -> str:
    match failure:
        case hub_errors.GatedRepoError():
            return (
                f"{name} is gated. Request access at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case hub_errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r}. Check model.revision."
        case hub_errors.RemoteEntryNotFoundError():
            return f"{name} on the Hub holds no {marker}. Check the name."
        case hub_errors.HfHubHTTPError() if failure.response.status_code == 429:
            return (
                f"{name} is not cached, and the Hub is limiting your requests. Try again in a few "
                "minutes; `hf auth login` or HF_TOKEN raises the limit."
            )
        case hub_errors.HfHubHTTPError() if failure.response.status_code >= 500:
            pass  # This counts as out of reach.
        case hub_errors.HfHubHTTPError() | hub_errors.HFValidationError():
            return (
                f"{name} was not found, as a folder or on the Hub. Check the spelling; "
                "for a private model, run `hf auth login` or set HF_TOKEN."
            )
    reason = first_line(failure) if failure else ""
    return f"{name} is neither a folder nor cached, and the Hub is out of reach ({reason})."
