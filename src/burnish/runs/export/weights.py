"""Load a model whose weights stay on disk, and merge its adapter one layer at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from burnish.models import ModelSpec, nf4
from burnish.models.files.location import report_load_errors
from burnish.models.files.master_weights import with_trained_rounding
from burnish.models.files.quantized import Stored4bit, TensorReader
from burnish.models.files.readers import stored_readers
from burnish.models.fp32_weights import stays_in_fp32
from burnish.models.lazy_load import load_buffers, stored_values
from burnish.models.lora.adapters import load_adapter, merge_adapter, silence_peft
from burnish.models.moe.packed import Nf4Weights
from burnish.models.new_tokens import init_new_tokens
from burnish.models.nf4_targets import nf4_weights
from burnish.runs.export.lazy_weight import LazyWeight, set_readers, values_of
from burnish.utils.errors import InputError

Weights = Iterator[tuple[str, Tensor]]

_CPU = torch.device("cpu")


def load_from_disk(spec: ModelSpec) -> Any:
    """Return a transformers or PEFT model that computes in fp32, on the values that it trained."""
    with report_load_errors(spec.settings.name):
        if spec.adapter:
            nf4.import_bitsandbytes()
        with torch.device("meta"):
            model = spec.model_class.from_config(
                deepcopy(spec.config),
                dtype=torch.float32,
                attn_implementation=spec.hf_attention,
                trust_remote_code=spec.settings.trust_remote_code,
            )
        stored = stored_readers(spec.base, model)[0]
        if spec.tower_spec:
            stored = stored_readers(spec.tower_spec.base, model)[0] | stored
        if spec.value_head and spec.adapter:  # The adapter brings the head.
            stored.setdefault("score.weight", partial(torch.zeros, model.score.weight.shape))
        if missing := load_buffers(model, stored):
            raise _missing_weight(spec, min(missing))
        _resolve_tie(model, stored)
        set_readers(model, _trained_readers(model, spec, stored))
        _add_new_tokens(model, spec)
        with suppress(OSError):
            base = spec.base
            model.generation_config = GenerationConfig.from_pretrained(base.name, **base.hub_kwargs)
        return (load_adapter(model, spec.adapter, None) if spec.adapter else model).eval()


def merge_lazily(model: Any) -> tuple[Any, Weights]:
    """Return the stock model, and its weights and buffers, each merged as it is reached.

    That uses the weights up, so the model can only describe itself afterwards.
    """
    merges: dict[nn.Module, list[Callable[[], None]]] = defaultdict(list)
    if hasattr(model, "get_base_model"):
        from peft.tuners.lora import LoraLayer

        for layer in (module for module in model.modules() if isinstance(module, LoraLayer)):
            merges[layer.get_base_layer()].append(layer.merge)
            vars(layer)["merge"] = lambda *_, **__: None  # PEFT would merge them all at once.
        model = merge_adapter(model)
    return model, _merged_weights(model, merges)


def _merged_weights(model: Any, merges: dict[nn.Module, list[Callable[[], None]]]) -> Weights:
    every_name = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    tied = every_name - {name for name, _ in model.named_parameters()}
    saved = model.state_dict().keys() - tied - {*(model._keys_to_ignore_on_save or ())}
    for path, module in model.named_modules():
        with silence_peft():
            for merge in merges.get(module, ()):
                merge()
        for name, weight in (
            *module.named_parameters(path, False),
            *module.named_buffers(path, False),
        ):
            if name in saved:
                yield name, values_of(weight)
            if isinstance(weight, LazyWeight):
                weight.written.clear()


def _resolve_tie(model: Any, stored: dict[str, TensorReader]) -> None:
    """Do as transformers does: a tied weight may have either name, and two that differ are two."""
    for target, source in dict(model.all_tied_weights_keys).items():
        if target in stored and source not in stored:
            stored[source] = stored[target]
        elif target in stored and not torch.equal(stored[target](), stored[source]()):
            path, _, leaf = target.rpartition(".")
            own = nn.Parameter(torch.empty_like(model.get_parameter(target)))
            setattr(model.get_submodule(path), leaf, own)
            del model.all_tied_weights_keys[target]
            for config in (model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False


def _trained_readers(
    model: Any, spec: ModelSpec, stored: dict[str, TensorReader]
) -> dict[str, TensorReader]:
    """Return readers that round and quantize each weight as loading it for training did."""
    in_nf4 = nf4_weights(model, spec) if spec.settings.quantization == "nf4" else set()
    is_quantized = spec.stored_format or in_nf4
    rounding = spec.base.rounding or (spec.trained_dtype if is_quantized else None)
    holds_masters = with_trained_rounding(replace(spec.base, rounding=None)).rounding

    def read(name: str, shape: torch.Size, is_transposed: bool) -> Tensor:
        with report_load_errors(spec.settings.name):
            weight = stored_values(name, stored.get(name), shape)
        if weight is None:
            raise _missing_weight(spec, name)
        if rounding and (holds_masters or not stays_in_fp32(model, name)):
            weight = weight.to(rounding)
        if name in in_nf4 and not isinstance(stored[name], Stored4bit):
            return _through_nf4(weight.mT).mT if is_transposed else _through_nf4(weight)
        return weight

    readers: dict[str, TensorReader] = {}
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        readers[name] = partial(
            read, name, parameter.shape, getattr(module, "is_transposed", False)
        )
    return readers


def _through_nf4(weight: Tensor) -> Tensor:
    if weight.ndim == 3:
        packed, stack = Nf4Weights.of(weight, _CPU), torch.empty(weight.shape)
        for expert, matrix in enumerate(stack):
            matrix.copy_(packed.matrix(expert, torch.float32))
        return stack
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, compress_statistics=True, quant_type="nf4"))


def _add_new_tokens(model: Any, spec: ModelSpec) -> None:
    if spec.tokens.new or spec.vocabulary != len(model.get_input_embeddings().weight):
        layers = [*filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))]
        # Rows are set through views, so these must be in memory.
        copies = {weight: deepcopy(weight) for weight in {layer.weight for layer in layers}}
        for layer in layers:
            layer.weight = copies[layer.weight]
        init_new_tokens(model, spec)


def _missing_weight(spec: ModelSpec, name: str) -> InputError:
    return InputError(
        f"model.name: {name}, which the config calls for, is missing from {spec.base.name} or has "
        "another shape there."
    )
