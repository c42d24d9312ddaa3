"""Turn episodes and an objective into one optimizer update."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from burnish.batch import Batch, Episode, build_batch, split_episodes
from burnish.errors import InputError
from burnish.learner.gradients import Gradients
from burnish.learner.optimizer import AdamW
from burnish.learner.scaling import LossScale
from burnish.model import ModelSource, Policy
from burnish.model.experts.balance import measuring_imbalance
from burnish.model.loading import load_weights
from burnish.model.process import release_memory, seeded
from burnish.objectives import Objective, PairLoss
from burnish.recipe.schema import Optimizer
from burnish.seeds import derive_seed

log = logging.getLogger(__name__)

_OPTIMIZER_FILE = "optimizer.safetensors"


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    """Before clipping."""
    values: Mapping[str, Tensor] = field(default_factory=dict)
    """The targets' values, and their `logprob` before the update. Empty if there were none."""
    imbalance: float | None = None
    """The router's loss before its weight, if that is part of `loss`."""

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
    ) -> Update:
        """Accumulate and step. If the result is not finite, the weights stay as they were.

        `check` is called before each micro-batch; if it raises, nothing has changed.
        """
        scale = replace(self.loss_scale) if self.loss_scale else LossScale(1.0)
        with seeded(
            derive_seed(self._seed, "update", self.weight_version), self.gradients.flat.device
        ):
            update = self.accumulate(episodes, objective, temperature, scale.value, check)
            # An fp16 overflow is redone at a smaller scale: a rollout is too dear to throw away.
            while not update.finite and math.isfinite(update.loss) and scale.shrink():
                update = self.accumulate(episodes, objective, temperature, scale.value, check)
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
    ) -> Update:
        """Leave `scale` times the gradient of the episodes' loss in `gradients`.

        If the device runs out of memory, the work is redone in smaller pieces, from then on.
        """
        while True:
            parts = split_episodes(episodes, self._micro_batch_tokens, self.policy.packs)
            try:
                return self._accumulate(parts, objective, temperature, scale, check)
            except torch.OutOfMemoryError:
                if all(len(part) == 1 for part in parts):
                    raise
            # Outside the handler, whose traceback would keep the failed pass's tensors alive.
            self._micro_batch_tokens //= 2
            log.warning(
                "Out of memory. Going on with micro-batches of %d tokens.", self._micro_batch_tokens
            )
            release_memory()

    def _accumulate(
        self,
        parts: Sequence[Sequence[Episode]],
        objective: Objective,
        temperature: float,
        scale: float,
        check: Callable[[], None],
    ) -> Update:
        policy = self.policy.train()
        self.gradients.zero()
        sequences = sum(len(episode.sequences) for part in parts for episode in part)
        losses, imbalances, seen = [], [], []
        for part in parts:
            check()
            batch = build_batch(part, policy.hardware.device, policy.packs)
            with (
                measuring_imbalance(policy, batch.tree)
                if self._router_loss
                else nullcontext() as imbalance
            ):
                logprobs, loss = self._loss(batch, objective, temperature, scale)
            if imbalance:
                share = imbalance() / sequences
                loss = loss + self._router_loss * scale * share.to(loss.device)
                imbalances.append(share.detach())
            loss.backward()
            losses.append(loss.detach())
            seen.append({**batch.targets.values, "logprob": logprobs.detach()})
        if not seen:
            return Update(0.0, 0.0)
        values = {name: torch.cat([part[name] for part in seen]) for name in seen[0]}
        total, balance = (math.fsum(map(float, terms)) for terms in (losses, imbalances))
        return Update(total / scale, self.gradients.norm() / scale, values, balance or None)

    def _loss(
        self, batch: Batch, objective: Objective, temperature: float, scale: float
    ) -> tuple[Tensor, Tensor]:
        if not isinstance(objective, PairLoss):
            scores = self.policy(
                batch, temperature, lambda o, t: objective(o[:, 0], t.values) * scale
            )
            return scores.logprobs, scores.loss
        logprobs = self.policy(batch, temperature).logprobs
        return logprobs, objective(logprobs, batch.targets.values) * scale

    @contextmanager
    def exact_weights(self) -> Iterator[Policy]:
        """The policy with its masters in place of their rounded copies, to be saved."""
        parameters = self.optimizer.parameters
        rounded = {name: parameters[name].data for name in self.optimizer.masters}
        try:
            for name, master in self.optimizer.masters.items():
                parameters[name].data = master
            yield self.policy
        finally:
            for name, data in rounded.items():
                parameters[name].data = data

    @torch.no_grad()
    def restore_weights(self, checkpoint: ModelSource) -> None:
        """Take on earlier weights, to be scored and saved. The optimizer's state stays behind."""
        with self.exact_weights() as policy:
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
