"""One process's model, gradient and optimizer, which `Trainer` drives."""

import logging
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from burnish.batch import Batch, Episode, Targets, build_batch, split_episodes, to_device
from burnish.config.schema import OptimizerConfig
from burnish.losses.base import Loss, Values
from burnish.models import Hardware, ModelSpec, Policy, PolicyOutput, load_policy
from burnish.models.files.writer import TensorWriter
from burnish.models.lm_head import TokenLoss
from burnish.models.load import load_weights
from burnish.models.moe.aux_loss import record_router_loss
from burnish.models.runtime import (
    numerics,
    release_memory,
    returning_memory,
    reusing_memory,
    seeded,
    use_expandable_segments,
)
from burnish.models.save import save_policy_metadata
from burnish.models.saved_weights import ReadWeight, SavedWeights, whole_shape
from burnish.models.tiling import FEED_FORWARD_TILE, tile_feed_forward
from burnish.sampling import LocalEngine
from burnish.trainer.activation_offload import ActivationOffloader
from burnish.trainer.config import TrainerConfig
from burnish.trainer.grad_scaler import GradScaler
from burnish.trainer.gradients import Gradients
from burnish.trainer.offload import Offloadable, Offloader
from burnish.trainer.optimizer import Optimizer, to_local
from burnish.trainer.optimizer_state import Shard
from burnish.trainer.results import ForwardBackwardResult, OptimStepResult
from burnish.trainer.routing_replay import RoutingReplay
from burnish.utils import interrupt
from burnish.utils.errors import InputError
from burnish.utils.seeds import derive_seed

log = logging.getLogger(__name__)

T = TypeVar("T")
LoadPolicy = Callable[[ModelSpec, Hardware, int, int], tuple[Policy, dict[str, Tensor]]]


@dataclass(frozen=True)
class LossCall:
    """The arguments of one `forward_backward`."""

    episodes: Sequence[Episode]
    loss: Loss
    temperature: float = 1.0
    router_loss: float = 0.0


@dataclass(frozen=True)
class _Outputs:
    """A micro-batch's outputs, which stay on the device until all passes have been queued."""

    episodes: Sequence[Episode]
    host_targets: Targets
    values: Tensor

    def read(self) -> Iterator[tuple[Episode, Tensor]]:
        return zip(self.episodes, self.host_targets.by_episode(self.values.cpu()), strict=False)


class Worker:
    """The worker of a single process. `DdpWorker` overrides the methods that know of ranks.

    It keeps the calls since the last optimizer step, which are only token ids. After a failed
    call, an fp16 overflow or running out of memory, it rebuilds the gradient by repeating them.
    """

    rank = 0

    def __init__(
        self,
        config: TrainerConfig,
        offloader: Offloader | None = None,
        load: LoadPolicy = load_policy,
    ) -> None:
        self.config, self._load, self._offloader = config, load, offloader or Offloader()
        if self._device.type == "cuda":
            use_expandable_segments()
        self._reference: dict[str, Tensor] = {}
        self._has_starting_weights = config.checkpoint is None
        self._is_callers_model = bool(config.model and config.model.loaded)
        if config.keep_reference and config.checkpoint:
            self._take_reference()  # First, so that the two models are never held together.
        model = config.model.resumed_from(config.checkpoint) if config.checkpoint else config.model
        self.policy, masters = load(model, config.hardware, config.longest, config.seed)
        self.policy.enable_fused_head()
        if config.keep_reference:
            self._take_reference()
        unsharded, shards = self._shard(masters)
        precision = config.hardware.precision
        self.optimizer = Optimizer(
            self.policy, unsharded, config.optimizer, config.seed, precision == "bf16-pure", shards
        )
        self.gradients = self._make_gradients()
        self.scaler = GradScaler() if precision == "fp16" else None
        self._micro_batch_tokens = config.micro_batch_tokens
        self.engines: dict[int, LocalEngine] = {}  # They are keyed by their number of slots.
        self._calls: list[LossCall] = []
        self._saved_weights: dict[bool, SavedWeights] = {}
        self._loss, self._holds_calls, self._unseeded_samples = 0.0, False, 0
        self._offloader.track(self._offloadable, self._device)
        for table in (m for m in self.policy.modules() if isinstance(m, nn.Embedding)):
            # Only the rows that were looked up are then added to the gradient.
            table.sparse = table.weight.is_cpu and hasattr(table.weight, "main_grad")
        self._activations = self._save_memory()

    def on_every_rank(self, method: Callable[..., T], *arguments: Any) -> T:
        """Call `method(worker, *arguments)` on each rank's worker, and return the first result."""
        return method(self, *arguments)

    def forward_backward(self, call: LossCall) -> ForwardBackwardResult:
        result = self._accumulate(call, self._scale(self.scaler))
        assert result is not None
        self._calls.append(call)
        return result

    def optim_step(self, lr: float, settings: OptimizerConfig | None = None) -> OptimStepResult:
        self.optimizer.settings = settings or self.config.optimizer
        self._adopt_edited_weights()
        scaler = replace(self.scaler) if self.scaler else None
        norm = self._step(lr, self._scale(scaler))
        # An fp16 overflow is redone at a smaller scale, since a rollout is too dear to throw away.
        while scaler and math.isfinite(self._loss) and not math.isfinite(norm) and scaler.shrink():
            norm = self._step(lr, scaler.value)
        skipped = not (math.isfinite(self._loss) and math.isfinite(norm))
        if scaler and not skipped:
            scaler.succeeded()
            self.scaler = scaler
        self.zero_grad()
        return OptimStepResult(norm, skipped, self.scaler.value if self.scaler else None)

    def zero_grad(self) -> None:
        self._calls, self._holds_calls = [], False

    @property
    def has_gradient(self) -> bool:
        return bool(self._calls)

    def fits_one_pass(self, episodes: Sequence[Episode]) -> bool:
        return len(self._split(episodes)) == 1

    @torch.no_grad()
    def forward(
        self,
        episodes: Sequence[Episode],
        temperature: float = 1.0,
        reference: bool = False,
        entropy: bool = False,
    ) -> list[Tensor]:
        """Return each episode's [targets, 1] log-probabilities, or [targets, 2] with entropies."""
        self.free_kv_caches()
        self._offloader.onload("weights", "reference")
        if reference:
            self._take_reference()
        policy, outputs = self.policy.eval(), []
        # The reference is another model, which chooses its own experts.
        replay = RoutingReplay(policy, self.config.model, () if reference else episodes)
        with self.swap_weights(self._reference if reference else {}), policy.reuse_image_features():
            for micro_batch, batch in self._micro_batches(episodes):
                with replay.of(micro_batch, batch)():
                    found = self._forward(batch, temperature, None, entropy).outputs
                outputs.append(_Outputs(micro_batch, batch.host_targets, found))
        return self._gather_outputs(episodes, outputs, torch.empty(0, 1 + entropy))

    @contextmanager
    def swap_weights(self, weights: Mapping[str, Tensor]) -> Iterator[Policy]:
        """Give the policy other values for its trainable weights, for a block."""
        parameters = self.optimizer.parameters
        original = {name: parameters[name].data for name in weights}
        try:
            for name, weight in weights.items():
                parameters[name].data = weight
            yield self.policy
        finally:
            for name, data in original.items():
                parameters[name].data = data

    def saved_weights(self, masters: bool = False) -> SavedWeights:
        """Describe the tensors of the model's or the adapter's files, or those of its masters."""
        if masters not in self._saved_weights:
            hardware = self.config.hardware
            dtype = hardware.master_dtype if masters else hardware.dtype
            self._saved_weights[masters] = SavedWeights(self.policy, dtype)
        return self._saved_weights[masters]

    def weight_reader(self, masters: bool = False) -> ReadWeight:
        """Return a function that gathers a weight or its master. All ranks must call it alike."""
        self._offloader.onload("weights", "optimizer" if masters else "weights")
        if masters:
            self._adopt_edited_weights()
        return partial(self._full_weight, master=masters)

    def stream_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what `save_weights` would store, under the same names, one layer at a time.

        Every rank must take all of it. A tensor may be a view of the weight that is trained.
        """
        return self.saved_weights().stream(self.weight_reader(), device=self._device)

    def save_weights(self, folder: Path) -> None:
        """Write the policy, as a model or an adapter, in the dtype that it computes in.

        Rank 0 writes each layer as it is gathered, so the ranks need not share the folder.
        """
        save_policy_metadata(self.policy, self.config.model, folder)
        self.saved_weights().write_index(folder, 1)
        self.on_every_rank(Worker._write_weights, folder)

    def moments(self) -> tuple[Mapping[str, Tensor], dict[str, Shard]]:
        """Return this rank's part of the optimizer's state, and the place of each sharded part."""
        self._offloader.onload("optimizer")
        optimizer, starts = self.optimizer, self._shard_starts
        shards = {
            key: Shard(whole_shape(optimizer.parameters[name]), starts[name])
            for key in optimizer.moments
            if (name := key.rpartition(".")[0]) in starts
        }
        return optimizer.moments, shards

    def gather(self, value: T) -> list[T]:
        """Inside a call on every rank, return each rank's value."""
        return [value]

    def background_gather(self) -> Callable[[T], list[T]]:
        """Return a `gather` for the background thread. All ranks must ask for it together."""
        return lambda value: [value]

    def load_weights(self, checkpoint: Path) -> None:
        self.free_kv_caches()
        self._offloader.onload()
        with torch.no_grad():
            self._copy_weights(self.config.model.resumed_from(checkpoint))
        self._has_starting_weights, self._unseeded_samples = False, 0
        self.zero_grad()

    def offload(self) -> None:
        """Make room for sampling. What moves to the host comes back when it is next needed."""
        self._offloader.offload()

    def onload_weights(self) -> None:
        self._offloader.onload("weights")

    def free_kv_caches(self) -> None:
        for engine in self.engines.values():
            engine.clear()

    def next_sampling_seed(self) -> int:
        """Return a new seed. They start afresh at each step, so that a resumed loop repeats."""
        self._unseeded_samples += 1
        return derive_seed(self.config.seed, "sample", self.optimizer.steps, self._unseeded_samples)

    def release_memory(self) -> None:
        release_memory()

    def configure_process(self, deterministic: bool, tf32: bool) -> None:
        """Set up the allocator and torch's switches, for as long as this worker lives."""
        stack = ExitStack()
        stack.enter_context(allocator_for(self.config.parallel.shards_params))
        if deterministic or tf32:
            stack.enter_context(numerics(deterministic, tf32))
        weakref.finalize(self, stack.close)

    @property
    def _device(self) -> torch.device:
        return self.config.hardware.device

    @staticmethod
    def _scale(scaler: GradScaler | None) -> float:
        return scaler.value if scaler else 1.0

    @torch.no_grad()
    def _adopt_edited_weights(self) -> None:
        """The caller may have changed their model's weights, which stale masters would undo."""
        if self._is_callers_model and not self._shard_starts:
            self._offloader.onload()
            for name, master in self.optimizer.masters.items():
                weight = self.optimizer.parameters[name]
                torch.where(weight == master.to(weight.dtype), master, weight, out=master)

    def _save_memory(self) -> ActivationOffloader | None:
        config, policy = self.config, self.policy
        if config.tiled_feed_forward:
            tile_feed_forward(policy.text_model, FEED_FORWARD_TILE[self._device.type])
        if config.gradient_checkpointing:
            if not policy.hf_model.supports_gradient_checkpointing:
                raise InputError("train.gradient_checkpointing: this model has no support for it.")
            policy.hf_model.activation_checkpointing_enable({"use_reentrant": False})
        if config.offload_activations:
            return ActivationOffloader(policy.layers, self._device)
        return None

    def _take_reference(self) -> None:
        if self._reference:
            return
        config, is_loaded = self.config, not self._has_starting_weights
        if is_loaded:
            policy, _ = self._load(config.model, config.hardware, config.longest, config.seed)
        else:
            policy = self.policy
        self._reference = {
            name: to_local(parameter).detach().to(config.hardware.dtype, copy=True)
            for name, parameter in policy.named_parameters()
            if parameter.requires_grad
        }
        if is_loaded:
            del policy, _
            release_memory()

    @torch.enable_grad()
    def _accumulate(self, call: LossCall | None, scale: float) -> ForwardBackwardResult | None:
        """Bring the gradient up to date with the earlier calls, and add this one's."""
        self.free_kv_caches()
        self._offloader.onload()
        if self._is_callers_model:
            self.gradients.reattach()
        calls = [*self._calls, *filter(None, [call])]
        while True:
            first = len(self._calls) if self._holds_calls else 0
            self._holds_calls, result = False, None
            try:
                if first == 0:
                    self._clear_gradients()
                    self._loss = 0.0
                for index in range(first, len(calls)):
                    with seeded(self._dropout_seed(index), self._device):
                        result = self._add_gradient(calls[index], scale)
                    self._loss += result.loss
                self._holds_calls = True
                return result
            except torch.OutOfMemoryError:
                if not self._may_shrink(calls):
                    raise
            # Outside the handler, whose traceback would keep the failed pass's tensors alive.
            self._micro_batch_tokens //= 2
            log.warning(
                "Out of memory. Going on with micro-batches of %d tokens.", self._micro_batch_tokens
            )
            release_memory()

    def _add_gradient(self, call: LossCall, scale: float) -> ForwardBackwardResult:
        """Nothing in the loop waits for a GPU, so the host packs while the last pass runs."""
        policy, losses, router_losses, outputs = self.policy.train(), [], [], []
        sequences = sum(len(e.sequences) for e in call.episodes if e.target_count)
        # Under sequence parallelism, each rank of a group computes the group's whole loss.
        sp_degree = policy.sequence.size if policy.sequence else 1
        replay = RoutingReplay(policy, self.config.model, call.episodes)
        with policy.reuse_image_features(), self._activations or nullcontext():
            for micro_batch, batch in self._micro_batches(call.episodes):
                balances = call.router_loss and micro_batch
                replaying = replay.of(micro_batch, batch)
                with (
                    replaying(),
                    record_router_loss(policy, batch.tree) if balances else nullcontext() as router,
                ):
                    used = call if micro_batch else _NO_LOSS
                    logprobs, loss = self._loss_of(batch, used, scale / sp_degree)
                if router:
                    router_loss = router() / sequences / sp_degree
                    loss = loss + call.router_loss * scale * router_loss.to(loss.device)
                    router_losses.append(router_loss.detach())
                if not policy.training:  # A loss function has scored or sampled with it.
                    policy.train()
                with replaying():  # Checkpointed layers route their tokens again.
                    self._backward(loss)
                losses.append(loss.detach())
                outputs.append(_Outputs(micro_batch, batch.host_targets, logprobs.detach()))
        total, router_total = self._sum_over_ranks(losses), self._sum_over_ranks(router_losses)
        found = self._gather_outputs(call.episodes, outputs, torch.empty(0))
        return ForwardBackwardResult(total / scale, found, router_total or None)

    def _loss_of(self, batch: Batch, call: LossCall, scale: float) -> tuple[Tensor, Tensor]:
        """Return the targets' log-probabilities and the scaled loss."""
        loss, entropy = call.loss, "entropy" in call.loss.reads

        def evaluate(outputs: Tensor, targets: Targets) -> Tensor:
            values = {**targets.values, "episode": targets.episode, "token": targets.token}
            values |= {"entropy": outputs[:, 1]} if entropy else {}
            if not loss.whole_episodes:
                return loss(outputs[:, 0], values) * scale
            host = batch.host_targets
            host_order = host.index.argsort()
            order = to_device(host_order, outputs.device)
            values = {name: value[order] for name, value in values.items()}
            values |= {name: host.values[name][host_order] for name in loss.reads_on_host}
            return loss(outputs[order, 0], values) * scale

        fused = None if loss.whole_episodes else evaluate
        output = self._forward(batch, call.temperature, fused, entropy)
        total = evaluate(output.outputs, batch.targets) if output.loss is None else output.loss
        return output.logprobs, total

    def _step(self, lr: float, scale: float) -> float:
        """Update the weights if all is finite, and return the gradient's norm."""
        self._accumulate(None, scale)
        self._holds_calls = False  # Finishing the gradient may sum it over the ranks in place.

        def update() -> float:
            norm = self.gradients.finish() / scale
            if math.isfinite(norm) and math.isfinite(self._loss):
                clipping = max(1.0, norm / (self.optimizer.settings.max_grad_norm or math.inf))
                self._has_starting_weights, self._unseeded_samples = False, 0
                self.optimizer.step(self.gradients.by_name, lr, scale * clipping)
            return norm

        return self._with_gradients(update)

    def _sum_over_ranks(self, terms: Sequence[Tensor]) -> float:
        return math.fsum(self.gather(math.fsum(map(float, terms))))

    def _gather_outputs(
        self, episodes: Sequence[Episode], outputs: Sequence[_Outputs], empty: Tensor
    ) -> list[Tensor]:
        """Return each episode's outputs, on the CPU, from whichever rank computed them."""
        rows = {episode: row for part in outputs for episode, row in part.read()}
        local = {i: rows[e].numpy() for i, e in enumerate(episodes) if e in rows}
        found = {i: array for part in self.gather(local) for i, array in part.items()}
        return [torch.from_numpy(found[i]) if i in found else empty for i in range(len(episodes))]

    def _split(self, episodes: Sequence[Episode]) -> list[list[Episode]]:
        return split_episodes(episodes, self._micro_batch_tokens, self.policy.supports_packing)

    def _micro_batches(self, episodes: Sequence[Episode]) -> Iterator[tuple[list[Episode], Batch]]:
        """Yield each micro-batch's episodes, packed. One without episodes is a dummy."""
        for micro_batch in self._split(episodes):
            interrupt.check()
            yield micro_batch, build_batch(micro_batch, self._device, self.policy.supports_packing)

    def _may_shrink(self, calls: Sequence[LossCall]) -> bool:
        return any(len(part) > 1 for call in calls for part in self._split(call.episodes))

    def _dropout_seed(self, call: int) -> int:
        return derive_seed(self.config.seed, "update", self.optimizer.steps, *[call] * (call > 0))

    def _offloadable(self) -> Offloadable:
        optimizer, packed = self.optimizer, (b for b in self.policy.buffers() if b.itemsize == 1)
        state = [*optimizer.masters.values(), *optimizer.moments.values(), self.gradients.flat]
        return {
            "weights": [*map(to_local, self.policy.parameters()), *packed],
            "reference": self._reference.values(),
            "optimizer": state,
        }

    def _copy_weights(self, checkpoint: ModelSpec) -> None:
        with self.swap_weights(self.optimizer.masters) as policy:
            load_weights(policy, checkpoint)
        for name, master in self.optimizer.masters.items():
            self.optimizer.parameters[name].copy_(master)

    def _shard(
        self, masters: Mapping[str, Tensor]
    ) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        """Return the master weights, and any shards that are updated in place of parameters."""
        return masters, {}

    @property
    def _shard_starts(self) -> Mapping[str, int]:
        """The number of values before this rank's shard, for each sharded trainable weight."""
        return {}

    def _make_gradients(self) -> Gradients:
        return Gradients(self.optimizer.parameters)

    def _clear_gradients(self) -> None:
        self.gradients.zero()

    def _forward(
        self, batch: Batch, temperature: float, loss: TokenLoss | None, entropy: bool
    ) -> PolicyOutput:
        return self.policy(batch, temperature, loss, entropy)

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def _with_gradients(self, update: Callable[[], float]) -> float:
        """Call `update` at the time when `gradients` has them all."""
        return update()

    def _full_weight(self, name: str, master: bool) -> Tensor:
        if name not in self.optimizer.parameters:
            return self.policy.get_parameter(name).detach().to(self._device)
        weight = self.optimizer.parameters[name].detach()
        if master:
            return self.optimizer.masters.get(name, weight).to(self._device)
        return weight.to(self._device, self.config.hardware.dtype)

    def _write_weights(self, folder: Path) -> None:
        with closing(TensorWriter()) as writer:
            self.saved_weights().write(self.weight_reader(), writer, folder, self.rank, [0])
            writer.flush()


def allocator_for(shards_params: bool) -> AbstractContextManager[object]:
    """Gathered weights come and go in many sizes. Kept, their holes cost what sharding saves."""
    return returning_memory() if shards_params else reusing_memory()


class _Zero(Loss):
    def __call__(self, logprobs: Tensor, values: Values) -> Tensor:
        return 0 * logprobs.sum()


_NO_LOSS = LossCall((), _Zero())
