"""Store the optimizer's state in one file, or one for each shard, for any number of ranks."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.utils.errors import InputError

_FIRST_ROWS = "first_rows"


def save_moments(
    moments: Mapping[str, Tensor],
    first_rows: Mapping[str, int],
    folder: Path,
    shard: int | None = None,
) -> None:
    """`first_rows` says where in the whole tensor each shard begins, if not at the start."""
    name = "optimizer.safetensors" if shard is None else f"optimizer.{shard}.safetensors"
    metadata = {_FIRST_ROWS: json.dumps(first_rows)} if first_rows else None
    save_file(dict(moments), folder / name, metadata)


def has_moments(folder: Path) -> bool:
    return any(safe_open(path, "pt").keys() for path in folder.glob("optimizer.*"))


def load_moments(moments: Mapping[str, Tensor], starts: Mapping[str, int], folder: Path) -> None:
    """`starts` counts the values before each of these shards, which need not be whole rows."""
    filled = dict.fromkeys(moments, 0)
    for path in sorted(folder.glob("optimizer.*")):
        with safe_open(path, "pt") as file:
            first_rows = json.loads((file.metadata() or {}).get(_FIRST_ROWS, "{}"))
            keys = {*file.keys()}
        for name in moments:
            # Burnish 0.1 trained Qwen3.5 as a text-only class, whose names lack this part.
            key = name if name in keys else name.replace(".language_model.", ".")
            if key not in keys:
                continue
            # Opened for each tensor, so that the file is never mapped into memory all at once.
            with safe_open(path, "pt") as file:
                stored = file.get_tensor(key)
                offset = first_rows.get(key, 0) * math.prod(stored.shape[1:]) - starts.get(name, 0)
                filled[name] += _copy_overlap(moments[name].view(-1), stored.view(-1), offset)
    if lacking := [name for name, moment in moments.items() if filled[name] != moment.numel()]:
        raise InputError(
            f"{folder} lacks some of the optimizer's state, such as {lacking[0]}. With several "
            "nodes, the run folder must be on a file system that they share."
        )


def _copy_overlap(shard: Tensor, stored: Tensor, offset: int) -> int:
    """Copy from `stored`, which begins at `offset` in the shard, and return the values' count."""
    start, stop = max(0, offset), min(len(shard), offset + len(stored))
    return (
        shard[start:stop].copy_(stored[start - offset : stop - offset]).numel()
        if start < stop
        else 0
    )
