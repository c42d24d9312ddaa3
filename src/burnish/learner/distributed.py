"""A learner that has a twin on every rank. The leader uses it like any other."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from burnish.batch import Batch, Episode, build_batch, split_episodes
from burnish.cluster.ranks import Cluster
from burnish.errors import InputError, WriteError, first_line
from burnish.learner.gradients import Gradients, norm_of
from burnish.learner.learner import Check, Learner, Term, Update, save_if_finite, unchecked
from burnish.learner.moments import save_moments
from burnish.learner.optimizer import local
from burnish.learner.setup import Setup
from burnish.learner.sharding import FILLER, Grid, load_sharded, resharding
from burnish.model import ModelSource, Policy, choose_hardware, load_policy
from burnish.model.loading import load_mapped
from burnish.objectives import Objective
from burnish.seeds import derive_seed

T = TypeVar("T")


class SharedGradients(Gradients):
    """FSDP adds up the shards' gradients as it goes. Whole weights' are added at the end."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], cluster: Cluster, grid: Grid
    ) -> None:
        self._shards = {name: p for name, p in parameters.items() if isinstance(p, DTensor)}
        super().__init__({name: p for name, p in parameters.items() if name not in self._shards})
        self._cluster, self._sharers = cluster, grid.sharers

    def zero(self) -> None:
        super().zero()
        for name, parameter in self._shards.items():
            parameter.grad = None
            self.by_name.pop(name, None)

    def finish(self) -> float:
        if len(self.flat):
            dist.all_reduce(self.flat)
        for name, parameter in self._shards.items():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            self.by_name[name] = local(gradient)
        own = math.fsum(norm_of(self.by_name[name]) ** 2 for name in self._shards)
        # The leader's own figure for the rest, so that all ranks clip and skip exactly alike.
        figures = self._cluster.gather((own, super().finish()))
        return math.sqrt(math.fsum(s for s, _ in figures[: self._sharers]) + figures[0][1] ** 2)


class DistributedLearner(Learner):
    """Make it with `Cluster.create`."""

    def __init__(self, cluster: Cluster, grid: Grid, setup: Setup) -> None:
        self._cluster, self.grid, self._rank = cluster, grid, cluster.place.rank
        # Hosts may differ in their kernels.
        hardware = choose_hardware(setup.hardware.device.type, setup.hardware.precision)
        load = partial(load_sharded, grid=grid) if grid.sharers > 1 else load_policy
        super().__init__(*replace(setup, hardware=hardware).arguments(load))
        if grid.sequence and not self.policy.packs:
            raise InputError("parallel.sequence: this model runs one whole sequence at a time.")
        self.policy.sequence = grid.sequence

    def update(
        self,
        episodes: Sequence[Episode],
        objective: Objective,
        lr: float,
        temperature: float = 1.0,
        check: Check = unchecked,
        mixed_in: Term | None = None,
    ) -> Update:
        update = partial(
            Learner.update, self, episodes, objective, lr, temperature, mixed_in=mixed_in
        )
        return self._cluster.run(update, own={"check": check})

    def score(
        self,
        episodes: Sequence[Episode],
        temperature: float = 1.0,
        check: Check = unchecked,
        reference: bool = False,
    ) -> list[Tensor]:
        score = partial(Learner.score, self, episodes, temperature, reference=reference)
        return self._cluster.run(score, own={"check": check})

    def save_weights(self, source: ModelSource, folder: Path, exact: bool = True) -> None:
        """The leader alone writes, after the call, so its full disk troubles no other rank."""
        weights = self._cluster.run(DistributedLearner._for_the_leader, self, exact)
        with _standing_in(self.policy, self.optimizer.parameters, weights):
            save_if_finite(self.policy, source, folder)

    def restore_weights(self, checkpoint: ModelSource) -> None:
        self._cluster.run(DistributedLearner._restore, self, checkpoint)

    def load(self, folder: Path, state: Mapping[str, Any]) -> None:
        self._cluster.run(Learner.load, self, folder.resolve(), state)

    @contextmanager
    def borrowing(self, weights: Mapping[str, Tensor]) -> Iterator[Policy]:
        """Inside a call. FSDP holds on to its shards' memory, so their contents are exchanged."""
        shares = {name: local(self.optimizer.parameters[name]).detach() for name in weights}
        own = {name: share.clone() for name, share in shares.items()}
        try:
            for name, share in shares.items():
                share.copy_(weights[name])
            with resharding(self.policy):
                yield self.policy
        finally:
            for name, share in shares.items():
                share.copy_(own[name])

    def whole_weights(self, exact: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Inside a call: each trainable weight in turn, gathered on every rank."""
        hardware = self.policy.hardware
        dtype = torch.float32 if exact and hardware.keeps_masters else hardware.dtype
        for name, parameter in self.optimizer.parameters.items():
            weight = self.optimizer.masters.get(name, parameter).detach().to(hardware.device, dtype)
            yield name, weight.full_tensor() if isinstance(weight, DTensor) else weight

    def _for_the_leader(self, exact: bool) -> dict[str, Tensor]:
        return {name: whole.cpu() for name, whole in self.whole_weights(exact) if self._rank == 0}

    @torch.no_grad()
    def _restore(self, checkpoint: ModelSource) -> None:
        saved = dict(load_mapped(checkpoint, self.policy.hardware, 0).named_parameters())
        for name, parameter in self.optimizer.parameters.items():
            share, stored = local(parameter), saved[name].data
            if isinstance(parameter, DTensor):
                stored = stored[self.grid.first_row(parameter) :][: len(share)]
            share.copy_(self.optimizer.masters.get(name, share).copy_(stored))

    def _batches(
        self, episodes: Sequence[Episode], check: Check
    ) -> Iterator[tuple[list[Episode], Batch]]:
        """As many on every rank, of nearly equal tokens. Each rank works the whole split out."""
        policy, sharers = self.policy, self.grid.settings.sequence
        teams, budget = self._cluster.place.size // sharers, self._micro_batch_tokens * sharers
        parts = split_episodes(episodes, budget, policy.packs, teams)
        parts += [[]] * (-len(parts) % teams)
        for start in range(0, len(parts), teams):
            self._cluster.agree(check)
            together = parts[start : start + teams]
            if self.grid.sharers > 1:
                policy.least_rows = max(map(_rows_in, together))
            own = together[self._rank // sharers]
            yield own, build_batch(own or [FILLER], self._device, policy.packs)

    def _may_shrink(self, terms: Iterable[Term]) -> bool:
        """The other ranks are in the middle of a collective."""
        return False

    def _dropout_seed(self) -> int:
        return derive_seed(super()._dropout_seed(), self._rank)

    def _make_gradients(self) -> Gradients:
        return SharedGradients(self.optimizer.parameters, self._cluster, self.grid)

    def _gather(self, own: T) -> list[T]:
        return self._cluster.gather(own)

    def _first_rows(self) -> dict[str, int]:
        owners = {
            key: self.optimizer.parameters[key.rpartition(".")[0]] for key in self.optimizer.moments
        }
        return {key: self.grid.first_row(p) for key, p in owners.items() if isinstance(p, DTensor)}

    def _save_moments(self, folder: Path) -> None:
        self._cluster.run(DistributedLearner._save_own_moments, self, folder.resolve())

    def _save_own_moments(self, folder: Path) -> None:
        """One copy's ranks write their shards, and the leader also what is whole."""
        first_rows, moments = self._first_rows(), self.optimizer.moments
        own = {key: m for key, m in moments.items() if key in first_rows or self._rank == 0}
        try:
            if self._rank < self.grid.sharers:
                save_moments(own, first_rows, folder, self._rank)
        except Exception as error:  # safetensors has types of its own.
            raise WriteError(
                f"Rank {self._rank} could not write to {folder}: {first_line(error)}. Free some "
                "space; with several hosts, put the run folder on a file system that they share."
            ) from None


def _rows_in(part: Sequence[Episode]) -> int:
    return sum(len(episode.sequences) for episode in part)


@contextmanager
def _standing_in(
    policy: Policy, parameters: Mapping[str, nn.Parameter], weights: Mapping[str, Tensor]
) -> Iterator[None]:
    """Put whole weights wherever the modules hold these parameters, tied ones included."""
    whole = {parameters[name]: nn.Parameter(weight) for name, weight in weights.items()}
    places = [(m._parameters, k, p) for m in policy.modules() for k, p in m._parameters.items()]
    try:
        for held, key, parameter in places:
            held[key] = whole.get(parameter, parameter)  # type: ignore[arg-type]
        yield
    finally:
        for held, key, parameter in places:
            held[key] = parameter
