"""Turn a layer's weights into the tensors that a transformers folder stores, quantized or not."""

import json
import logging
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TorchAoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from burnish.models.lora.targets import expert_weights
from burnish.models.vision.tower import tower_modules
from burnish.utils.errors import InputError

log = logging.getLogger(__name__)

_GROUP = 32
_CLIPPINGS = (1.0, 0.93, 0.86)  # Clipping a group's largest value leaves finer steps for the rest.
_CHUNK_ROWS = 256


class Unquantized:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.metadata: dict[str, str] = {}

    def store(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self.model, layer)

    def config(self) -> Any:
        """Return the `quantization_config`, once every layer is stored."""


class _Quantized(Unquantized):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.sizes: Counter[bool] = Counter()  # It counts parameters, quantized and not.
        skipped = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
        self.linear = {
            f"{path}.weight": module
            for path, module in model.named_modules()
            if isinstance(module, nn.Linear) and should_convert_module(path, skipped)
        }

    def check_share(self) -> None:
        if not (share := self.sizes[True] / self.sizes.total()):
            kind = self.model.config.model_type
            raise InputError(f"quantize: this format has nothing to quantize in a {kind}.")
        if share < 0.5:
            log.warning("This format can quantize only %.0f%% of the weights.", 100 * share)


class Int8(_Quantized):
    """torchao's weight-only format, with a scale for each row of a linear layer."""

    def __init__(self, model: Any) -> None:
        from torchao.quantization import Int8WeightOnlyConfig

        super().__init__(model)
        self.settings = Int8WeightOnlyConfig(set_inductor_config=False)
        self.names: list[str] = []

    def store(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
        from torchao.quantization import quantize_

        for name, weight in layer.items():
            self.sizes[name in self.linear] += weight.numel()
            if name in self.linear:
                linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
                linear.weight = nn.Parameter(weight)
                quantize_(linear, self.settings)
                layer[name] = linear.weight
        tensors, metadata = flatten_tensor_state_dict(layer)
        self.names += layer
        self.metadata |= metadata | {"tensor_names": json.dumps(self.names)}
        return super().store(tensors)

    def config(self) -> Any:
        self.check_share()
        return TorchAoConfig(self.settings)


class Int4(_Quantized):
    """compressed-tensors' W4A16, which has one layout on every device, and kernels in vLLM."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        towers = tower_modules(model)
        self.chosen = {
            name
            for name, layer in self.linear.items()
            if layer not in towers and not any(size % _GROUP for size in layer.weight.shape)
        }
        experts = expert_weights(model)
        if not any(model.get_parameter(name).shape[-1] % _GROUP for name in experts):
            self.chosen |= {*experts}
        linear = (path for path, layer in model.named_modules() if isinstance(layer, nn.Linear))
        self.ignored = {path for path in linear if f"{path}.weight" not in self.chosen}

    def store(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = {}
        for is_chosen in (True, False):
            part = {name: w for name, w in layer.items() if (name in self.chosen) == is_chosen}
            for key, weight in super().store(part).items():
                is_matrix = weight.ndim == 2 and key.endswith(".weight")
                self.sizes[is_chosen and is_matrix] += weight.numel()
                if is_chosen and is_matrix:
                    packed, scales = zip(*map(_pack_int4, weight.split(_CHUNK_ROWS)), strict=True)
                    tensors[f"{key}_packed"] = torch.cat(packed)
                    tensors[f"{key}_scale"] = torch.cat(scales)
                    tensors[f"{key}_shape"] = torch.tensor(weight.shape)
                    continue
                tensors[key] = weight
                if is_matrix:  # vLLM goes by stored names, and takes routers for linear layers.
                    self.ignored.add(key.removesuffix(".weight"))
        return tensors

    def config(self) -> Any:
        self.check_share()
        weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
        scheme = {"targets": ["Linear"], "weights": weights | {"group_size": _GROUP}}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": scheme},
            "ignore": sorted(self.ignored),
        }


def _pack_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return eight codes to an int32, lowest first and offset by 8, and each group's scale."""
    groups = weight.float().unflatten(1, (-1, _GROUP))
    widest = torch.maximum(groups.amax(-1) / 7, groups.amin(-1) / -8)
    scales = torch.stack([widest * clipping for clipping in _CLIPPINGS]).to(weight.dtype)
    scales = scales.clamp(min=torch.finfo(weight.dtype).tiny)[..., None]
    codes = (groups / scales).round_().clamp_(-8, 7)
    best = (codes * scales).sub_(groups).square_().sum(-1, keepdim=True).argmin(0, keepdim=True)
    codes = codes.take_along_dim(best, 0).add_(8).to(torch.uint8).view(len(weight), -1)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    return packed.view(torch.int32), scales.take_along_dim(best, 0).view(len(weight), -1)


FORMATS = {None: Unquantized, "int8": Int8, "int4": Int4}
