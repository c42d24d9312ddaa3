"""AdamW, 8-bit AdamW, Muon and plain SGD, in fp32 arithmetic, for weights of any dtype."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from burnish.config.schema import OptimizerConfig
from burnish.models import Hardware
from burnish.models.nf4 import import_bitsandbytes
from burnish.models.shape import ModelShape, embedding_tables, hidden_matrices
from burnish.utils.errors import InputError, require_extra
from burnish.utils.seeds import derive_seed

_KINDS = ("bias", "norm", "embedding")
_MOMENTS = "exp_avg", "exp_avg_sq"
# bitsandbytes keeps a scale for each block of so many values, and leaves small weights in fp32.
_BLOCK_8BIT, _SMALLEST_8BIT = 256, 4096
# A bucket has so few values that they are still in a CPU's cache when they are rounded.
_BUCKET = 2**20
# On a GPU it has so many that launching its few kernels takes far less time than they do.
_GPU_BUCKET = 2**26


class Optimizer:
    def __init__(
        self,
        model: nn.Module,
        masters: Mapping[str, Tensor],
        settings: OptimizerConfig,
        seed: int = 0,
        rounds: bool = False,
        shards: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`rounds` leaves only bf16 values after each update, also in weights stored as fp32.

        `shards` are updated in place of the parameters whose names they have.
        """
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._shards = shards or {}
        self.masters = masters
        self.steps = 0
        self.settings, self._seed, self._rounds = settings, seed, rounds
        self._rules = _rules(model, self.parameters, settings.name)
        self.moments = {
            f"{name}.{key}": zeros
            for name in self.parameters
            for key, zeros in self._new_state(name).items()
        }
        self._undecayed = _undecayed(model, list(self.parameters), settings.no_decay)

    def shard(self, name: str) -> Tensor:
        """Return the values of a weight that this rank updates."""
        return self._shards[name] if name in self._shards else to_local(self.parameters[name])

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], lr: float, divisor: float) -> None:
        """Update the weights from gradients / divisor. The division is fused into the update."""
        self.steps += 1  # First, so that an update that fails halfway is not taken for none.
        for names in self._buckets():
            stored = [self.shard(name) for name in names]
            exact = [self._exact(name, shard) for name, shard in zip(names, stored, strict=True)]
            self._update(names, exact, [gradients[name] for name in names], lr, divisor)
            self._store(names, exact, stored)

    def _new_state(self, name: str) -> dict[str, Tensor]:
        shard, rule = self.shard(name), self._rules[name]
        if rule == "adamw8bit":
            blocks = math.ceil(shard.numel() / _BLOCK_8BIT)
            codes = {f"state{n}": torch.zeros_like(shard, dtype=torch.uint8) for n in (1, 2)}
            scales = {f"absmax{n}": shard.new_zeros(blocks, dtype=torch.float32) for n in (1, 2)}
            return codes | scales
        halved = self.settings.moment_dtype == "bf16"
        dtype = torch.bfloat16 if halved else _at_least_fp32(self.parameters[name])
        keys = {"adamw": _MOMENTS, "muon": ("momentum",), "sgd": ()}[rule]
        return {key: torch.zeros_like(shard, dtype=dtype) for key in keys}

    def _buckets(self) -> Iterator[list[str]]:
        """Yield weights that one call can update. For an adapter, calls cost more than the work."""
        shards = {name: self.shard(name) for name in self.parameters}
        kinds: defaultdict[object, list[str]] = defaultdict(list)
        for name in (name for name, shard in shards.items() if shard.numel()):
            shard = shards[name]
            kind = name in self._undecayed, name in self.masters, shard.dtype, shard.device
            kinds[self._rules[name], kind].append(name)
        for names in kinds.values():
            ends = accumulate(shards[name].numel() for name in names)
            size = _GPU_BUCKET if shards[names[0]].is_cuda else _BUCKET
            buckets = (end // size for end in ends)
            for _, pairs in groupby(zip(names, buckets, strict=True), itemgetter(1)):
                yield [name for name, _ in pairs]

    def _exact(self, name: str, stored: Tensor) -> Tensor:
        return self.masters[name] if name in self.masters else stored.to(_at_least_fp32(stored))

    def _update(
        self,
        names: Sequence[str],
        weights: list[Tensor],
        gradients: list[Tensor],
        lr: float,
        divisor: float,
    ) -> None:
        settings, rule = self.settings, self._rules[names[0]]
        decay = 0.0 if names[0] in self._undecayed else settings.weight_decay
        if settings.gradient_dtype == "bf16":
            gradients = [gradient.bfloat16().to(gradient.dtype) for gradient in gradients]
        if rule == "sgd":
            torch._foreach_mul_(weights, 1 - lr * decay)
            torch._foreach_add_(weights, gradients, alpha=-lr / divisor)
        elif rule == "adamw":
            self._adamw(names, weights, gradients, lr, decay, divisor)
        else:
            update = self._muon if rule == "muon" else self._adamw8bit
            for name, weight, gradient in zip(names, weights, gradients, strict=True):
                update(name, weight.detach(), gradient / divisor, lr, decay)

    def _muon(self, name: str, weight: Tensor, gradient: Tensor, lr: float, decay: float) -> None:
        """Each expert of a stack is a matrix of its own."""
        tensors = weight, gradient, self.moments[f"{name}.momentum"]
        matrices, gradients, momenta = (t.unbind() if t.ndim == 3 else [t] for t in tensors)
        muon = torch.optim.Muon(matrices, lr, decay, adjust_lr_fn="match_rms_adamw")
        for matrix, part, momentum in zip(matrices, gradients, momenta, strict=True):
            matrix.grad, muon.state[matrix]["momentum_buffer"] = part, momentum
        muon.step()

    def _adamw8bit(
        self, name: str, weight: Tensor, gradient: Tensor, lr: float, decay: float
    ) -> None:
        keys = "state1", "state2", "absmax1", "absmax2"
        _bitsandbytes().optimizer_update_8bit_blockwise(
            "adam",
            gradient,
            weight,
            **{key: self.moments[f"{name}.{key}"] for key in keys},
            **_code_books(weight.device),
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            beta3=0.0,
            alpha=0.0,
            eps=self.settings.eps,
            step=self.steps,
            lr=lr,
            weight_decay=decay,
        )

    def _adamw(
        self,
        names: Sequence[str],
        weights: list[Tensor],
        gradients: list[Tensor],
        lr: float,
        decay: float,
        divisor: float,
    ) -> None:
        settings, first = self.settings, weights[0]
        keys = [f"{name}.{moment}" for name in names for moment in _MOMENTS]
        stored = [self.moments[key] for key in keys]
        moments = [moment.to(first.dtype) for moment in stored]
        if first.is_mps:  # Its fused kernel takes no divisor.
            gradients, divisor = [gradient / divisor for gradient in gradients], 1.0
        adamw(
            weights,
            gradients,
            moments[0::2],
            moments[1::2],
            [],
            list(first.new_full((len(names),), self.steps - 1, dtype=torch.float32)),
            fused=True,
            grad_scale=None if divisor == 1 else first.new_full((), divisor, dtype=torch.float32),
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=settings.eps,
            maximize=False,
        )
        if settings.moment_dtype == "bf16":
            # To the nearest, a moment would never change by as little as 1 - beta of itself.
            moments = [moment.float() for moment in moments]
            self._round_stochastically(keys, moments)
            torch._foreach_copy_(stored, moments)

    def _store(self, names: Sequence[str], exact: list[Tensor], stored: list[Tensor]) -> None:
        if self.settings.rounding == "stochastic":
            self._round_stochastically(names, exact)
        if exact[0] is not stored[0]:
            torch._foreach_copy_(stored, exact)
        elif self._rounds:
            torch._foreach_copy_(stored, [weight.bfloat16() for weight in exact])

    def _round_stochastically(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            _add_rounding_noise(tensor, derive_seed(self._seed, "rounding", self.steps, name))


def check_optimizer(settings: OptimizerConfig, hardware: Hardware) -> None:
    if settings.name != "adamw8bit":
        return
    if hardware.device.type == "mps":
        raise InputError(
            "optimizer.name: bitsandbytes has no adamw8bit for mps. Use adamw, whose state "
            "optimizer.moment_dtype=bf16 halves."
        )
    require_extra("bitsandbytes", "qlora", "optimizer.name")


def state_bytes(settings: OptimizerConfig, shape: ModelShape) -> float:
    """Predict the bytes of an unsharded optimizer's state, without any master weights."""
    if settings.name == "muon":
        return 8 * shape.trainable - 4 * shape.matrices
    if settings.name == "adamw8bit":
        return 8 * shape.embeddings + (2 + 8 / _BLOCK_8BIT) * (shape.trainable - shape.embeddings)
    each = 0 if settings.name == "sgd" else {"fp32": 8, "bf16": 4}[settings.moment_dtype]
    return each * shape.trainable


def _rules(model: Any, parameters: Mapping[str, Tensor], optimizer: str) -> dict[str, str]:
    """Return the optimizer of each weight. AdamW takes those that Muon or 8 bits do not suit."""
    suited = {*parameters.values()}
    if optimizer == "muon":
        suited = hidden_matrices(model.hf_model)
    elif optimizer == "adamw8bit":  # Rare tokens' gradients vary too much for 8 bits.
        suited = {p for p in suited - embedding_tables(model) if p.numel() >= _SMALLEST_8BIT}
    return {name: optimizer if p in suited else "adamw" for name, p in parameters.items()}


@cache
def _bitsandbytes() -> Any:
    import_bitsandbytes()
    from bitsandbytes import functional

    return functional


@cache
def _code_books(device: torch.device) -> dict[str, Tensor]:
    """Return the values that the first and the second moment's bytes stand for."""
    create = _bitsandbytes().create_dynamic_map
    return {"qmap1": create(signed=True).to(device), "qmap2": create(signed=False).to(device)}


def to_local(weight: Tensor) -> Tensor:
    """Return this rank's shard of a sharded weight, or else all of it."""
    sharded: Any = weight
    if hasattr(weight, "ds_tensor"):  # ZeRO-3's, which is flat and padded.
        return sharded.ds_tensor
    return sharded.detach().to_local() if hasattr(weight, "to_local") else weight


def _at_least_fp32(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _add_rounding_noise(weight: Tensor, seed: int) -> None:
    """Move each fp32 value to one of its two bf16 neighbors, the nearer one more often."""
    bits, chance = weight.view(torch.int32), torch.Generator(weight.device).manual_seed(seed)
    bits.add_(torch.empty_like(bits).random_(2**16, generator=chance)).bitwise_and_(-(2**16))


def _undecayed(model: nn.Module, names: Sequence[str], rules: Sequence[str]) -> set[str]:
    def spares(rule: str, name: str) -> bool:
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        kinds = (leaf == "bias", "Norm" in type(owner).__name__, isinstance(owner, nn.Embedding))
        return kinds[_KINDS.index(rule)] if rule in _KINDS else rule in name

    for rule in rules:
        if rule not in _KINDS and not any(spares(rule, name) for name in names):
            raise InputError(
                f"optimizer.no_decay: no trained parameter's name contains {rule!r}. "
                f"Use {', '.join(_KINDS)}, or part of a name such as {names[-1]}."
            )
    return {name for name in names if any(spares(rule, name) for rule in rules)}
