"""Train on any function of the episodes' log-probabilities, however they are batched.

The function is evaluated once, in this process, on detached log-probabilities. Its gradient with
respect to them then defines a linear loss, which is a sum over tokens with the same gradient.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from burnish.batch import Episode, TokenSequence
from burnish.batch.images import locate_images
from burnish.losses.base import Loss, Values
from burnish.trainer.results import ForwardBackwardResult
from burnish.trainer.worker import LossCall, Worker
from burnish.utils.errors import InputError

LossFunction = Callable[..., Tensor]


def forward_backward_function(
    worker: Worker,
    episodes: Sequence[Episode],
    function: LossFunction,
    temperature: float,
    router_loss: float,
) -> ForwardBackwardResult:
    """Add the function's gradient. If the episodes fit one micro-batch, that takes one pass."""
    whole, asked = [all_positions(episode) for episode in episodes], _parameters(function)
    extras = {}
    if "reference_logprobs" in asked:
        outputs = worker.on_every_rank(Worker.forward, whole, temperature, True)
        extras["reference_logprobs"] = [
            e.scatter(o[:, 0]) for e, o in zip(whole, outputs, strict=True)
        ]
    gradient = _Gradient(function, episodes, whole, extras, with_entropy="entropy" in asked)
    result = None
    if worker.fits_one_pass(whole):
        indices = torch.arange(sum(gradient.counts)).split(gradient.counts)
        numbered = [e.with_values(index=index) for e, index in zip(whole, indices, strict=True)]
        with suppress(_WasSplit):
            call = LossCall(numbered, _OnePass(gradient), temperature, router_loss)
            result = worker.forward_backward(call)
    if result is None:
        outputs = worker.on_every_rank(
            Worker.forward, whole, temperature, False, gradient.with_entropy
        )
        gradient.evaluate(torch.cat(outputs))
        call = LossCall(
            gradient.episodes(), _Linear(gradient.with_entropy), temperature, router_loss
        )
        result = worker.on_every_rank(Worker.forward_backward, call)
    loss = gradient.loss + router_loss * (result.router_loss or 0.0)
    return replace(result, loss=loss, target_logprobs=gradient.target_logprobs)


def all_positions(episode: Episode) -> Episode:
    """Return the episode with every token that can be predicted as a target."""

    def unmasked(sequence: TokenSequence) -> TokenSequence:
        trained = [True] * len(sequence.tokens)
        for _, placeholders in locate_images(sequence.tokens, sequence.images):
            for position in placeholders:
                trained[position] = False
        return replace(sequence, trained=tuple(trained))

    episode.check_predicts_its_tokens()
    return Episode.from_sequences(map(unmasked, episode.sequences))


class _Gradient:
    """The function's value, and its gradient with respect to the model's outputs."""

    def __init__(
        self,
        function: LossFunction,
        episodes: Sequence[Episode],
        whole: Sequence[Episode],
        extras: dict[str, Any],
        with_entropy: bool,
    ) -> None:
        self._function, self._episodes, self._whole = function, episodes, whole
        self._extras, self.with_entropy = extras, with_entropy
        self.counts = [episode.target_count for episode in whole]
        self.slopes: Tensor | None = None
        """[targets, 1], or [targets, 2] with the entropy's."""

    @torch.enable_grad()
    def evaluate(self, outputs: Tensor) -> Tensor:
        outputs = outputs.detach().cpu().requires_grad_()
        parts = list(zip(self._whole, outputs.split(self.counts), strict=True))
        logprobs = [episode.scatter(part[:, 0]) for episode, part in parts]
        extras = dict(self._extras)
        if self.with_entropy:
            extras["entropy"] = [episode.scatter(part[:, 1]) for episode, part in parts]
        loss = self._function(logprobs, self._episodes, **extras)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"loss: the function must return one number as a tensor; got {got}.")
        if _reaches_the_model(loss):
            raise InputError(
                "loss: the function uses the model's weights directly, but a gradient can flow "
                "only through its arguments. For an L2 penalty, set the optimizer's weight_decay."
            )
        if loss.requires_grad:
            loss.backward()  # It also reaches any parameters that the function brings.
        if outputs.grad is None:
            raise InputError(
                "loss: the function's result does not depend on the log-probabilities."
            )
        self.loss, self.slopes = loss.item(), outputs.grad
        if not loss.isfinite():  # The optimizer step must be skipped, whatever the gradient is.
            self.slopes = torch.full_like(outputs, torch.nan)
        self.target_logprobs = [
            row.detach()[episode.scatter(torch.ones(episode.target_count, dtype=torch.bool))]
            for episode, row in zip(self._episodes, logprobs, strict=True)
        ]
        return self.slopes

    def episodes(self) -> list[Episode]:
        """Return episodes whose targets are the positions with a gradient, and carry it."""
        assert self.slopes is not None
        episodes = []
        for whole, slopes in zip(self._whole, self.slopes.split(self.counts), strict=True):
            matters = slopes.ne(0).any(1)
            masks = whole.scatter(matters).split([len(s.tokens) for s in whole.sequences])
            sequences = [
                replace(sequence, trained=tuple(mask.tolist()))
                for sequence, mask in zip(whole.sequences, masks, strict=True)
            ]
            slopes = slopes[matters]
            episodes.append(
                Episode.from_sequences(sequences, slope=slopes[:, 0], entropy_slope=slopes[:, -1])
            )
        return episodes


@dataclass(frozen=True)
class _Linear(Loss):
    with_entropy: bool

    @property
    def reads(self) -> tuple[str, ...]:
        return ("slope", "entropy_slope", "entropy") if self.with_entropy else ("slope",)

    def __call__(self, logprobs: Tensor, values: Values) -> Tensor:
        loss = (logprobs * values["slope"]).sum()
        if self.with_entropy:
            loss = loss + (values["entropy"] * values["entropy_slope"]).sum()
        return loss


class _WasSplit(Exception):
    """Running out of memory split the one micro-batch before the function had seen it."""


@dataclass(frozen=True)
class _OnePass(Loss):
    """The linear loss, whose first call has all the outputs at hand and evaluates the function."""

    gradient: _Gradient

    @property
    def reads(self) -> tuple[str, ...]:
        return ("index", "entropy") if self.gradient.with_entropy else ("index",)

    @property
    def whole_episodes(self) -> bool:
        return True

    def __call__(self, logprobs: Tensor, values: Values) -> Tensor:
        columns = [logprobs, values["entropy"]] if self.gradient.with_entropy else [logprobs]
        outputs, index = torch.stack(columns, dim=1), values["index"].long()
        if (slopes := self.gradient.slopes) is None:
            if len(index) < sum(self.gradient.counts):
                raise _WasSplit
            slopes = self.gradient.evaluate(outputs[index.argsort()])
        return (outputs * slopes.to(outputs.device)[index]).sum()


def _reaches_the_model(loss: Tensor) -> bool:
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return any(hasattr(getattr(node, "variable", None), "main_grad") for node in seen)


def _parameters(function: LossFunction) -> set[str]:
    with suppress(TypeError, ValueError):  # Some built-in callables have no signature.
        return set(inspect.signature(function).parameters)
    return set()
