"""The public trainer. Every built-in method is written on it."""

import logging
import math
import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from burnish.batch import Episode
from burnish.batch.episode import ARGUMENT_NAMES
from burnish.config.engine import EngineConfig
from burnish.config.loader import validate
from burnish.config.parallel import ParallelConfig
from burnish.config.schema import OptimizerConfig
from burnish.data import Encoder
from burnish.distributed.launch import current_cluster
from burnish.losses.base import CrossEntropy, Loss
from burnish.losses.policy import POLICY_LOSS_OPTIONS, named_policy_loss
from burnish.models import load_policy
from burnish.models.runtime import numerics, release_memory, without_progress_bars
from burnish.sampling.remote.checks import EngineSpec
from burnish.storage.checkpoints import write_state
from burnish.trainer.checkpoint import load_optimizer, write_checkpoint
from burnish.trainer.config import TrainerConfig, open_spec, resolve_config, resolve_hardware
from burnish.trainer.folders import read_saved_state, replacing_model
from burnish.trainer.function_loss import LossFunction, all_positions, forward_backward_function
from burnish.trainer.offload import Offloader
from burnish.trainer.results import ForwardBackwardResult, OptimStepResult
from burnish.trainer.sampler import Sampler, build_engine, check_engine
from burnish.trainer.shared_base import SharedBase
from burnish.trainer.worker import LoadPolicy, LossCall, Worker
from burnish.utils.errors import InputError, did_you_mean, join_names

if TYPE_CHECKING:  # One process need not wait for torch.distributed to be imported.
    from burnish.distributed.cluster import Cluster

log = logging.getLogger(__name__)

Folder = str | PathLike[str]
_STEP_SETTINGS = "betas", "eps", "weight_decay", "max_grad_norm"


class Trainer:
    """A model with its gradient and its optimizer, for writing a training loop.

    `model` is a Hub id, a folder, a `SharedBase`, or a loaded transformers or PEFT model, which is
    trained in place unless it is sharded. `lora`, `optimizer` and `parallel` take the keys of those
    sections of a recipe, and other keywords are those of its `model` section, or `system_prompt`,
    `template_args` and `value_head`. Inside `burnish.launch`, the model is trained on all of the
    processes.
    """

    _worker: Worker | None
    _offloader: Offloader

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        lora: Mapping[str, Any] | None = None,
        optimizer: Mapping[str, Any] | None = None,
        parallel: Mapping[str, Any] | None = None,
        precision: str = "auto",
        device: str = "auto",
        seed: int = 0,
        max_length: int | str = "auto",
        micro_batch_tokens: int | str = "auto",
        gradient_checkpointing: bool | str = "auto",
        tiled_feed_forward: bool | str = "auto",
        offload_activations: bool | str = "auto",
        deterministic: bool = False,
        tf32: bool = False,
        **model_settings: Any,
    ) -> None:
        cluster = current_cluster()
        started = cluster.place.size if cluster else 1
        layout = validate(ParallelConfig, {"processes": started, **(parallel or {})}, "parallel")
        if layout.processes not in (1, started):
            raise InputError(
                f"parallel.processes: it is {layout.processes}, but this script runs on {started}. "
                f"Make the trainer inside burnish.launch(main, processes={layout.processes})."
            )
        cluster = cluster if layout.processes > 1 else None
        load: LoadPolicy
        with without_progress_bars():
            if isinstance(model, SharedBase):
                given = {"tokenizer": tokenizer, "precision": precision, "device": device}
                _check_shared(model_settings | given, layout)
                spec, hardware, load = model.spec_with(lora), model.hardware, model.load_policy
            else:
                device = cluster.device if cluster and device == "auto" else device
                hardware, load = resolve_hardware(device, precision), load_policy
                spec = open_spec(model, tokenizer, {**model_settings, "lora": lora})
            config = resolve_config(
                spec,
                hardware,
                optimizer=optimizer or {},
                parallel=layout,
                per_node=cluster.place.per_node if cluster else 1,
                train={
                    "seed": seed,
                    "max_length": max_length,
                    "micro_batch_tokens": micro_batch_tokens,
                    "gradient_checkpointing": gradient_checkpointing,
                    "tiled_feed_forward": tiled_feed_forward,
                    "offload_activations": offload_activations,
                },
            )
            layout = config.parallel
            on_copy = (
                layout.shards_params
                or layout.zero_stage
                or (cluster and layout.shard == "optimizer")
            )
            if config.model.loaded and on_copy:
                log.warning(
                    "Sharded training works on a copy, so the model that you passed keeps its "
                    "starting weights. Get the trained ones with save_model."
                )
            # Kernels are compiled and checked as the model loads, for the switches of that moment.
            everywhere = cluster.entering if cluster else operator.call
            with (
                everywhere(numerics, deterministic, tf32)
                if deterministic or tf32
                else nullcontext()
            ):
                self._start(config, cluster, load=load)
        self.worker.on_every_rank(Worker.configure_process, deterministic, tf32)

    @classmethod
    def from_config(
        cls, config: TrainerConfig, cluster: "Cluster | None", beside: "Trainer | None" = None
    ) -> Self:
        """Return a run's trainer. One `beside` another shares its groups and its offloader."""
        trainer = cls.__new__(cls)
        trainer._start(config, cluster, beside)
        return trainer

    def forward_backward(
        self,
        episodes: Sequence[Episode],
        loss: str | Loss | LossFunction | None = None,
        *,
        temperature: float | None = None,
        router_loss: float | None = None,
        **options: Any,
    ) -> ForwardBackwardResult:
        """Add the gradient of the episodes' summed loss. If it raises, the gradient is as it was.

        `loss` is a built-in loss's name (by default cross_entropy), which takes `options`, or
        `function(logprobs, episodes)`. The function gets a tensor for each episode, as `logprobs`
        returns them, and also `entropy` and `reference_logprobs` if it has parameters of those
        names.
        """
        episodes = self._checked(episodes)
        if loss is None and any("advantage" in episode.values for episode in episodes):
            raise InputError('loss: cross-entropy ignores advantages. Name a loss, such as "ppo".')
        loss = _find_loss("cross_entropy" if loss is None else loss, options)
        # Imitating a response has nothing to do with the temperature that it was sampled at.
        temperature = _temperature([] if isinstance(loss, CrossEntropy) else episodes, temperature)
        router_loss = self.config.model.settings.router_loss if router_loss is None else router_loss
        if not isinstance(loss, Loss):
            if not any(len(episode.tokens) > 1 for episode in episodes):
                raise InputError("episodes: a loss function needs at least one token to predict.")
            return forward_backward_function(self.worker, episodes, loss, temperature, router_loss)
        _check_values(episodes, loss)
        # Only a router learns from an episode whose loss is zero.
        episodes = [e if router_loss or loss.has_gradient(e) else _SKIPPED for e in episodes]
        name = "reference_logprob"
        if name in loss.reads and not all(name in episode.values for episode in episodes):
            found = self._score(episodes, temperature, reference=True)
            episodes = [
                e.with_values(**{name: row}) for e, row in zip(episodes, found, strict=True)
            ]
        call = LossCall(episodes, loss, temperature, router_loss)
        return self.worker.on_every_rank(Worker.forward_backward, call)

    def optim_step(self, lr: float | None = None, **settings: Any) -> OptimStepResult:
        """Clip the gradient, update the weights and clear the gradient.

        `settings` replace the optimizer's `betas`, `eps`, `weight_decay` or `max_grad_norm`, for
        this step alone.
        """
        if unknown := settings.keys() - _STEP_SETTINGS:
            raise InputError(
                f"optim_step has no option {min(unknown)}. It has {join_names(_STEP_SETTINGS)}."
            )
        given = self.config.optimizer.model_dump(exclude_defaults=True) | settings | {"lr": 0.0}
        changed = validate(OptimizerConfig, given, "optim_step") if settings else None
        rate = self.config.optimizer.lr if lr is None else lr
        if isinstance(rate, str):
            raise InputError(
                'lr: give it to optim_step, or to the trainer as optimizer={"lr": ...}.'
            )
        if not 0 <= rate < math.inf:
            raise InputError(f"lr: it must be finite and at least 0, not {rate}.")
        if not self.worker.has_gradient:
            raise InputError("optim_step: there is no gradient. Call forward_backward first.")
        return self.worker.on_every_rank(Worker.optim_step, float(rate), changed)

    def zero_grad(self) -> None:
        """Discard what `forward_backward` has added since the last optimizer step."""
        self.worker.on_every_rank(Worker.zero_grad)

    def logprobs(
        self,
        episodes: Sequence[Episode],
        *,
        temperature: float | None = None,
        reference: bool = False,
    ) -> list[Tensor]:
        """Return a tensor for each episode, whose item i is the log-probability of `tokens[i]`.

        Item 0 is 0. With `reference`, they are those of the model that training started from.
        """
        episodes = self._checked(episodes)
        whole, temperature = [*map(all_positions, episodes)], _temperature(episodes, temperature)
        found = self._score(whole, temperature, reference)
        return [episode.scatter(row) for episode, row in zip(whole, found, strict=True)]

    def target_logprobs(
        self,
        episodes: Sequence[Episode],
        *,
        temperature: float | None = None,
        reference: bool = False,
    ) -> list[Tensor]:
        """Return the log-probabilities of each episode's targets alone, which costs less."""
        episodes = self._checked(episodes)
        return self._score(episodes, _temperature(episodes, temperature), reference)

    def sampler(
        self, engine: Mapping[str, Any] | EngineConfig | EngineSpec | None = None
    ) -> Sampler:
        """Return a sampler that follows this trainer's weights. `engine` is as in a recipe."""
        if not isinstance(engine, EngineConfig | EngineSpec):
            engine = check_engine(engine or {}, self.config, self.closing)
        return Sampler(self.worker, self.encoder, build_engine(engine, self.worker, self.closing))

    def save_model(self, folder: Folder) -> None:
        """Write the model or adapter with its tokenizer, for transformers, PEFT and vLLM."""
        with replacing_model(folder, self.config.model) as draft:
            self.write_model(draft)

    def save_state(self, folder: Folder) -> None:
        """Write the model and the optimizer's state, from which `load_state` resumes exactly."""
        with replacing_model(folder, self.config.model) as draft:
            state, written = write_checkpoint(self.worker, draft, will_wait=True)
            write_state(draft, {"learner": state}, written.result())

    def load_state(self, folder: Folder) -> None:
        """Resume from `save_state`, or from a run's checkpoint. Any gradient is discarded."""
        path = Path(folder).expanduser().resolve()
        state = read_saved_state(path, self.config)
        self.load_weights(path)
        self.load_optimizer(path, state["learner"])

    def write_model(self, folder: Path) -> None:
        """Write the model into an existing folder."""
        self.worker.save_weights(folder)

    def load_weights(self, checkpoint: Path) -> None:
        with without_progress_bars():
            self.worker.on_every_rank(Worker.load_weights, checkpoint.resolve())

    def load_optimizer(self, checkpoint: Path, state: Mapping[str, Any]) -> None:
        self.worker.on_every_rank(load_optimizer, checkpoint.resolve(), state)

    @property
    def worker(self) -> Worker:
        if self._worker is None:
            raise InputError("This trainer has been closed.")
        return self._worker

    @property
    def weight_version(self) -> int:
        """The number of optimizer steps that have changed the weights."""
        return self.worker.optimizer.steps

    @property
    def tokenizer(self) -> Any:
        return self.config.model.tokenizer

    @cached_property
    def encoder(self) -> Encoder:
        model = self.config.model
        encoder = Encoder.of(model, model.tokens.prompting.system_prompt)
        return replace(encoder, final_token=model.final_token)

    def close(self) -> None:
        """Stop any servers that its samplers started, and free the model."""
        self.closing.close()
        if self._worker and self.cluster:
            self.cluster.discard(self._worker)
            self.cluster.discard(self._offloader)
        self._worker, self._offloader = None, Offloader()
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(
        self,
        config: TrainerConfig,
        cluster: "Cluster | None",
        beside: "Trainer | None" = None,
        load: LoadPolicy = load_policy,
    ) -> None:
        self.config, self.cluster, self.closing = config, cluster, ExitStack()
        weakref.finalize(self, self.closing.close)
        # It is worked out now, so that saving after an error has less that can fail.
        config.model.tokens.response_template  # noqa: B018
        parts = config.parallel.offloaded
        if cluster is None:
            self._offloader = beside._offloader if beside else Offloader(parts)
            self._worker = Worker(config, self._offloader, load)
            return
        from burnish.trainer.parallel.dims import ParallelDims
        from burnish.trainer.parallel.workers import build_worker

        device = config.hardware.device.type
        self._offloader = beside._offloader if beside else cluster.create(Offloader, parts)
        self._dims: ParallelDims = (
            beside._dims
            if beside
            else cluster.create(ParallelDims.of, config.parallel, cluster, device)
        )
        self._worker = cluster.create(build_worker, config, self._offloader, cluster, self._dims)

    def _score(
        self, checked: Sequence[Episode], temperature: float, reference: bool
    ) -> list[Tensor]:
        outputs = self.worker.on_every_rank(Worker.forward, checked, temperature, reference)
        return [output[:, 0] for output in outputs]

    def _checked(self, episodes: Iterable[Episode]) -> list[Episode]:
        if not isinstance(episodes, Iterable):
            raise InputError("episodes: expected a list of Episode. Put a single one in brackets.")
        episodes = list(episodes)
        for index, episode in enumerate(episodes):
            if not isinstance(episode, Episode):
                raise InputError(f"episodes[{index}] is {type(episode).__name__}, not an Episode.")
            for sequence in episode.sequences:
                self.config.check_ids(sequence.tokens, f"episodes[{index}]")
                self.config.check_ids(sequence.labels, f"episodes[{index}]")
                if len(sequence.tokens) > self.config.max_length + self.config.model.value_head:
                    raise InputError(
                        f"episodes[{index}] has {len(sequence.tokens)} tokens, but max_length is "
                        f"{self.config.max_length}."
                    )
        return episodes


_SKIPPED = Episode.from_sequences(())


def _check_shared(settings: Mapping[str, Any], layout: ParallelConfig) -> None:
    if given := [name for name, value in settings.items() if value not in (None, "auto")]:
        raise InputError(f"{given[0]}: give it to the SharedBase, for all of its trainers.")
    if layout.processes > 1 or layout.offloaded:
        raise InputError("parallel: a SharedBase stays on the device of one process.")


def _find_loss(loss: Any, options: Mapping[str, Any]) -> Loss | LossFunction:
    if isinstance(loss, str) and loss in POLICY_LOSS_OPTIONS:
        return named_policy_loss(loss, options)
    if not callable(loss) and loss != "cross_entropy":
        hint = did_you_mean(str(loss), ["cross_entropy", *POLICY_LOSS_OPTIONS])
        raise InputError(f"loss: there is no loss {loss!r}. {hint}")
    if options:
        raise InputError(f"forward_backward: {min(options)} is not an option of this loss.")
    return loss if callable(loss) else CrossEntropy()


def _check_values(episodes: Sequence[Episode], loss: Loss) -> None:
    needed = set(loss.reads) - {"token", "episode", "entropy", "reference_logprob"}
    for index, episode in enumerate(episodes):
        if missing := needed - episode.values.keys():
            name = ARGUMENT_NAMES.get(min(missing), min(missing))
            raise InputError(f"episodes[{index}] has no {name}, which this loss needs.")


def _temperature(episodes: Sequence[Episode], given: float | None) -> float:
    """Return the temperature that was asked for, or else the one that sampled the episodes."""
    found = {given} if given is not None else {e.temperature or 1.0 for e in episodes} or {1.0}
    if len(found) > 1:
        raise InputError(
            f"The episodes were sampled at the temperatures {sorted(found)}. Pass each kind in a "
            "call of its own, or give temperature."
        )
    if not 0 < (temperature := found.pop()) < math.inf:
        raise InputError(f"temperature: it must be above 0, not {temperature}.")
    return temperature
