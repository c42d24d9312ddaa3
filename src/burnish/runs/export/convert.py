"""Write a trained model in the form that was asked for, and check its logits after a reload."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.config.model import ModelConfig
from burnish.models import ModelSpec, open_model, open_trained
from burnish.models.files.bases import keep_copy
from burnish.models.files.fingerprints import check_unchanged
from burnish.models.files.location import BASE_FILE, stored_dtype
from burnish.models.fp32_weights import stays_in_fp32
from burnish.models.hf_config import context_length, load_config
from burnish.models.load import unloaded_weights
from burnish.models.runtime import without_progress_bars, without_transformers_warnings
from burnish.models.save import save_adapter, save_metadata
from burnish.models.vision.encoder import to_model_device
from burnish.models.vision.processor import probe_picture
from burnish.models.vision.tower import has_tower
from burnish.runs.export.formats import FORMATS
from burnish.runs.export.gguf.families import ARCHITECTURES
from burnish.runs.export.serving import vllm_options
from burnish.runs.export.shards import by_layer, write_shards
from burnish.runs.export.weights import load_from_disk, merge_lazily
from burnish.storage.summary import find_run
from burnish.utils.errors import BurnishError, InputError

log = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The most that each kind of rounding can explain. A wrong or missing weight gives about 1.
_TOLERANCES = {"exact": 1e-3, "half": 0.1, "int8": 0.25, "int4": 0.8}
_GGUF_ROUNDINGS = {"f16": "half", "bf16": "half", "q8_0": "int8"}
_QUESTION = "A train covers 120 km in 2 hours. How far does it go in 5 hours, and why?"
_ANSWER = "It covers 120 / 2 = 60 km in one hour, so in 5 hours it covers 5 * 60 = 300 km."


@dataclass(frozen=True)
class ExportInfo:
    form: str
    is_adapter: bool
    is_reward_model: bool
    has_template: bool
    base: str | None
    """An adapter's base, if that is on the Hub."""
    logit_error: float
    files: list[str]
    reads_images: bool
    vllm_options: list[str]
    gguf_file: str | None
    has_gguf_family: bool


@dataclass(frozen=True)
class Form:
    """What was asked for."""

    merge: bool
    quantize: str | None
    dtype: str | None
    gguf: str | None


@torch.no_grad()
@without_progress_bars()
def convert(
    origin: Path, folder: Path, wanted: Form, name: str, trust_remote_code: bool
) -> ExportInfo:
    spec = _restore_tower(open_trained(str(origin), trust_remote_code=trust_remote_code), origin)
    as_adapter = spec.adapter is not None and not (wanted.merge or wanted.quantize or wanted.gguf)
    if as_adapter and wanted.dtype:
        raise InputError("dtype: an adapter is exported as it is. Merge it, or leave this out.")
    if wanted.merge and spec.adapter is None:
        log.info("The model has no adapter, so there is nothing to merge.")
    if wanted.quantize and spec.stores_mxfp4:
        raise InputError("quantize: this model's experts are in four bits already. Leave it out.")
    gguf = None
    if wanted.gguf:
        from burnish.runs.export.gguf.export import GgufExport

        gguf = GgufExport(spec, wanted.gguf, folder, name)
    model, probe = load_from_disk(spec), _probe(spec, with_image=not gguf)
    trained, untuned = _outputs(model, probe), None
    if spec.adapter and not as_adapter and model.active_peft_config.bias == "none":
        with model.disable_adapter():
            untuned = _outputs(model, probe)
    if gguf:
        form, rounding = f"GGUF, {wanted.gguf}", _GGUF_ROUNDINGS.get(wanted.gguf or "", "int4")
        model, weights = merge_lazily(model)
        gguf.write(model, weights)
    elif as_adapter:
        form, rounding = "adapter", "exact"
        _write_adapter(model, spec, folder)
    else:
        form, rounding = _write_full_model(model, spec, wanted, folder)
    check_unchanged(spec.base.stamps)
    reloaded = model if gguf else _reload(spec, folder)
    return ExportInfo(
        form=form,
        is_adapter=as_adapter,
        is_reward_model=spec.value_head,
        has_template=bool(spec.tokens.template),
        base=spec.base.name if spec.adapter and spec.base.commit else None,
        logit_error=_check_logits(_outputs(reloaded, probe), trained, untuned, rounding),
        files=sorted(path.name for path in folder.iterdir()),
        reads_images=has_tower(spec.config) and not gguf,
        vllm_options=vllm_options(spec, as_adapter),
        gguf_file=gguf.path.name if gguf else None,
        has_gguf_family=spec.config.get_text_config().model_type in ARCHITECTURES,
    )


def _restore_tower(spec: ModelSpec, origin: Path) -> ModelSpec:
    """Take a missing vision tower from the run's base. Burnish 0.1 saved Qwen3.5 without it."""
    stored, run = spec.base.json(spec.base.marker.name), find_run(origin)
    if spec.adapter or has_tower(spec.config) or "vision_config" not in stored:
        return spec
    with suppress(InputError):
        if run and (start := run.manifest["model"]):
            settings = ModelConfig(name=start["name"])
            whole = open_model(settings, start["revision"], recorded=start["fingerprint"])
            if has_tower(whole.config) and whole.fingerprint() == start["fingerprint"]:
                config = load_config(spec.base, {}, trust_remote_code=False)
                tokens = replace(spec.tokens, processor_files=whole.tokens.processor_files)
                return replace(spec, config=config, tokens=tokens, tower_spec=whole)
    log.warning("It was stored without its vision tower, so it is exported as a text model.")
    return spec


def _exact_dtype(spec: ModelSpec) -> torch.dtype:
    """Return the narrowest dtype that holds a whole model's weights, whatever its config says."""
    return spec.base.rounding or stored_dtype(spec.base) or spec.trained_dtype


def _write_adapter(model: Any, spec: ModelSpec, folder: Path) -> None:
    """Save the adapter anew, since its folder may hold training state and private files."""
    assert spec.adapter is not None
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data = parameter.data.to(spec.adapter.rounding)
    trained_on = spec.adapter.json(BASE_FILE)
    save_adapter(model, replace(spec, base=keep_copy(spec.base)), folder, trained_on)


def _write_full_model(model: Any, spec: ModelSpec, wanted: Form, folder: Path) -> tuple[str, str]:
    """Return the form in words, and the kind of rounding."""
    # A merge is exact only in fp32: half precision rounds a small adapter away.
    exact = torch.float32 if spec.adapter else _exact_dtype(spec)
    default = spec.trained_dtype if wanted.quantize else exact
    dtype = _DTYPES[wanted.dtype] if wanted.dtype else default
    model, weights = merge_lazily(model)
    storage, parameters = FORMATS[wanted.quantize](model), dict(model.named_parameters())
    unloaded = unloaded_weights(model, spec.tower_spec or spec) if has_tower(spec.config) else {}
    dtypes = {name: torch.float32 if stays_in_fp32(model, name) else dtype for name in parameters}
    converted = (
        (name, weight.to(dtypes.get(name, weight.dtype)))
        for name, weight in chain(weights, unloaded.items())
    )
    tensors = chain.from_iterable(storage.store(layer).items() for layer in by_layer(converted))
    write_shards(tensors, folder, storage.metadata)
    model.config.quantization_config = storage.config()
    save_metadata(model, dtype, spec, folder)
    number_format = wanted.quantize or str(dtype).removeprefix("torch.")
    rounding = wanted.quantize or ("exact" if dtype in (exact, torch.float32) else "half")
    return f"{'merged model' if spec.adapter else 'model'}, {number_format}", rounding


def _reload(spec: ModelSpec, folder: Path) -> Any:
    written = open_trained(str(folder), trust_remote_code=spec.settings.trust_remote_code)
    if written.adapter:
        settings = written.settings.model_copy(update={"quantization": spec.settings.quantization})
        written = replace(written, settings=settings)
    return load_from_disk(written)


def _probe(spec: ModelSpec, with_image: bool) -> dict[str, Tensor]:
    """Return inputs to compare on, with an image if there is a vision tower to check."""
    if with_image and spec.processor and spec.expects_images:
        processor = spec.processor.without_tiles()
        text = f"{processor.token}{_QUESTION} {_ANSWER}"
        images = [[probe_picture()]]
        return dict(processor.hf_processor(text=[text], images=images, return_tensors="pt"))
    template = spec.tokens.template
    turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    text = template.render(turns) if template else f"{_QUESTION} {_ANSWER}"
    ids = spec.tokenizer(text, add_special_tokens=not template).input_ids
    return {"input_ids": torch.tensor([ids[: context_length(spec.config)]])}


@without_transformers_warnings()  # It would recommend kernels, for this one short pass.
def _outputs(model: Any, probe: dict[str, Tensor]) -> Tensor:
    """Return the centered logits, or a reward model's score at every position."""
    hf_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    probe = to_model_device(probe, hf_model)
    if hf_model.get_output_embeddings() is None:
        return hf_model.score(hf_model.base_model(**probe, use_cache=False)[0][0]).float().cpu()
    logits = hf_model(**probe, use_cache=False).logits[0].float().cpu()
    return logits - logits.mean(-1, keepdim=True)


def _check_logits(
    exported: Tensor, trained: Tensor, untuned: Tensor | None, rounding: str
) -> float:
    error = ((exported - trained).norm() / trained.norm()).item()
    if not error <= _TOLERANCES[rounding]:
        raise BurnishError(
            f"Reloaded, the export's logits differ from the trained model's by {error:.1%}, which "
            "is more than its rounding can explain, so it was not kept. Try more bits."
        )
    if untuned is not None and rounding != "exact":
        tuning = ((untuned - trained).norm() / trained.norm()).item()
        if error > tuning / 2:
            log.warning(
                "Rounding moves the logits by %.2f%%, and the adapter only by %.2f%%, so the "
                "export may have lost much of its tuning. Evaluate it, or use more bits.",
                100 * error,
                100 * tuning,
            )
    return error
