"""Evaluate on vLLM or SGLang servers: running ones, or ones that are started for it."""

import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from burnish.calling import CallError
from burnish.errors import InputError
from burnish.evaluation.exams import Exam
from burnish.evaluation.subjects import Subject
from burnish.model.locating import Location, reading_model
from burnish.recipe.engine import Engine
from burnish.sampling import Sample, SamplingSettings
from burnish.sampling.remote import APIS, Fleet, Launch, Limits, Replica, Weights
from burnish.sampling.remote.starting import start_replicas
from burnish.sampling.servers import reading_reply

log = logging.getLogger(__name__)

_LABEL_PREFIX = "burnish-"
_MEMORY_SHARE, _SPARE_POSITIONS = 0.85, 8


def check_servable(subject: Subject, engine: Engine, exams: Sequence[Exam]) -> None:
    settings, lora = subject.source.settings, subject.source.settings.lora
    if any(problem.images for exam in exams for problem in exam.problems):
        raise InputError("engine: a server cannot be sent images. Use the local engine.")
    # SGLang scales every adapter by alpha / rank.
    beyond = ["dora", "bias", "target_parameters", *["rslora"] * (engine.name == "sglang")]
    unusual = lora and subject.source.adapter and lora.changed(*beyond)
    if unusual or settings.config or settings.quantization == "nf4" or subject.source.tokens.new:
        raise InputError(
            f"engine: a server would not compute {subject.name} as it was trained. Use the local "
            "engine, or evaluate what `burnish export --merge` makes of it."
        )


def serve(
    subject: Subject,
    engine: Engine,
    slots: int,
    exams: Sequence[Exam],
    folder: Path,
    check: Callable[[], None],
    closing: ExitStack,
) -> Sample:
    longest, source = max(exam.longest for exam in exams), subject.source
    launch = _launch(subject, engine, slots, longest)
    places = engine.url or start_replicas(engine, launch, folder, closing)
    limits = Limits(slots, engine.timeout, engine.max_wait)
    replicas = [_Replica(APIS[engine.name], place, limits) for place in places]
    fleet = closing.enter_context(_Fleet(replicas, check))
    fleet.connect()
    for replica in (own for own in replicas if own.context and own.context < longest):
        raise InputError(
            f"engine: {replica.name} reads at most {replica.context} tokens, but a prompt and its "
            f"response may have {longest}. Start it with a longer context, or lower max_new_tokens."
        )
    owner = f"{_LABEL_PREFIX}{uuid.uuid4().hex[:8]}"
    weights = Weights(Path(source.base.name), f"{owner}-model", owner, 0, is_adapter=False)
    if engine.url and not fleet.serves(source.base):
        log.info("Sending the weights of %s to the servers.", source.base.name)
        fleet.load(weights := replace(weights, folder=_folder(source.base)), wake=False)
    else:
        for replica in replicas:
            replica.has_own_weights = True
    if source.adapter:
        closing.callback(fleet.leave, owner, False)
        weights = Weights(_folder(source.adapter), f"{owner}-adapter", owner, 0, is_adapter=True)
        fleet.load(weights, wake=False)
    return partial(fleet.sample, weights)


class _Replica(Replica):
    has_own_weights = False
    """Whether it was started on the model, which then bears no label of ours."""

    async def serves(self, model: Location) -> bool:
        """A folder may have changed since the server read it, so one is sent if it can be."""
        async with self._connection() as api:
            with reading_reply():
                card = (await self._patiently(api.models))[0]
                if model.name != (card.get("root") or card["id"]):
                    return False
            with suppress(CallError):  # Then it has no route by which weights could be changed.
                label = await self._patiently(api._model_label)
                return bool(model.commit) and not str(label).startswith(_LABEL_PREFIX)
        return True

    async def _holds(self, weights: Weights) -> bool:
        return (self.has_own_weights and not weights.is_adapter) or await super()._holds(weights)


class _Fleet(Fleet):
    replicas: Sequence[_Replica]

    def __enter__(self) -> "_Fleet":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def serves(self, model: Location) -> bool:
        return all(self._run((r.watching(r.serves(model)) for r in self.replicas), self._check))


def _folder(place: Location) -> Path:
    if not place.commit:
        return Path(place.name)
    with reading_model(place.name):
        wanted = ["*.safetensors", "*.json"]
        return Path(snapshot_download(place.name, allow_patterns=wanted, **place.arguments))


def _launch(subject: Subject, engine: Engine, slots: int, longest: int) -> Launch:
    source, hardware = subject.source, subject.hardware
    share = _MEMORY_SHARE if engine.memory_share == "auto" else engine.memory_share
    return Launch(
        model=source.base.name,
        revision=source.base.commit,
        tokenizer=source.base.name,
        dtype=str(hardware.dtype).removeprefix("torch."),
        context=min(longest + _SPARE_POSITIONS, subject.context),
        slots=slots,
        tensor_parallel=engine.tensor_parallel,
        memory_share=share if hardware.device.type == "cuda" else None,
        lora_rank=lora.rank if source.adapter and (lora := source.settings.lora) else None,
        sleeps=False,
        trust_remote_code=source.settings.trust_remote_code,
        sampling=SamplingSettings(1),  # It decides only which log-probabilities are reported.
    )
