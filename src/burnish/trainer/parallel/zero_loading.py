"""Load a policy for ZeRO: unsharded for stages 1 and 2, and sharded layer by layer for stage 3."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from burnish.config.parallel import ParallelConfig
from burnish.models import Hardware, ModelSpec, Policy
from burnish.models.dropout import add_dropout
from burnish.models.lazy_load import take_values
from burnish.models.load import prepare_policy
from burnish.models.vision.tower import tower_parameters
from burnish.trainer.parallel.checks import refuse_separate_experts
from burnish.trainer.parallel.unsharded import (
    frozen_weights,
    load_unsharded,
)
from burnish.trainer.parallel.zero_engine import Unit, import_deepspeed, partition


def load_for_zero(
    source: ModelSpec,
    hardware: Hardware,
    longest: int,
    seed: int,
    settings: ParallelConfig,
    samples_locally: bool,
) -> tuple[Policy, dict[str, Tensor]]:
    """Load as `load_policy` does, but leave the masters that ZeRO will shard unconverted."""
    stays_whole = frozen_weights if samples_locally else None
    policy, whole, masters = load_unsharded(source, hardware, seed, stays_whole)
    refuse_separate_experts(policy)
    for name, parameter in policy.named_parameters():
        if hardware.has_master_weights and parameter.requires_grad:
            # A deferred weight is read again for its master, so that they are never all held.
            masters.setdefault(name, copy(parameter))
    placed = set(whole)
    for unit in (*policy.layers, policy):
        unplaced = [p for p in unit.parameters() if p not in placed]
        for parameter in unplaced:
            parameter.data = take_values(parameter).to(hardware.device, hardware.dtype, copy=True)
        if settings.stage == 3:
            partition(unplaced, settings, hardware)
        placed.update(unplaced)
    policy.to(hardware.device)
    with torch.no_grad(), _gathering(policy) if settings.stage == 3 else ExitStack():
        prepare_policy(policy, longest)
    add_dropout(policy, source.settings.dropout)
    return policy, masters


def root_of(policy: Policy, stage: int) -> Unit:
    """Return what DeepSpeed wraps. Stage 3 gathers the ends for a pass, and each layer in turn."""
    if stage < 3:
        tower = set(tower_parameters(policy.hf_model))
        trained = (p for p in policy.parameters() if p.requires_grad and p not in tower)
        return Unit(policy.__call__, trained)
    units = {layer: Unit(layer.forward, _sharded(layer)) for layer in policy.layers}
    for layer, unit in units.items():
        layer.forward = unit.__call__
    return Unit(policy.__call__, _ends(policy), units.values())


def _ends(policy: Policy) -> list[nn.Parameter]:
    inner = {p for layer in policy.layers for p in layer.parameters()}
    return [p for p in _sharded(policy) if p not in inner]


def _sharded(module: nn.Module) -> list[nn.Parameter]:
    """DeepSpeed would round and shard any other weight that it was shown."""
    return [p for p in module.parameters() if hasattr(p, "ds_tensor")]


@contextmanager
def _gathering(policy: Policy) -> Iterator[None]:
    """Let the probe run the model's parts before there is an engine.

    A sharded weight looks empty, and kernels are chosen by norms' widths, so vectors stay whole.
    """
    zero = import_deepspeed(policy.hardware.device.type).zero
    matrices = {
        layer: [p for p in layer.parameters() if len(getattr(p, "ds_shape", ())) > 1]
        for layer in policy.layers
    }
    large = {p for weights in matrices.values() for p in weights}
    rest = [p for p in policy.parameters() if hasattr(p, "ds_shape") and p not in large]

    def enter(layer: nn.Module, inputs: Sequence[Any]) -> None:
        current.enter_context(zero.GatheredParameters(matrices[layer]))

    with ExitStack() as hooks, ExitStack() as current:
        hooks.enter_context(zero.GatheredParameters(rest))
        for layer in matrices:
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(lambda *_: current.close()))
        yield
