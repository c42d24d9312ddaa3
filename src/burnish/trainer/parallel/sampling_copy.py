"""Give the local engine, which runs no collectives, a whole model with no weight held twice.

Trained weights that are sharded are the exception, since their shards are the optimizer's.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from burnish.models import Policy
from burnish.models.load import prepare_policy
from burnish.trainer.optimizer import to_local
from burnish.trainer.parallel.ddp import DdpWorker
from burnish.trainer.parallel.unsharded import modules_for_sampling


def policy_for_sampling(worker: DdpWorker) -> Policy:
    """Return a policy on the trainer's own unsharded weights, and on the others gathered."""
    worker.onload_weights()
    sharded = {name: p for name, p in worker.policy.named_parameters() if to_local(p) is not p}
    policy = _gathered_copy(worker, sharded) if sharded else worker.policy
    worker._offloader.keep([*policy.parameters(), *policy.buffers()])
    return policy


@torch.no_grad()
def _gathered_copy(worker: DdpWorker, sharded: Mapping[str, Tensor]) -> Policy:
    policy = worker.policy
    copy, read = modules_for_sampling(policy), worker.weight_reader()
    for name, parameter in sharded.items():
        whole = copy.get_parameter(name).data = read(name).clone()
        if not parameter.requires_grad:  # The trainer did not know that it would sample.
            _make_view(parameter, whole, worker.rank)
    policy.load_state_dict({}, strict=False)  # After this, FSDP looks its shards up again.
    prepare_policy(copy.to(worker.config.hardware.device), worker.config.longest)
    return copy


@torch.no_grad()
def update_copy(worker: DdpWorker, copy: Policy) -> None:
    read = worker.weight_reader()
    for name, parameter in worker.optimizer.parameters.items():
        if (target := copy.get_parameter(name)) is not parameter:
            target.copy_(read(name))


def _make_view(parameter: Any, whole: Tensor, rank: int) -> None:
    """Replace a frozen weight's shard with its part of the whole, unless it is padded."""
    shard = to_local(parameter)
    if hasattr(parameter, "ds_tensor"):
        if len(part := whole.view(-1)[rank * len(shard) :][: len(shard)]) == len(shard):
            shard.data = part
        return
    mesh = parameter.device_mesh
    is_even = mesh.mesh_dim_names[-1] == "shards" and not len(whole) % mesh.shape[-1]
    if is_even and shard.device == whole.device:
        parameter._local_tensor = whole.chunk(mesh.shape[-1])[mesh.get_local_rank("shards")]
