"""Follow transformers in the few weights that it keeps in fp32, whatever the model's dtype."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from burnish.models.matmul import is_linear, weight_of, widened


def stays_in_fp32(hf_model: Any, name: str) -> bool:
    return any(part in name for part in hf_model._keep_in_fp32_modules_strict or ())


def frozen_in_fp32(hf_model: Any) -> set[nn.Parameter]:
    """Return the frozen weights that are never rounded, since PEFT would not round them either."""
    weights = (getattr(module, name) for module, name in _owners(hf_model))
    return {weight for weight in weights if not weight.requires_grad}


def compute_in_fp32(hf_model: Any) -> None:
    """Widen those that are trained in half precision for each use, as their modules expect.

    transformers does the same as it loads the saved model.
    """
    for module, name in [*_owners(hf_model)]:
        if is_linear(module):
            module.forward = partial(_linear, module)
        elif getattr(module, name).requires_grad and not isinstance(module, nn.Embedding):
            module.forward = partial(_with_widened, module, name, module.forward)


def computes_in_fp32(layer: nn.Module) -> bool:
    return getattr(layer.forward, "func", None) is _linear


def _owners(hf_model: Any) -> Iterator[tuple[nn.Module, str]]:
    """The head is left out. Its products are the largest, and run in the model's dtype."""
    head = {*layer.modules()} if (layer := hf_model.get_output_embeddings()) else set()
    for path, module in hf_model.named_modules() if hf_model._keep_in_fp32_modules_strict else ():
        for name, _ in () if module in head else module.named_parameters(recurse=False):
            if stays_in_fp32(hf_model, f"{path}.{name}".replace(".base_layer", "")):
                yield module, name


def _with_widened(
    module: Any, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    weight = module._parameters[name]  # It is looked up for each call, since sharding swaps it.
    module._parameters[name] = widened(weight)
    try:
        return forward(*args, **kwargs)
    finally:
        module._parameters[name] = weight


def _linear(layer: Any, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else widened(layer.bias)
    return F.linear(widened(x), widened(weight_of(layer)), bias).to(x.dtype)
