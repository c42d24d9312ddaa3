"""Turn episodes and an objective into one optimizer update."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from burnish.batch import Batch, Episode, Targets, build_batch, split_episodes
from burnish.errors import InputError, NonFiniteError
from burnish.learner.gradients import Gradients
from burnish.learner.optimizer import AdamW
from burnish.learner.scaling import LossScale
from burnish.model import ModelSource, Policy, Scores
from burnish.model.experts.balance import measuring_imbalance
from burnish.model.loading import load_weights
from burnish.model.process import release_memory, seeded
from burnish.model.saving import save_policy
from burnish.model.scoring import score_each
from burnish.objectives import Objective, needs_of
from burnish.recipe.schema import Optimizer
from burnish.seeds import derive_seed

log = logging.getLogger(__name__)

_OPTIMIZER_FILE = "optimizer.safetensors"


class Term(NamedTuple):
    """A part of an update's loss."""

    episodes: Sequence[Episode]
    objective: Objective
    temperature: float = 1.0


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    """Before clipping."""
    values: Mapping[str, Tensor] = field(default_factory=dict)
    """The targets' values, `episode` and `logprob` before the update, in order. May be empty."""
    imbalance: float | None = None
    """The router's loss before its weight, if that is part of `loss`."""
    mixed_in: float | None = None
    """The part of `loss` that a second term gave."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Learner:
    def __init__(
        self,
        policy: Policy,
        masters: Mapping[str, Tensor],
        settings: Optimizer,
        micro_batch_tokens: int,
        seed: int = 0,
        checkpointing: bool = False,
        router_loss: float = 0.0,
    ) -> None:
        self.policy = policy
        self.optimizer = AdamW(policy, masters, settings)
        self.gradients = Gradients(self.optimizer.parameters)
        self.loss_scale = LossScale() if policy.hardware.precision == "fp16" else None
        self._max_norm = settings.max_grad_norm or math.inf
        self._micro_batch_tokens, self._seed = micro_batch_tokens, seed
        self._router_loss = router_loss
        for module in policy.modules():
            if (
                isinstance(module, nn.Embedding)
                and module.weight.is_cpu
                and module.weight.requires_grad
            ):
                module.sparse = True  # Only the rows that were looked up are added to the gradient.
        if checkpointing:
            if not policy.stock.supports_gradient_checkpointing:
                raise InputError("train.gradient_checkpointing: this model has no support for it.")
            policy.stock.activation_checkpointing_enable({"use_reentrant": False})

    @property
    def weight_version(self) -> int:
        return self.optimizer.steps

    def update(
        self,
        episodes: Sequence[Episode],
        objective: Objective,
        lr: float,
        temperature: float = 1.0,
        check: Callable[[], None] = lambda: None,
        mixed_in: Term | None = None,
    ) -> Update:
        """Accumulate and step. If the result is not finite, the weights stay as they were.

        `check` is called before each micro-batch; if it raises, nothing has changed.
        """
        scale = replace(self.loss_scale) if self.loss_scale else LossScale(1.0)
        seed = derive_seed(self._seed, "update", self.weight_version)
        with seeded(seed, self.gradients.flat.device):
            update = self.accumulate(episodes, objective, temperature, scale.value, check, mixed_in)
            # An fp16 overflow is redone at a smaller scale: a rollout is too dear to throw away.
            while not update.finite and math.isfinite(update.loss) and scale.shrink():
                update = self.accumulate(
                    episodes, objective, temperature, scale.value, check, mixed_in
                )
            if not update.finite:
                return update
            clipping = max(1.0, update.grad_norm / self._max_norm)
            self.optimizer.step(self.gradients.by_name, lr, scale.value * clipping)
        if self.loss_scale:
            scale.succeeded()
            self.loss_scale = scale
        return update

    @torch.enable_grad()
    def accumulate(
        self,
        episodes: Sequence[Episode],
        objective: Objective,
        temperature: float = 1.0,
        scale: float = 1.0,
        check: Callable[[], None] = lambda: None,
        mixed_in: Term | None = None,
    ) -> Update:
        """Leave `scale` times the gradient of the episodes' loss in `gradients`.

        If the device runs out of memory, the work is redone in smaller pieces, from then on.
        """
        term = Term(episodes, objective, temperature)
        while True:
            try:
                self.gradients.zero()
                with self.policy.sharing_images():
                    update = self._add(term, scale, check)
                    if mixed_in:
                        loss = self._add(mixed_in, scale, check, balancing=False).loss
                        update = replace(update, loss=update.loss + loss, mixed_in=loss)
                return replace(update, grad_norm=self.gradients.norm() / scale)
            except torch.OutOfMemoryError:
                terms = filter(None, (term, mixed_in))
                if all(len(part) == 1 for term in terms for part in self._split(term)):
                    raise
            # Outside the handler, whose traceback would keep the failed pass's tensors alive.
            self._micro_batch_tokens //= 2
            log.warning(
                "Out of memory. Going on with micro-batches of %d tokens.", self._micro_batch_tokens
            )
            release_memory()

    def _split(self, term: Term) -> list[list[Episode]]:
        return split_episodes(term.episodes, self._micro_batch_tokens, self.policy.packs)

    def _add(
        self, term: Term, scale: float, check: Callable[[], None], balancing: bool = True
    ) -> Update:
        policy, parts = self.policy.train(), self._split(term)
        sequences = sum(len(episode.sequences) for part in parts for episode in part)
        losses, imbalances = [], []
        outputs: dict[Episode, Tensor] = {}
        for part in parts:
            check()
            batch = build_batch(part, policy.hardware.device, policy.packs)
            with (
                measuring_imbalance(policy, batch.tree)
                if self._router_loss and balancing
                else nullcontext() as imbalance
            ):
                logprobs, loss = self._loss(batch, term, scale)
            if imbalance:
                share = imbalance() / sequences
                loss = loss + self._router_loss * scale * share.to(loss.device)
                imbalances.append(share.detach())
            loss.backward()
            losses.append(loss.detach())
            outputs.update(zip(part, batch.targets.by_episode(logprobs.detach()), strict=True))
        total, balance = (math.fsum(map(float, terms)) for terms in (losses, imbalances))
        return Update(total / scale, 0.0, _in_order(term.episodes, outputs), balance or None)

    def _loss(self, batch: Batch, term: Term, scale: float) -> tuple[Tensor, Tensor]:
        needs = needs_of(term.objective)

        def loss_of(outputs: Tensor, targets: Targets) -> Tensor:
            values = {**targets.values, "episode": targets.episode}
            values |= {"entropy": outputs[:, 1]} if needs.entropy else {}
            order = targets.index.argsort() if needs.whole_episodes else slice(None)
            ordered = {name: value[order] for name, value in values.items()}
            return term.objective(outputs[order, 0], ordered) * scale

        in_chunks = None if needs.whole_episodes else loss_of
        scores: Scores = self.policy(batch, term.temperature, in_chunks, needs.entropy)
        loss = loss_of(scores.outputs, batch.targets) if scores.loss is None else scores.loss
        return scores.logprobs, loss

    @contextmanager
    def borrowing(self, weights: Mapping[str, Tensor]) -> Iterator[Policy]:
        """The policy, for a block, with other values for its trainable weights."""
        parameters = self.optimizer.parameters
        own = {name: parameters[name].data for name in weights}
        try:
            for name, weight in weights.items():
                parameters[name].data = weight
            yield self.policy
        finally:
            for name, data in own.items():
                parameters[name].data = data

    def save_weights(self, source: ModelSource, folder: Path, exact: bool = True) -> None:
        """As a model or an adapter: the masters if `exact`, or else their rounded copies."""
        with self.borrowing(self.optimizer.masters if exact else {}) as policy:
            trained = (p.detach() for p in self.optimizer.parameters.values())
            if not all(weight.sum(dtype=torch.float32).isfinite() for weight in trained):
                raise NonFiniteError("The weights are no longer finite.")
            save_policy(policy, source, folder)

    def score(
        self, episodes: Sequence[Episode], temperature: float, check: Callable[[], None]
    ) -> list[Tensor]:
        return score_each(self.policy, episodes, self._micro_batch_tokens, temperature, check)

    @torch.no_grad()
    def restore_weights(self, checkpoint: ModelSource) -> None:
        """Take on earlier weights, to be scored and saved. The optimizer's state stays behind."""
        with self.borrowing(self.optimizer.masters) as policy:
            load_weights(policy, checkpoint)
        for name, master in self.optimizer.masters.items():
            self.optimizer.parameters[name].copy_(master)

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the optimizer's tensors, and return the rest of what `load` needs."""
        save_file(self.optimizer.moments, folder / _OPTIMIZER_FILE)
        scale = asdict(self.loss_scale) if self.loss_scale else None
        return {"optimizer_steps": self.optimizer.steps, "loss_scale": scale}

    def load(self, folder: Path, state: Mapping[str, Any]) -> None:
        for name, moment in self.optimizer.moments.items():
            # Opened for each tensor, so that the file is never mapped into memory all at once.
            with safe_open(folder / _OPTIMIZER_FILE, "pt") as file:
                moment.copy_(file.get_tensor(name))
        self.optimizer.steps = state["optimizer_steps"]
        self.loss_scale = LossScale(**state["loss_scale"]) if state["loss_scale"] else None


def _in_order(episodes: Sequence[Episode], outputs: Mapping[Episode, Tensor]) -> dict[str, Tensor]:
    if not (passed := [episode for episode in episodes if episode in outputs]):
        return {}
    return {
        name: torch.from_numpy(np.concatenate([e.values[name] for e in passed], dtype=np.float32))
        for name in passed[0].values
    } | {
        "episode": torch.repeat_interleave(torch.tensor([e.target_count for e in passed])),
        "logprob": torch.cat([outputs[episode] for episode in passed]).cpu(),
    }
