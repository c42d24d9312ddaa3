"""Write weights to safetensors files as they come. The library needs a whole file in memory."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from burnish.models.files.location import INDEX_SUFFIX, WEIGHTS_FILE
from burnish.models.files.writer import TYPE_NAMES, bytes_of, encode_header
from burnish.runs.export.weights import Weights

_SHARD_BYTES = 5 * 10**9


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
        kind = TYPE_NAMES[tensor.dtype]
        headers[-1][name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [start, end]}
        with (folder / f"{len(headers)}.data").open("ab") as file:
            file.write(bytes_of(tensor))
    files: dict[str, str] = {}
    for number, header in enumerate(headers, start=1):
        part = f"-{number:05}-of-{len(headers):05}." if headers[1:] else "."
        path, data = folder / WEIGHTS_FILE.replace(".", part), folder / f"{number}.data"
        with path.open("wb") as file, data.open("rb") as source:
            file.write(encode_header(header, metadata))
            shutil.copyfileobj(source, file)
        data.unlink()
        files |= dict.fromkeys(header, path.name)
    if headers[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / (WEIGHTS_FILE + INDEX_SUFFIX)).write_text(json.dumps(index, indent=2) + "\n")
