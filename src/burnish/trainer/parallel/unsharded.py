"""Load a policy that is about to be sharded, and find the weights that stay unsharded."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from burnish.models import Hardware, ModelSpec, Policy, nf4
from burnish.models.fp32_weights import frozen_in_fp32
from burnish.models.lazy_load import take_values
from burnish.models.load import load_mapped
from burnish.models.moe.dispatch import patch_experts
from burnish.models.vision.tower import tower_parameters

StaysWhole = Callable[[Policy], Iterable[nn.Parameter]]

_copies: WeakKeyDictionary[Policy, Policy] = WeakKeyDictionary()


def load_unsharded(
    source: ModelSpec,
    hardware: Hardware,
    seed: int,
    stays_whole: StaysWhole | None = None,
    updated_part: Callable[[Tensor], Tensor] = lambda weight: weight,
) -> tuple[Policy, set[nn.Parameter], dict[str, Tensor]]:
    """Return the policy, its unsharded weights and their masters. Only those are on the device.

    Besides the caller's choice, quantized weights stay whole, and so does a vision tower, which
    each rank runs as often as it has images. So do the few frozen weights that are kept in fp32,
    since shards are gathered in one dtype. Masters are kept for each weight's `updated_part`. The
    caller gets the other weights with `take_values`.
    """
    policy = load_mapped(source, hardware, seed, defers=True)
    patch_experts(policy, hardware.matmul)
    exact = frozen_in_fp32(policy.hf_model) if hardware.dtype.itemsize < 4 else set()
    whole = {
        *(stays_whole(policy) if stays_whole else ()),
        *tower_parameters(policy.hf_model),
        *exact,
    }
    whole |= {p for p in policy.parameters() if nf4.is_packed(p) or not p.numel()}
    masters = {}
    for name, parameter in policy.named_parameters():
        if parameter not in whole or nf4.is_packed(parameter):
            continue
        values = take_values(parameter)
        if hardware.has_master_weights and parameter.requires_grad:
            masters[name] = updated_part(values).to(hardware.device, torch.float32, copy=True)
        dtype = torch.float32 if parameter in exact else hardware.dtype
        parameter.data = values.to(hardware.device, dtype, copy=True)
    if not whole.issuperset(policy.parameters()):
        _copies[policy] = _copy_modules(policy, whole, source)
    return policy, whole, masters


def frozen_weights(policy: Policy) -> list[nn.Parameter]:
    return [parameter for parameter in policy.parameters() if not parameter.requires_grad]


def modules_for_sampling(policy: Policy) -> Policy:
    """Return a copy of the modules, from before a sharding library added its hooks to them.

    It has the policy's own unsharded weights, and an empty parameter for each of the others.
    """
    return _copies[policy]


def _copy_modules(policy: Policy, whole: set[nn.Parameter], source: ModelSpec) -> Policy:
    tables = (v for m in policy.modules() for v in vars(m).values() if isinstance(v, dict))
    shared: dict[int, Any] = {
        id(value): value for table in tables for value in table.values() if torch.is_tensor(value)
    }
    for parameter in (p for p in policy.parameters() if p not in whole):
        shared[id(parameter)] = nn.Parameter(torch.empty(0), parameter.requires_grad)
    return deepcopy(policy, shared | {id(source.processor): source.processor})
