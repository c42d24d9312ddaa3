"""Load a policy that is about to be sharded, and find the weights that stay unsharded."""

import torch
from torch import Tensor, nn

from burnish.models import Hardware, ModelSpec, Policy, nf4
from burnish.models.fp32_weights import frozen_in_fp32
from burnish.models.load import load_mapped
from burnish.models.moe.dispatch import patch_experts
from burnish.models.vision.tower import tower_parameters


def load_unsharded(
    source: ModelSpec, hardware: Hardware, seed: int
) -> tuple[Policy, set[nn.Parameter], dict[str, Tensor]]:
    """Return the policy, its unsharded weights and their masters. Only those are on the device.

    Quantized weights stay whole, and so does a vision tower, which each rank runs as often as it
    has images. So do the few frozen weights that are kept in fp32, since shards are gathered in
    one dtype.
    """
    policy = load_mapped(source, hardware, seed)
    patch_experts(policy, hardware.matmul)
    exact = frozen_in_fp32(policy.hf_model) if hardware.dtype.itemsize < 4 else set()
    whole = {*tower_parameters(policy.hf_model), *exact}
    whole |= {p for p in policy.parameters() if nf4.is_packed(p) or not p.numel()}
    masters = {
        name: parameter.detach().to(hardware.device, torch.float32, copy=True)
        for name, parameter in policy.named_parameters()
        if hardware.has_master_weights and parameter.requires_grad and parameter in whole
    }
    for parameter in (p for p in whole if not nf4.is_packed(p)):
        dtype = torch.float32 if parameter in exact else hardware.dtype
        parameter.data = parameter.data.to(hardware.device, dtype, copy=True)
    return policy, whole, masters
