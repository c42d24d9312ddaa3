"""Store the optimizer's state with `torch.distributed.checkpoint`, for any number of ranks.

Its planner decides which rank writes which chunk, and its resharding what a rank reads. The files
are in its safetensors format, in which each says where its chunks belong. Its own storage is not
used: one kind unpickles what it reads, and the other builds each file in memory, holding the GIL.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from torch import Size, Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultSavePlanner,
    SavePlan,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from burnish.models.files.location import report_load_errors
from burnish.models.files.writer import TensorWriter
from burnish.utils.errors import InputError

_SHARDING, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"
_FIRST_ROWS = "first_rows"  # Format 1 has this in place of the offsets.


@dataclass(frozen=True)
class Shard:
    """The place of a rank's values in a whole tensor: a range of it, once it is flattened."""

    shape: Size
    start: int = 0

    def chunks(self, values: Tensor) -> Iterator[tuple[ChunkStorageMetadata, Tensor]]:
        """Cut the values into rectangular views. Whole rows are one, and ZeRO's ranges a few."""
        if values.shape == self.shape and values.numel():
            yield ChunkStorageMetadata(Size([0] * values.ndim), self.shape), values
            return
        boxes = [*_boxes(self.shape, self.start, self.start + values.numel())]
        parts = values.view(-1).split([math.prod(sizes) for _, sizes in boxes] or [0])
        for (offsets, sizes), part in zip(boxes, parts, strict=False):
            yield ChunkStorageMetadata(Size(offsets), Size(sizes)), part.view(sizes)


def write_moments(
    moments: Mapping[str, Tensor],
    shards: Mapping[str, Shard],
    writer: TensorWriter,
    folder: Path,
    rank: int,
    gather: Callable[[SavePlan], list[SavePlan]],
) -> None:
    """Give the writer this rank's chunks. Those that several ranks hold are spread over them."""
    items, views = [], {}
    for key, moment in moments.items():
        shard = shards.get(key, Shard(moment.shape))
        for chunk, view in shard.chunks(moment):
            views[index := MetadataIndex(key, chunk.offsets)] = view
            data = TensorWriteData(chunk, TensorProperties(moment.dtype), shard.shape)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
    planner = DefaultSavePlanner(flatten_state_dict=False)
    plans, _ = planner.create_global_plan(gather(SavePlan(items)))
    # A file holds one chunk of a tensor, so any further chunks go into further files.
    files: defaultdict[int, list[MetadataIndex]] = defaultdict(list, {0: []})
    seen: Counter[str] = Counter()
    for item in plans[rank].items:
        files[seen[item.index.fqn]].append(item.index)
        seen[item.index.fqn] += 1
    for number, indices in files.items():
        suffix = f".{rank}" * (len(plans) > 1) + f"-{number}" * (number > 0)
        path = folder / f"optimizer{suffix}.safetensors"
        sharding = json.dumps({index.fqn: {_OFFSETS: index.offset} for index in indices})
        writer.create(path, {index.fqn: views[index] for index in indices}, {_SHARDING: sharding})
        for index in indices:
            writer.put(path, index.fqn, views[index])


def has_moments(folder: Path) -> bool:
    return any(safe_open(path, "pt").keys() for path in folder.glob("optimizer.*"))


def load_moments(moments: Mapping[str, Tensor], shards: Mapping[str, Shard], folder: Path) -> None:
    """Fill each moment from the stored chunks that overlap it. One without a shard is whole."""
    with report_load_errors(str(folder), "checkpoint"):
        stored = _stored_chunks(folder)
        for name, moment in moments.items():
            # Burnish 0.1 trained Qwen3.5 as a text-only class, whose names lack this part.
            key = name if name in stored else name.replace(".language_model.", ".")
            if _fill(moment, shards.get(name, Shard(moment.shape)), key, stored) != moment.numel():
                raise InputError(
                    f"{folder} lacks some of the optimizer's state, such as {name}. With several "
                    "nodes, the run folder must be on a file system that they share."
                )


_Stored = Mapping[str, Sequence[tuple[ChunkStorageMetadata, Path]]]


def _stored_chunks(folder: Path) -> _Stored:
    chunks = defaultdict(list)
    for path in sorted(folder.glob("optimizer.*")):
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            sharding, rows = (json.loads(metadata.get(k, "{}")) for k in (_SHARDING, _FIRST_ROWS))
            for key in file.keys():  # noqa: SIM118
                sizes = file.get_slice(key).get_shape()
                offsets = [rows.get(key, 0), *[0] * len(sizes)][: len(sizes)]
                offsets = sharding[key][_OFFSETS] if sharding else offsets
                if math.prod(sizes):
                    chunks[key].append((ChunkStorageMetadata(Size(offsets), Size(sizes)), path))
    return chunks


def _fill(moment: Tensor, shard: Shard, key: str, stored: _Stored) -> int:
    """Return the number of values that were found."""
    own, found, count = [*shard.chunks(moment)], stored.get(key, ()), 0
    saved = TensorStorageMetadata(TensorProperties(), shard.shape, [chunk for chunk, _ in found])
    if not shard.shape:  # Format 1 stored ZeRO's scalars as vectors.
        saved.chunks = [ChunkStorageMetadata(Size(), Size()) for _ in found]
    for read in create_read_items_for_chunk_list(key, saved, [chunk for chunk, _ in own]):
        path, view = found[read.storage_index.index or 0][1], own[read.dest_index.index or 0][1]
        # Opened for each chunk, so that the file is never mapped into memory all at once.
        with safe_open(path, "pt") as file:
            source = _window(file.get_tensor(key), read.storage_offsets, read.lengths)
            target = _window(view, read.dest_offsets, read.lengths)
            count += target.copy_(source.reshape(read.lengths)).numel()
    return count


def _window(tensor: Tensor, offsets: Size, lengths: Size) -> Tensor:
    return tensor[tuple(slice(o, o + n) for o, n in zip(offsets, lengths, strict=True))]


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield in order the offsets and sizes of the boxes that make up a range of flat values."""
    while start < stop:
        if not shape:
            yield [], []
            return
        width = math.prod(shape[1:])
        row, column = divmod(start, width)
        if column == 0 and (rows := (stop - start) // width):
            yield [row, *[0] * len(shape[1:])], [rows, *shape[1:]]
            start += rows * width
        else:
            end = min(width, column + stop - start)
            yield from (([row, *o], [1, *s]) for o, s in _boxes(shape[1:], column, end))
            start += end - column
