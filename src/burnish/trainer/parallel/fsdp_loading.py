"""Shard a policy's weights with FSDP2, from outside, one layer at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard

from burnish.batch import build_batch
from burnish.config.parallel import ParallelConfig
from burnish.models import Hardware, ModelSpec, Policy
from burnish.models.dropout import add_dropout
from burnish.models.lazy_load import take_values
from burnish.models.load import prepare_policy
from burnish.models.moe.dispatch import patch_split_experts, stacked_experts, unwrap_experts
from burnish.models.moe.expert_weights import projection_names
from burnish.models.moe.packed import PackedWeights
from burnish.models.moe.parallel import ExpertGroup
from burnish.trainer.parallel.checks import check_experts
from burnish.trainer.parallel.dims import DUMMY_EPISODE, ParallelDims
from burnish.trainer.parallel.fsdp_votes import add_votes
from burnish.trainer.parallel.unsharded import frozen_weights, load_unsharded

_REDUCED = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load_sharded(
    source: ModelSpec,
    hardware: Hardware,
    longest: int,
    seed: int,
    dims: ParallelDims,
    samples_locally: bool = False,
) -> tuple[Policy, dict[str, Tensor]]:
    """Load as `load_policy` does. Shards are fp32, so only unsharded weights have masters."""
    stays_whole = partial(_whole_weights, dims=dims, samples_locally=samples_locally)
    policy, unsharded, masters = load_unsharded(
        source, hardware, seed, stays_whole, dims.updated_part
    )
    for module, _ in list(stacked_experts(policy.text_model)) if dims.experts else ():
        unsharded |= _split_experts(module, unsharded, hardware, dims)
    for layer in policy.layers if dims.shards_weights else ():
        _shard(layer, unsharded, hardware, dims.settings, dims.mesh)
    if dims.shards_weights or any(isinstance(m, FSDPModule) for m in policy.modules()):
        _shard(policy, unsharded, hardware, dims.settings, dims.mesh)
    for buffer in policy.buffers():
        buffer.data = buffer.data.to(hardware.device)
    with torch.no_grad(), resharding(policy):
        # The root's first pass leaves its weights gathered, for the probe to run the parts.
        policy.eval()(build_batch([DUMMY_EPISODE], hardware.device))
        prepare_policy(policy, longest)
    add_dropout(policy, source.settings.dropout)
    return policy, masters


@contextmanager
def resharding(policy: Policy) -> Iterator[None]:
    """Without a backward pass, gathered weights would stay, and go stale at the next update."""
    try:
        yield
    finally:
        for module in policy.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def reduced_dtype(settings: ParallelConfig) -> torch.dtype:
    return _REDUCED[settings.reduce_dtype]


def _whole_weights(policy: Policy, dims: ParallelDims, samples_locally: bool) -> set[nn.Parameter]:
    whole = {*frozen_weights(policy)} if samples_locally else set()
    if not dims.shards_weights:
        whole = {*policy.parameters()}
    # A critic has the policy's layout, but may be a dense model.
    if dims.experts is None or not any(stacked_experts(policy.text_model)):
        return whole
    check_experts(policy.hf_model, dims.experts.shape[2], dims.experts.shape[1])
    for module, experts in stacked_experts(policy.text_model):
        # Biases and adapters are small, and PEFT interleaves the experts' columns of B.
        whole |= {*module.parameters()}
        stacks = (getattr(experts, name) for name in projection_names(experts))
        whole -= {*stacks}
    return whole


def _split_experts(
    module: nn.Module, unsharded: set[nn.Parameter], hardware: Hardware, dims: ParallelDims
) -> set[nn.Parameter]:
    """Keep only this rank's experts of a layer, and return their weights if FSDP leaves them be."""
    assert dims.experts is not None
    (experts, projections), mesh = unwrap_experts(module), dims.experts["experts"]
    count = experts.num_experts // mesh.size()
    group = ExpertGroup(mesh.get_group(), mesh.get_local_rank(), mesh.size(), count)
    split = set()
    for name, projection in projections.items():
        if isinstance(projection.matrices, PackedWeights):
            projection.matrices.keep(group.held)
            continue
        weight = getattr(experts, name)
        held = _as_shard(take_values(weight)[group.held], weight.requires_grad, hardware)
        stack = DTensor.from_local(held.to(hardware.device, copy=True), mesh, [Shard(0)])
        setattr(experts, name, nn.Parameter(stack, weight.requires_grad))
        split.add(getattr(experts, name))
    patch_split_experts(module, group, hardware.matmul)
    replicas, shards, _ = dims.experts.shape
    is_sharded = dims.shards_weights and (shards > 1 or dims.settings.cpu_offload)
    if not ((split and is_sharded) or any(weight.requires_grad for weight in split)):
        return split
    # Even within one rank, FSDP lets fp32 shards serve as masters, with no lasting second copy.
    across = dims.experts["replicas", "shards"] if replicas > 1 else dims.experts["shards"]
    _shard(module, unsharded, hardware, dims.settings, across)
    return set()


def _as_shard(values: Tensor, is_trained: bool, hardware: Hardware) -> Tensor:
    rounded = values if hardware.has_master_weights else values.to(hardware.dtype)
    exact = torch.promote_types(hardware.dtype, torch.float32)
    return rounded.to(exact if is_trained else hardware.dtype)


def _shard(
    unit: nn.Module,
    unsharded: set[nn.Parameter],
    hardware: Hardware,
    settings: ParallelConfig,
    mesh: DeviceMesh,
) -> None:
    for parameter in (
        p for p in unit.parameters() if p not in unsharded and not isinstance(p, DTensor)
    ):
        parameter.data = _as_shard(take_values(parameter), parameter.requires_grad, hardware)
    on_gpu = hardware.device.type == "cuda"
    stays_gathered = settings.shard in ("gradients", "optimizer") and mesh.shape[-1] > 1
    sharded: Any = fully_shard(
        unit,
        mesh=mesh,
        reshard_after_forward=not (stays_gathered or isinstance(unit, Policy)),
        mp_policy=MixedPrecisionPolicy(
            hardware.dtype, reduced_dtype(settings), cast_forward_inputs=False
        ),
        offload_policy=CPUOffloadPolicy(on_gpu) if settings.cpu_offload else OffloadPolicy(),
        ignored_params=unsharded,
    )
    add_votes(sharded, mesh)
    # Losses are sums, so the ranks' gradients are added and not averaged.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    if hasattr(sharded, "set_reduce_scatter_unused_params"):  # From torch 2.13.
        sharded.set_reduce_scatter_unused_params(True, recurse=False)
