"""Write weights to safetensors files as they come. The library needs a whole file in memory."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.models.files.location import INDEX_SUFFIX, WEIGHTS_FILE
from burnish.runs.export.weights import Weights

_SHARD_BYTES = 5 * 10**9
_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def by_layer(weights: Weights) -> Iterator[dict[str, Tensor]]:
    """Group the weights, since a layer's may be stored joined. Each is emptied after its use."""
    for _, group in groupby(weights, lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0])):
        yield (layer := dict(group))
        layer.clear()


def write_shards(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, metadata: Mapping[str, str]
) -> None:
    """Write the tensors, and then read `metadata`, which producing them may have filled in."""
    headers: list[dict[str, Any]] = [{}]
    end = total = 0
    for name, tensor in tensors:
        if end and end + tensor.nbytes > _SHARD_BYTES:
            headers, end = [*headers, {}], 0
        start, end, total = end, end + tensor.nbytes, total + tensor.nbytes
        kind = _TYPE_NAMES[tensor.dtype]
        headers[-1][name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [start, end]}
        with (folder / f"{len(headers)}.data").open("ab") as file:
            file.write(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    files: dict[str, str] = {}
    for number, header in enumerate(headers, start=1):
        part = f"-{number:05}-of-{len(headers):05}." if headers[1:] else "."
        path, data = folder / WEIGHTS_FILE.replace(".", part), folder / f"{number}.data"
        text = json.dumps({"__metadata__": {"format": "pt", **metadata}} | header).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file, data.open("rb") as source:
            file.write(len(text).to_bytes(8, "little") + text)
            shutil.copyfileobj(source, file)
        data.unlink()
        files |= dict.fromkeys(header, path.name)
    if headers[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / (WEIGHTS_FILE + INDEX_SUFFIX)).write_text(json.dumps(index, indent=2) + "\n")
