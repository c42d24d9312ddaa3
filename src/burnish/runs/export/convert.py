"""Write a trained model in the form that was asked for, and check its logits after a reload."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import TorchAoConfig

from burnish.config.model import ModelConfig
from burnish.models import ModelSpec, open_model, open_trained
from burnish.models.files.bases import keep_copy
from burnish.models.files.location import BASE_FILE, report_load_errors, stored_dtype
from burnish.models.hf_config import context_length, load_config
from burnish.models.load import load_fp32, to_stock_model
from burnish.models.moe.packed import PackedWeights
from burnish.models.runtime import (
    release_memory,
    without_progress_bars,
    without_transformers_warnings,
)
from burnish.models.save import save_adapter, save_full_model, save_metadata
from burnish.models.vision.encoder import to_model_device
from burnish.models.vision.processor import probe_picture
from burnish.models.vision.tower import has_tower
from burnish.runs.export.expert_shards import write_expanded
from burnish.storage.summary import find_run
from burnish.utils.errors import BurnishError, InputError

log = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The most that each kind of rounding can explain. A wrong or missing weight gives about 1.
_TOLERANCES = {"exact": 1e-3, "half": 0.1, "int8": 0.25, "int4": 0.8}
_INT4_GROUP = 32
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


@torch.no_grad()
def convert(
    origin: Path,
    folder: Path,
    merge: bool,
    quantize: str | None,
    dtype: str | None,
    trust_remote_code: bool,
) -> ExportInfo:
    with without_progress_bars():
        spec = open_trained(str(origin), trust_remote_code=trust_remote_code)
        spec = _restore_tower(spec, origin)
        as_adapter = spec.adapter is not None and not merge and not quantize
        if as_adapter and dtype:
            raise InputError("dtype: an adapter is exported as it is. Merge it, or leave this out.")
        if merge and spec.adapter is None:
            log.info("The model has no adapter, so there is nothing to merge.")
        if quantize and spec.stores_mxfp4:
            raise InputError(
                "quantize: this model's experts are in four bits already. Leave it out."
            )
        model, probe = load_fp32(spec), _probe(spec)
        expands = not quantize and any(isinstance(m, PackedWeights) for m in model.modules())
        trained, untuned = _outputs(model, probe), None
        if spec.adapter and model.active_peft_config.bias == "none":
            with model.disable_adapter():
                untuned = _outputs(model, probe)
        if as_adapter:
            form, rounding = "adapter", "exact"
            _write_adapter(model, spec, folder)
        else:
            # A merge is exact only in fp32: half precision rounds a small adapter away.
            exact = torch.float32 if spec.adapter else _exact_dtype(spec)
            chosen = _DTYPES[dtype] if dtype else spec.trained_dtype if quantize else exact
            number_format = quantize or str(chosen).removeprefix("torch.")
            form = f"{'merged model' if spec.adapter else 'model'}, {number_format}"
            rounding = quantize or ("exact" if chosen in (exact, torch.float32) else "half")
            if expands:
                save_metadata(write_expanded(model, chosen, folder), chosen, spec, folder)
            else:
                _write_full_model(model, spec, chosen, quantize, folder)
        del model
        release_memory()
        if as_adapter or expands:
            reloaded = _reload_in_burnish(spec, folder)
        else:
            reloaded = _reload(spec, folder, "auto" if quantize else torch.float32)
        error = _check_logits(_outputs(reloaded, probe), trained, untuned, rounding)
    return ExportInfo(
        form=form,
        is_adapter=as_adapter,
        is_reward_model=spec.value_head,
        has_template=bool(spec.tokens.template),
        base=spec.base.name if spec.adapter and spec.base.commit else None,
        logit_error=error,
        files=sorted(path.name for path in folder.iterdir()),
        reads_images=has_tower(spec.config),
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


def _write_full_model(
    model: Any, spec: ModelSpec, dtype: torch.dtype, quantize: str | None, folder: Path
) -> None:
    model = to_stock_model(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    if not quantize:
        save_full_model(model, dtype, spec, folder)
        return
    with TemporaryDirectory(dir=folder) as scratch:
        save_full_model(model, dtype, spec, Path(scratch))
        model.to("meta")
        model = _reload(spec, Path(scratch), dtype, **_quantization_options(quantize))
        if not any(hasattr(parameter, "qdata") for parameter in model.parameters()):
            raise InputError(
                f"quantize: torchao has nothing to quantize in a {model.config.model_type}."
            )
        save_full_model(model, dtype, spec, folder)


def _quantization_options(kind: str) -> dict[str, Any]:
    from torchao import quantization as ao

    if kind == "int8":
        int8 = ao.Int8WeightOnlyConfig(set_inductor_config=False)
        return {"quantization_config": TorchAoConfig(int8)}
    if torch.cuda.is_available():
        packed = ao.Int4WeightOnlyConfig(
            _INT4_GROUP, False, int4_packing_format="tile_packed_to_4d"
        )
        return {"quantization_config": TorchAoConfig(packed), "device_map": "cuda"}
    log.warning("torchao packs int4 only on CUDA. Here each 4-bit value is stored in a whole byte.")
    int4 = torch.int4  # type: ignore[attr-defined]
    portable = ao.IntxWeightOnlyConfig(int4, ao.PerGroup(_INT4_GROUP), ao.MappingType.ASYMMETRIC)
    return {"quantization_config": TorchAoConfig(portable)}


def _reload(spec: ModelSpec, folder: Path, dtype: torch.dtype | str, **options: Any) -> Any:
    """Load a folder as a user would, with plain transformers."""
    if dtype == "auto" and torch.cuda.is_available():
        options["device_map"] = "cuda"
    with report_load_errors("the export", "export"):
        return spec.model_class.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=spec.hf_attention,
            use_kernels=False,
            trust_remote_code=spec.settings.trust_remote_code,
            **options,
        )


def _reload_in_burnish(spec: ModelSpec, folder: Path) -> Any:
    """Load an adapter as the original was, or a model whose experts are read a layer at a time."""
    written = open_trained(str(folder), trust_remote_code=spec.settings.trust_remote_code)
    if not written.adapter:
        return load_fp32(replace(written, experts_on_disk=True))
    settings = written.settings.model_copy(update={"quantization": spec.settings.quantization})
    return load_fp32(replace(written, settings=settings))


def _probe(spec: ModelSpec) -> dict[str, Tensor]:
    """Return inputs to compare on, with an image if there is a vision tower to check."""
    if spec.processor and spec.expects_images:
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
