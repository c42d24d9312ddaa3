"""Turn the SDK's tensors and chunks into arrays, tokens and images."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinker.proto import tinker_public_pb2 as pb

from burnish.batch import Image
from burnish.models import ModelSpec
from burnish.server.tinker.schemas import ImageChunk, TextChunk
from burnish.utils.errors import InputError, first_line

MAX_CELLS = 2**23
"""A request's targets are at most this many, also once its sparse tensors are dense."""
_DTYPES = {pb.DTYPE_FLOAT32: "<f4", pb.DTYPE_INT64: "<i8", pb.DTYPE_INT32: "<i4"}

Array = NDArray[Any]


def read_tensor(tensor: pb.Tensor) -> Array:
    """Return it dense. It raises `ValueError` or `LookupError` if its parts do not agree."""
    dtype, shape = _DTYPES[tensor.dtype], tuple(tensor.shape)
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(shape or -1)
    csr = tensor.sparse_csr
    starts, columns = (np.frombuffer(part, "<i8") for part in (csr.crow_indices, csr.col_indices))
    dense = np.zeros(checked_shape(shape), dtype)
    dense[sparse_cells(starts, columns)] = np.frombuffer(csr.values, dtype)
    return dense


def checked_shape(shape: Iterable[int]) -> tuple[int, int]:
    rows, columns = shape
    if max(rows, columns, rows * columns) > MAX_CELLS:  # Even an empty one is indexed by side.
        raise InputError(f"A tensor may have at most {MAX_CELLS:,} cells. Use fewer columns.")
    return rows, columns


def sparse_cells(starts: Array, columns: Array) -> tuple[Array, Array]:
    """Return the row and the column of each value of a CSR tensor."""
    if starts[0] or starts[-1] != len(columns) or (np.diff(starts) < 0).any():
        raise ValueError("the rows' starts do not fit the values")
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts)), columns


def read_chunk(chunk: pb.Chunk) -> TextChunk | ImageChunk:
    if chunk.HasField("encoded_text"):
        tokens = np.frombuffer(chunk.encoded_text.tokens, "<i4")
        return TextChunk.model_construct(tokens=tokens.tolist())
    if not chunk.HasField("image"):
        raise InputError("This server reads text and ImageChunk, but no pointers and no sound.")
    expected = chunk.image.expected_tokens if chunk.image.HasField("expected_tokens") else None
    return ImageChunk.model_construct(data=chunk.image.data, format="", expected_tokens=expected)


def read_input(
    chunks: Iterable[TextChunk | ImageChunk], model: ModelSpec, folder: Path
) -> tuple[tuple[int, ...], tuple[Image, ...]]:
    """Return the tokens, with the images' placeholders. The images are stored in `folder`."""
    tokens: list[int] = []
    images: list[Image] = []
    for chunk in chunks:
        if isinstance(chunk, TextChunk):
            tokens += chunk.tokens
            continue
        image, expansion = _read_image(chunk, model, folder)
        if tokens.count(image.placeholder) != sum(earlier.length for earlier in images):
            raise InputError("The text has the model's placeholder token before an image.")
        images.append(image)
        tokens += expansion
    if not tokens or min(tokens) < 0 or max(tokens) >= model.vocabulary:
        raise InputError(f"An input needs at least one token, of ids below {model.vocabulary}.")
    return tuple(tokens), tuple(images)


def _read_image(chunk: ImageChunk, model: ModelSpec, folder: Path) -> tuple[Image, list[int]]:
    """The chunk stands for the placeholders. The client writes the markers around them."""
    if (processor := model.processor) is None:
        raise InputError("This model reads no images.")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{Image.of(chunk.data, folder).digest:x}"
    path.write_bytes(chunk.data)
    image = Image.of(chunk.data, path)
    try:
        text = processor.text_for(image.open())
    except Exception as error:  # Each of PIL's decoders fails in its own way.
        reason = "it is not an image" if "identify" in str(error) else first_line(error)
        raise InputError(f"An image cannot be used: {reason}.") from None
    ids = processor.hf_processor.tokenizer.encode(text, add_special_tokens=False)
    places = [index for index, token in enumerate(ids) if token == processor.placeholder]
    ids = ids[places[0] : places[-1] + 1]
    if chunk.expected_tokens not in (None, len(ids)):
        raise InputError(
            f"expected_tokens is {chunk.expected_tokens}, but this image takes {len(ids)} tokens."
        )
    return replace(image, placeholder=processor.placeholder, length=len(places)), ids


def packed(values: Any, dtype: str) -> bytes:
    return np.asarray(values, dtype).tobytes()
