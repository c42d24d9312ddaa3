"""Write a model again and again, each time to a new folder, but only the tensors that changed."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import count
from pathlib import Path

import xxhash
from torch import Tensor

from burnish.models.files.location import INDEX_SUFFIX, WEIGHTS_FILE
from burnish.models.files.writer import TensorWriter
from burnish.sampling.remote.buckets import Bucket, Entry, unpack


class ChangedFiles:
    """A file whose tensors are all unchanged moves on to the new folder.

    Every folder holds the whole model, since vLLM fills the missing parts of a fused layer with
    whatever was in memory. Both servers read all of a file, so none may hold an outdated tensor.
    """

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}
        self._digests: dict[str, bytes] = {}
        self._numbers = count(1)

    def write(self, buckets: Iterable[Bucket], folder: Path) -> None:
        """Old files go as new ones come, so the disk needs room for only one copy."""
        earlier, self._files = self._files, {}  # After a failure, everything is written again.
        files: dict[str, Path] = {}
        total = 0
        for bucket in buckets:
            files |= self._write_bucket(bucket.data.cpu(), bucket.entries, earlier, folder)
            total += len(bucket.data)
        places = {name: file.name for name, file in files.items()}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / (WEIGHTS_FILE + INDEX_SUFFIX)).write_text(json.dumps(index))
        self._files = files

    def forget(self) -> None:
        self._files = {}

    def _write_bucket(
        self, data: Tensor, entries: Sequence[Entry], earlier: Mapping[str, Path], folder: Path
    ) -> dict[str, Path]:
        content = data.numpy().data
        digests = {e.name: xxhash.xxh3_128_digest(content[e.start : e.stop]) for e in entries}
        same = {name for name in digests if digests[name] == self._digests.get(name)}
        self._digests |= digests
        old = {name: earlier[name] for name in digests if name in earlier}
        outdated = {file for name, file in old.items() if name not in same}
        for file in {*old.values()}:
            file.unlink() if file in outdated else file.rename(folder / file.name)
        files = {name: folder / file.name for name, file in old.items() if file not in outdated}
        # Unchanged tensors leave an outdated file for one of their own, which can then stay.
        rest = [entry for entry in entries if entry.name not in files]
        for is_same in (True, False):
            if tensors := {e.name: unpack(data, e) for e in rest if (e.name in same) == is_same}:
                path = folder / WEIGHTS_FILE.replace(".", f"-{next(self._numbers):07}.")
                _save(tensors, path)
                files |= dict.fromkeys(tensors, path)
        return files


def _save(tensors: Mapping[str, Tensor], path: Path) -> None:
    with closing(TensorWriter()) as writer:
        writer.create(path, tensors)
        for name, tensor in tensors.items():
            writer.put(path, name, tensor)
        writer.flush()
