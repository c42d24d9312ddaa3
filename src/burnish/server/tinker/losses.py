"""Tinker's losses, each a sum over tokens.

They are not the trainer's own, since they have no weights, take the clip's bounds themselves, and
must score every token.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from burnish.losses.base import Loss, Tokens, Values
from burnish.server.tinker.schemas import USE_ANOTHER_LOSS
from burnish.utils.errors import InputError, join_names

Config = Mapping[str, float]
_LOW, _HIGH, _MASK = "clip_low_threshold", "clip_high_threshold", "sequence_ratio_mask"
_POLICY = "logprobs", "advantages"


def cross_entropy(logprobs: Tensor, inputs: Values, config: Config) -> Tensor:
    return -inputs["weights"] * logprobs


def importance_sampling(logprobs: Tensor, inputs: Values, config: Config) -> Tensor:
    return -inputs["advantages"] * (logprobs - inputs["logprobs"]).exp()


def ppo(logprobs: Tensor, inputs: Values, config: Config) -> Tensor:
    ratio, advantages = (logprobs - inputs["logprobs"]).exp(), inputs["advantages"]
    return -torch.minimum(ratio * advantages, ratio.clamp(config[_LOW], config[_HIGH]) * advantages)


def cispo(logprobs: Tensor, inputs: Values, config: Config) -> Tensor:
    ratio = (logprobs.detach() - inputs["logprobs"]).exp()
    return -ratio.clamp(config[_LOW], config[_HIGH]) * inputs["advantages"] * logprobs


def dro(logprobs: Tensor, inputs: Values, config: Config) -> Tensor:
    penalty = config["beta"] / 2 * (logprobs - inputs["logprobs"]).square()
    return penalty - inputs["advantages"] * logprobs


def gspo(logprobs: Tensor, inputs: Values, config: Config) -> Tensor:
    """Give each token the value of the sequence's mean ratio, and the gradient of its own."""
    tokens, mask = Tokens(logprobs.detach(), inputs["episode"]), inputs[_MASK]
    total = tokens.episode_sum((tokens.logprob - inputs["logprobs"]) * mask)
    mean = total / tokens.episode_sum(mask).clamp(min=1)
    return ppo(logprobs, {**inputs, "logprobs": tokens.logprob - mean}, config)


class _Kind(NamedTuple):
    function: Callable[[Tensor, Values, Config], Tensor]
    inputs: tuple[str, ...]
    defaults: Config


_KINDS = {
    kind.function.__name__: kind
    for kind in (
        _Kind(cross_entropy, ("weights",), {}),
        _Kind(importance_sampling, _POLICY, {}),
        _Kind(ppo, _POLICY, {_LOW: 0.8, _HIGH: 1.2}),
        _Kind(cispo, _POLICY, {_LOW: 0.0, _HIGH: 4.0}),
        _Kind(dro, _POLICY, {"beta": 0.01}),
        _Kind(gspo, (*_POLICY, _MASK), {_LOW: 1 - 3e-4, _HIGH: 1 + 4e-4}),
    )
}


@dataclass(frozen=True)
class TinkerLoss(Loss):
    name: str
    config: Config

    @classmethod
    def of(cls, name: str, config: Mapping[str, Any]) -> Self:
        if name == "stable_reinforce":
            raise InputError(USE_ANOTHER_LOSS)
        if name not in _KINDS:
            raise InputError(f"loss_fn: {name!r:.100} is not one of {', '.join(_KINDS)}.")
        defaults = _KINDS[name].defaults
        for key, value in config.items():
            if key not in defaults:
                known = join_names(defaults) if defaults else "none"
                raise InputError(f"loss_fn_config: {name} has no {key!r:.100}. It has {known}.")
            if isinstance(value, str) or math.isnan(value):
                raise InputError(f"loss_fn_config: {key} must be a number.")
        config = {**defaults, **config}
        if config.get(_LOW, 0) > config.get(_HIGH, 0):
            raise InputError(f"loss_fn_config: {_LOW} is above {_HIGH}. They bound the ratio.")
        return cls(name, config)

    @property
    def reads(self) -> tuple[str, ...]:
        return _KINDS[self.name].inputs

    @property
    def whole_episodes(self) -> bool:
        return self.name == "gspo"

    def __call__(self, logprobs: Tensor, values: Values) -> Tensor:
        return _KINDS[self.name].function(logprobs, values, self.config).sum()
