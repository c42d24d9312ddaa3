"""Write a GGUF file one tensor at a time, and read it back."""

import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from torch import Tensor

_CHUNK_VALUES = 2**20
_EXACT = ("ffn_gate_inp", "ssm_conv1d")  # llama.cpp wants routers and convolutions in fp32.
_EMBEDDINGS = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")


def write_file(
    path: Path,
    arch: str,
    kind: str,
    settings: Mapping[str, Any],
    tensors: Iterable[tuple[str, Tensor]],
) -> None:
    writer: Any = gguf.GGUFWriter(path, arch)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in settings.items():
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    # The header lists the tensors, so they wait in a file. The system's own may be in memory.
    with TemporaryFile(dir=path.parent) as writer.temp_file:
        for name, tensor in tensors:
            stored = _stored_type(name, tensor.shape, Type[kind.upper()])
            rows, size = tensor.reshape(-1, tensor.shape[-1]), 0
            for chunk in rows.split(max(1, _CHUNK_VALUES // rows.shape[1])):
                encoded = gguf.quantize(chunk.float().contiguous().numpy(), stored)
                size += writer.temp_file.write(encoded.tobytes())
            writer.write_padding(writer.temp_file, size)
            writer.add_tensor_info(name, tensor.shape, np.float32, size, stored)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _stored_type(name: str, shape: torch.Size, wanted: Any) -> Any:
    if len(shape) == 1 or any(part in name for part in _EXACT):
        return Type.F32
    if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    return Type.Q8_0 if wanted == Type.Q4_0 and name in _EMBEDDINGS else wanted


class StoredFile(gguf.GGUFReader):
    """It passes over arrays, of which the package would make several objects for each token."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path, self._by_name = path, {tensor.name: tensor for tensor in self.tensors}

    def setting(self, key: str) -> Any:
        field = self.get_field(key)
        return field and field.contents()

    def read(self, name: str) -> Tensor:
        tensor = self._by_name[name]
        # Pages that were read through the memory map would stay in memory.
        data = np.fromfile(self._path, np.uint8, tensor.n_bytes, offset=tensor.data_offset)
        values = torch.empty(tensor.shape[::-1].tolist())
        rows = values.view(-1, values.shape[-1])
        encoded, step = data.reshape(len(rows), -1), max(1, _CHUNK_VALUES // rows.shape[1])
        for start in range(0, len(rows), step):
            decoded = gguf.dequantize(encoded[start : start + step], tensor.tensor_type)
            rows[start : start + step] = torch.from_numpy(decoded)
        return values

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        (item_type, count), end = struct.unpack_from("<IQ", data, orig_offs), int(orig_offs) + 12
        if item_type == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[GGUFValueType(item_type)]).itemsize
        return end - orig_offs, [], [], []
