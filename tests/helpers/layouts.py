"""Measure one update of a trainer on several ranks: its gradient, traffic and storages."""

from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import burnish
from burnish.models import tiling
from burnish.trainer.optimizer import to_local
from burnish.utils import interrupt
from burnish.utils.errors import Interrupted
from tests.helpers import reference

PAIRS = reference.random_pairs(prompts=2, samples=4, longest=6)
EPISODES = [episode.with_values(weight=1 / 20) for episode in reference.episodes_of(PAIRS)]
_MANY_ROUNDS = [burnish.Episode([n] * 9, weights=[0] + [1] * 8) for n in range(4, 10)]
_LR = 1024  # So large that the weights' rounding hides nothing of the gradient.


def trainer_for(model, layout, cluster, **options):
    parallel = {"processes": cluster.place.size, "expert": 1, **layout}
    options = {"precision": "fp32", "micro_batch_tokens": 8, "max_length": 64, **options}
    optimizer = {"name": "sgd", "max_grad_norm": None}
    return burnish.Trainer(model, optimizer=optimizer, parallel=parallel, device="cpu", **options)


def save_update(output, model, layout, options, episodes, cluster):
    """Write the weights, gradient and norm of an update in two calls, around one that fails."""
    with (
        cluster.entering(_small_tiles),
        trainer_for(model, layout, cluster, **options) as trainer,
    ):
        if options.get("lora"):  # The first update makes B, and so the gradient of A, non-zero.
            trainer.forward_backward(EPISODES)
            trainer.optim_step(lr=0.1)
        before = trainer.worker.on_every_rank(_weights)
        trainer.forward_backward(EPISODES[:episodes][:2])
        with suppress(Interrupted), interrupt.checking_with(_second_fails()):
            trainer.forward_backward(_MANY_ROUNDS)
            raise AssertionError("The call had a single round of micro-batches.")
        trainer.forward_backward(EPISODES[:episodes][2:])
        norm = trainer.optim_step(lr=_LR).grad_norm
        after = trainer.worker.on_every_rank(_weights)
        held = trainer.worker.on_every_rank(_held)
    gradient = {name: (before[name] - after[name]) / _LR for name in before}
    torch.save({"weights": before, "gradient": gradient, "norm": norm, "held": held}, output)


def save_traffic(output, model, layout, options, cluster):
    """Write the bytes that rank 0 puts into each kind of collective in an update."""
    with trainer_for(model, layout, cluster, **options) as trainer, _Traffic() as traffic:
        trainer.forward_backward(EPISODES)
        trainer.optim_step(lr=0.1)
    torch.save(dict(+traffic.sent), output)


def save_storages(output, model, layout, options, samples_locally, cluster):
    """Write the bytes of weights that rank 0 holds with a sampler, and what that samples."""
    trainer = trainer_for(model, layout, cluster, **options)
    if samples_locally:  # As a run builds it.
        trainer.close()
        trainer = burnish.Trainer.from_config(
            replace(trainer.config, samples_locally=True), cluster
        )
    try:
        with trainer:
            sampler = trainer.sampler()
            trainer.forward_backward(EPISODES)
            trainer.optim_step(lr=0.1)
            groups = sampler.sample([[5, 6, 7], [8, 9]], max_new_tokens=5, seed=0)
            pairs = zip(([5, 6, 7], [8, 9]), (group[0] for group in groups), strict=True)
            episodes = [reference.episode_of(prompt, found.tokens) for prompt, found in pairs]
            seen = {
                "sampled": torch.tensor([p for group in groups for p in group[0].logprobs]),
                "scored": torch.cat(trainer.target_logprobs(episodes)),
                **_storage_bytes(trainer.worker),
            }
    except burnish.InputError as error:
        seen = {"error": str(error)}
    torch.save(seen, Path(output))


def _storage_bytes(worker):
    def total(tensors):
        storages = (to_local(tensor).untyped_storage() for tensor in tensors)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    (engine,) = worker.engines.values()
    weights = [*worker.policy.parameters(), *engine.policy.parameters()]
    packed = [b for p in (worker.policy, engine.policy) for b in p.buffers() if b.itemsize == 1]
    return {
        "frozen": total([*(weight for weight in weights if not weight.requires_grad), *packed]),
        "trained": total(weight for weight in weights if weight.requires_grad),
    }


@contextmanager
def _small_tiles():
    with patch.dict(tiling.FEED_FORWARD_TILE, cpu=3):
        yield


def _second_fails():
    checks = iter(range(1))

    def check():
        if next(checks, None) is None:
            raise Interrupted("stopped")

    return check


def _weights(worker):
    return {name: weight.clone() for name, weight in worker.full_weights()}


def _held(worker):
    """The number of values that this rank holds of each weight, and that it updates."""
    optimizer = worker.optimizer
    return {
        name: (to_local(p).numel(), optimizer.shard(name).numel() if p.requires_grad else 0)
        for name, p in worker.policy.named_parameters()
    }


class _Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back with the local tensors.
        if function.namespace in ("c10d", "_c10d_functional"):
            name = function.__name__.partition(".")[0].strip("_")
            tensor = args[function.namespace == "c10d" and name != "allreduce"]
            tensor = tensor[0] if isinstance(tensor, list) else tensor
            if torch.is_tensor(tensor) and tensor.is_floating_point() and "wait" not in name:
                self.sent[name] += tensor.nbytes * ("wrap" not in name)
        return function(*args, **kwargs or {})
