"""A training client in the worker: a `Trainer` on the shared base, driven by the SDK's requests."""

import pickle
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as pb

from burnish.batch import Episode
from burnish.config.model import LoraConfig
from burnish.models.dropout import FEED_FORWARD
from burnish.models.lora.targets import (
    ALL_LINEAR,
    matches,
    target_modules,
    target_parameters,
)
from burnish.models.memory import Workload
from burnish.models.vision.tower import paths_of, tower_modules
from burnish.server.tinker import wire
from burnish.server.tinker.losses import TinkerLoss
from burnish.server.tinker.memory import Memory
from burnish.server.tinker.schemas import AdamParams, ClientSpec, Lora
from burnish.trainer import SharedBase, Trainer
from burnish.utils.errors import InputError, join_names, rewrite_error

ALPHA = 32  # The cookbook's learning rates assume it, whatever the rank.
MAX_PENDING_TARGETS = 2**25
_FEED_FORWARD = {*FEED_FORWARD, "ffn", "moe", "fc1", "fc2", "experts", "shared_mlp"}


class TrainingClient:
    def __init__(self, base: SharedBase, spec: ClientSpec, memory: Memory) -> None:
        self.spec, self._images, self._memory = spec, spec.scratch / "images", memory
        self.trainer = Trainer(base, lora=lora_settings(base, spec.lora), seed=spec.lora.seed or 0)
        # The passes since the last step give a parked client its gradient back.
        self._pending: list[bytes] = []
        self._pending_targets = 0

    def forward_backward(self, body: bytes) -> bytes:
        try:
            request = pb.ForwardBackwardRequest.FromString(body)
        except DecodeError:
            raise InputError("The body is not a ForwardBackwardRequest in protobuf.") from None
        if request.head_losses:
            raise InputError("head_losses: this server trains only the model's own head.")
        config: dict[str, Any] = {**request.loss_fn_config}
        for name, value in request.loss_fn_config_v2.items():
            config[name] = value.text if value.HasField("text") else value.number
        loss, episodes, shapes, targets = TinkerLoss.of(request.loss_fn, config), [], [], 0
        for index, datum in enumerate(request.data):
            with rewrite_error(f"data[{index}]: {{}}".format):
                episode, shape = self._episode(datum, loss)
            episodes.append(episode)
            shapes.append(shape)
            if (targets := targets + episode.target_count) > wire.MAX_CELLS:
                raise InputError(f"A request may have {wire.MAX_CELLS:,} targets. Send fewer data.")
        self._check_memory(episodes, request.forward_only)
        if request.forward_only:
            logprobs = self.trainer.target_logprobs(episodes)
            total = sum(_loss_of(loss, *pair) for pair in zip(episodes, logprobs, strict=True))
            if not self._pending:
                shutil.rmtree(self._images, ignore_errors=True)
            return _output(total, logprobs, shapes)
        if self._pending_targets + targets > MAX_PENDING_TARGETS:
            raise InputError(f"A step may have {MAX_PENDING_TARGETS:,} targets. Call optim_step.")
        result = self.trainer.forward_backward(episodes, loss)
        self._pending.append(body)
        self._pending_targets += targets
        return _output(result.loss, result.target_logprobs, shapes)

    def optim_step(self, params: AdamParams) -> dict[str, float]:
        stats = self.trainer.optim_step(
            params.learning_rate,
            betas=(params.beta1, params.beta2),
            eps=params.eps,
            weight_decay=params.weight_decay,
            max_grad_norm=params.grad_clip_norm or None,
        )
        self._pending, self._pending_targets = [], 0
        shutil.rmtree(self._images, ignore_errors=True)
        if stats.skipped:
            raise InputError(
                "optim_step: the loss or the gradient is not finite. The gradient has been "
                "discarded, and the weights are as they were."
            )
        return {"grad_norm": stats.grad_norm}

    def park(self) -> None:
        self.spec.scratch.mkdir(parents=True, exist_ok=True)
        self._pending_file.write_bytes(pickle.dumps(self._pending))
        self.trainer.save_state(self.spec.parked)

    def unpark(self) -> None:
        self.trainer.load_state(self.spec.parked)
        for body in pickle.loads(self._pending_file.read_bytes()):
            self.forward_backward(body)
        shutil.rmtree(self.spec.parked)

    @property
    def _pending_file(self) -> Path:
        return self.spec.scratch / "pending.pickle"

    def _check_memory(self, episodes: list[Episode], is_forward_only: bool) -> None:
        """A sequence is never split, so a long one needs more than a micro-batch does."""
        config, longest = self.trainer.config, max((len(e.tokens) for e in episodes), default=1)
        if longest <= config.max_length:  # The trainer refuses a longer one.
            keeps_less = is_forward_only or config.gradient_checkpointing
            work = Workload(longest, longest, keeps_less, tiled=config.tiled_feed_forward)
            self._memory.check_pass(work)

    def _episode(self, datum: pb.Datum, loss: TinkerLoss) -> tuple[Episode, tuple[int, ...]]:
        """Return it with the shape of its targets."""
        if {*datum.loss_fn_inputs} != {*(names := ("target_tokens", *loss.reads))}:
            raise InputError(
                f"{loss.name} takes the loss_fn_inputs {join_names(names)}, but got "
                f"{sorted(datum.loss_fn_inputs)!s:.200}."
            )
        try:
            inputs = {name: wire.read_tensor(datum.loss_fn_inputs[name]) for name in names}
            chunks = [*map(wire.read_chunk, datum.model_input)]
        except (ValueError, LookupError):
            raise InputError("A tensor's data do not fit its shape and its dtype.") from None
        tokens, images = wire.read_input(chunks, self.trainer.config.model, self._images)
        targets = inputs.pop("target_tokens")
        episode = Episode.from_targets(tokens, targets, images=images)
        for name, values in inputs.items():
            if values.shape != targets.shape or not np.isfinite(values).all():
                raise InputError(f"{name} needs a finite number for each of target_tokens.")
        flat = {name: values.ravel() for name, values in inputs.items()}
        return episode.with_values(**flat), targets.shape


def lora_settings(base: SharedBase, lora: Lora) -> dict[str, Any]:
    """Return a recipe's `model.lora`. Whatever is not in a feed-forward block is attention."""
    model, modules, experts = base.meta_model, [ALL_LINEAR], list[str]()
    if lora.train_mlp != lora.train_attn:
        linear, tower = target_modules(model, LoraConfig(), True), tower_modules(model)
        names = (n for n, m in model.named_modules() if matches(n, linear) and m not in tower)
        modules = [n for n in names if _FEED_FORWARD.isdisjoint(n.split(".")) == lora.train_attn]
        experts = target_parameters(model, LoraConfig()) if lora.train_mlp else []
        if not modules and not experts:
            raise InputError("This model's layers cannot be told apart. Train the MLPs as well.")
    elif not lora.train_mlp:
        modules = []
    head = paths_of(model, [model.get_output_embeddings()]) if lora.train_unembed else []
    return {
        "rank": lora.rank,
        "alpha": ALPHA,
        "target_modules": [*modules, *head],
        "target_parameters": "auto" if ALL_LINEAR in modules else experts,
        "train_tokens": [],
    }


def _loss_of(loss: TinkerLoss, episode: Episode, logprobs: torch.Tensor) -> float:
    values = {name: torch.tensor(episode.values[name]) for name in loss.reads}
    return loss(logprobs, values | {"episode": torch.zeros(len(logprobs))}).item()


def _output(loss: float, logprobs: list[torch.Tensor], shapes: list[tuple[int, ...]]) -> bytes:
    output = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
    for row, shape in zip(logprobs, shapes, strict=True):
        data = wire.packed(row.numpy(), "<f4")
        offsets = wire.packed([0, len(data)], "<i8")
        field = pb.BatchedTensor(
            data=data, offsets=offsets, dtype=pb.DTYPE_FLOAT32, trailing_shape=shape[1:]
        )
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": field})
    return output.SerializeToString()
