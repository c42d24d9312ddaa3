"""Everything that can be known about a model without loading its weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from burnish.config.model import LoraConfig, ModelConfig
from burnish.models.files.bases import find_kept, keep_copy
from burnish.models.files.location import (
    ADAPTER_MARKER,
    MODEL_MARKERS,
    Location,
    locate,
    report_load_errors,
)
from burnish.models.files.master_weights import master_weights_folder, with_trained_rounding
from burnish.models.files.quantized import StoredFormat, pop_stored_format
from burnish.models.hf_config import load_config, model_class
from burnish.models.lora import files
from burnish.models.lora.targets import resolve_experts
from burnish.models.tokenizer import PromptDefaults, TokenizerBundle, open_tokenizer
from burnish.models.vision.processor import Processor, needs_processor, reads_images
from burnish.models.vision.tower import has_tower, is_saved_without_tower
from burnish.templates import ChatTemplate
from burnish.utils.errors import InputError, report_write_errors, require_extra

_PACKINGS: dict[StoredFormat | None, str] = {"mxfp4": "mxfp4", "bitsandbytes 4-bit": "nf4"}
_META_MODELS: Any = WeakIdKeyDictionary()


class LoadedModel:
    """The caller's model object, held until one policy takes it. It is never pickled."""

    def __init__(self, model: Any = None) -> None:
        self._model = model

    def take(self) -> Any:
        model, self._model = self._model, None
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedModel, ()


@dataclass(frozen=True)
class ModelSpec:
    """A model's resolved settings, files, config and tokenizer, without its weights."""

    settings: ModelConfig
    base: Location
    adapter: Location | None
    config: Any
    tokens: TokenizerBundle
    vocabulary: int  # This exceeds the config's size if the template brings new tokens.
    value_head: bool  # The head gives one score, as a reward model's does, rather than logits.
    trained_dtype: torch.dtype
    stored_format: StoredFormat | None  # Its files are quantized in this way.
    nf4_experts: bool = True  # If false, NF4 holds only linear layers, as a stored run's may.
    text_only: bool = False  # It is trained on no images, so a vision tower has nothing to learn.
    unserved: tuple[str, ...] = ()  # all-linear leaves out these layers, for a server's sake.
    final_token: int | None = None  # It learns to write this after a chat's last end of turn.
    tower_spec: "ModelSpec | None" = None  # This supplies a tower that these weights lack.
    loaded: LoadedModel | None = None
    frozen: frozenset[str] = frozenset()  # The caller froze these parameters of a loaded model.

    @property
    def tokenizer(self) -> Any:
        return self.tokens.tokenizer

    @property
    def template(self) -> ChatTemplate | None:
        return self.tokens.template

    @property
    def processor(self) -> Processor | None:
        return self.tokens.processor

    @property
    def expects_images(self) -> bool:
        return self.processor is not None and not self.processor.is_optional

    @property
    def stores_mxfp4(self) -> bool:
        return self.stored_format == "mxfp4"

    @property
    def stores_4bit(self) -> bool:
        return self.stored_format == "bitsandbytes 4-bit"

    @property
    def packing(self) -> str:
        """Return the `model.quantization` that keeps its weights packed as they are stored."""
        return _PACKINGS.get(self.stored_format, "none")

    @property
    def model_class(self) -> Any:
        """Return an auto class, or another that has `from_pretrained` and `from_config`."""
        return model_class(self.config, self.value_head)

    @property
    def hf_attention(self) -> str | None:
        """Choose eager attention for a soft cap, which transformers' default SDPA would ignore."""
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        return "eager" if capped else None

    @property
    def pad_id(self) -> int | None:
        return getattr(self.config.get_text_config(), "pad_token_id", None)

    @property
    def replays_routing(self) -> bool:
        """Say whether it is trained with the sampler's choice of experts, if it has any."""
        return self.settings.router_replay is not False and not self.value_head

    @property
    def freezes_tower(self) -> bool:
        return self.settings.freeze_vision or self.text_only or not self.expects_images

    @property
    def places(self) -> list[Location]:
        return [location for location in (self.adapter, self.base) if location]

    def fingerprint(self) -> str:
        return "+".join(location.fingerprint() for location in self.places)

    def sampled_fingerprint(self) -> str:
        return "+".join(location.sampled_fingerprint() for location in self.places)

    def as_recorded(self, fingerprint: str | None) -> "ModelSpec":
        """Return the model as it was to the run that recorded this fingerprint of it.

        A run of Burnish 0.1 keeps its sampled one, and the unrounded weights that it began with.
        """
        if all(p.commit for p in self.places) or fingerprint != self.sampled_fingerprint():
            return self
        is_merged = self.adapter and not self.settings.lora

        def recorded(location: Location) -> Location:
            rounding = location.rounding if is_merged else None
            return replace(location, recorded=location.sampled_fingerprint(), rounding=rounding)

        adapter = self.adapter and recorded(self.adapter)
        return replace(self, base=recorded(self.base), adapter=adapter)

    def kept(self) -> "ModelSpec":
        """Return the same model, in folders that no run will replace or prune."""
        with report_write_errors(Path(self.places[0].name)):
            base, adapter = keep_copy(self.base), self.adapter and keep_copy(self.adapter)
        return replace(self, base=base, adapter=adapter)

    def for_text(self) -> "ModelSpec":
        return replace(self, text_only=True)

    def for_images(self) -> "ModelSpec":
        """Return the model as one that is known to be given images, if it can read them."""
        return self.with_processor(self.processor and replace(self.processor, is_optional=False))

    def as_in_run(self, choices: Mapping[str, Any]) -> "ModelSpec":
        """Return the model without images, if a run with these choices began without them."""
        has_images = self.expects_images or choices.get("optional_images")
        return self if has_images else self.with_processor(None)

    def with_processor(self, processor: Processor | None) -> "ModelSpec":
        return replace(self, tokens=replace(self.tokens, processor=processor))

    def with_lora(self, lora: LoraConfig) -> "ModelSpec":
        return replace(self, settings=self.settings.model_copy(update={"lora": lora}))

    @property
    def adapter_stop(self) -> int | None:
        """PEFT and servers stop an adapter only where its base stops, so it must write that too."""
        return self.tokens.base_stop if self.settings.lora else None

    def resumed_from(self, checkpoint: Path) -> "ModelSpec":
        """Return the same model with a checkpoint's trained weights, at their full precision."""
        folder = master_weights_folder(checkpoint.resolve())
        saved = locate(str(folder), None, MODEL_MARKERS, "checkpoint")
        if self.settings.lora:
            # Its targets may be named more fully than they were at the start.
            targets = {"target_modules": files.stored_targets(saved.json(ADAPTER_MARKER))}
            resumed = self.with_lora(self.settings.lora.model_copy(update=targets))
            return replace(resumed, adapter=saved, loaded=None)
        config, stored = copy.deepcopy(self.config), saved.json(saved.marker.name)
        config.get_text_config().vocab_size = self.vocabulary
        if "tie_word_embeddings" in stored:  # Merging an adapter may have untied them.
            config.tie_word_embeddings = stored["tie_word_embeddings"]
        settings = self.settings.model_copy(update={"quantization": "none"})
        return replace(
            self,
            settings=settings,
            base=saved,
            adapter=None,
            config=config,
            tokens=replace(self.tokens, new=frozenset()),
            stored_format=None,
            tower_spec=self if has_tower(config) else None,
            loaded=None,
        )


def open_model(
    settings: ModelConfig,
    commit: str | None = None,
    value_head: bool | None = False,
    prompting: PromptDefaults | None = None,
    needs_template: Callable[[], bool] = lambda: False,
    recorded: str | None = None,
) -> ModelSpec:
    """Read a model's config and tokenizer, and resolve its settings.

    `commit` pins a Hub model to the revision that a run started with. A `value_head` of None takes
    the stored head. `recorded` is the fingerprint that a run took of the model, by which it is
    found again if its folder has since been overwritten.
    """
    base = locate_recorded(settings.name, commit or settings.revision, recorded)
    if settings.revision and not base.commit:
        raise InputError("model.revision: only a Hub model has revisions. Remove it.")
    adapter, stored, rows = None, {}, None
    trained_on: dict[str, Any] = {}
    with report_load_errors(settings.name):
        base = with_trained_rounding(base)
        if base.marker.name == ADAPTER_MARKER:
            adapter, stored = base, base.json(ADAPTER_MARKER)
            base, trained_on = files.locate_base(adapter)
            rows = files.stored_vocab_size(adapter) if stored.get("peft_type") == "LORA" else None
            settings = files.with_base_settings(settings, trained_on)
        config = load_config(base, settings.config, settings.trust_remote_code)
    _check_causal(config, settings)
    stored_format = pop_stored_format(config, base.name)
    if is_saved_without_tower(config):
        config.text_config.dtype, config = config.dtype, config.text_config
    _check_settings(config, settings)
    value_head = _choose_head(config, stored, value_head, settings.name)
    locations = [location for location in (adapter, base) if location]
    prompting = prompting or PromptDefaults()
    tokens = open_tokenizer(settings, locations, config, prompting, needs_template)
    if value_head:
        _configure_classifier(config, tokens)
    resolved = {
        "chat_template": tokens.template_origin,
        "quantization": _quantization(settings, stored_format),
        "lora": settings.lora and files.resolve_lora(settings.lora, stored, tokens.tokenizer),
    }
    settings = settings.model_copy(update=resolved)
    tokens, vocabulary = _fit_vocabulary(tokens, config, stored, rows)
    config_dtype = config.dtype or (torch.bfloat16 if stored_format else torch.float32)
    dtype = getattr(torch, trained_on.get("dtype", ""), config_dtype)
    nf4_experts = trained_on.get("nf4_experts", not trained_on.get("quantization"))
    stored_as = dtype, stored_format, nf4_experts
    spec = ModelSpec(settings, base, adapter, config, tokens, vocabulary, value_head, *stored_as)
    spec = spec.as_recorded(recorded)
    if settings.lora and settings.lora.target_parameters == "auto":
        return spec.with_lora(resolve_experts(meta_model(spec), settings.lora))
    return spec


def meta_model(source: ModelSpec) -> Any:
    """Return the model without weights. It is built once for a config, so do not change it."""
    by_head = _META_MODELS.setdefault(source.config, {})
    if source.value_head not in by_head:
        by_head[source.value_head] = new_meta_model(source)
    return by_head[source.value_head]


def new_meta_model(source: ModelSpec) -> Any:
    with report_load_errors(source.settings.name), torch.device("meta"):
        return source.model_class.from_config(
            copy.deepcopy(source.config), trust_remote_code=source.settings.trust_remote_code
        )


def open_trained(
    name: str,
    template_args: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    recorded: str | None = None,
) -> ModelSpec:
    """Open a model for inference, with its stored head and prompt defaults and no merging."""
    location = locate_recorded(name, None, recorded)
    lora = LoraConfig() if location.marker.name == ADAPTER_MARKER else None
    with report_load_errors(name):
        stored = PromptDefaults.stored_in(location)
    prompting = replace(stored, template_args={**stored.template_args, **(template_args or {})})
    settings = ModelConfig(name=name, lora=lora, trust_remote_code=trust_remote_code)
    source = open_model(settings, value_head=None, prompting=prompting, recorded=recorded)
    if source.adapter:
        return source
    packed = source.settings.model_copy(update={"quantization": source.packing})
    return replace(source, settings=packed)


def locate_recorded(name: str, revision: str | None, recorded: str | None) -> Location:
    """Find a model, preferring the kept copy that has the fingerprint which a run recorded."""
    kept = find_kept(name, recorded.partition("+")[0]) if recorded else None
    return kept or locate(name, revision, MODEL_MARKERS, "model.name")


def _quantization(settings: ModelConfig, stored_format: StoredFormat | None) -> str:
    stores_mxfp4 = stored_format == "mxfp4"
    if settings.quantization == "auto":
        return _PACKINGS.get(stored_format, "none") if settings.lora else "none"
    if settings.quantization == "mxfp4" and not stores_mxfp4:
        raise InputError(f"model.quantization: {settings.name} is not stored in MXFP4. Remove it.")
    if settings.quantization == "nf4" and stores_mxfp4:
        raise InputError(f"model.quantization: {settings.name} is in MXFP4 already. Remove it.")
    return settings.quantization


def _check_causal(config: Any, settings: ModelConfig) -> None:
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or settings.trust_remote_code
    causal = causal or reads_images(config)
    masked = any("MaskedLM" in name for name in config.architectures or ())
    encoder = getattr(config, "is_decoder", None) is False and "bert" in config.model_type
    if not causal or masked or encoder or getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"model.name: {settings.name} is a {config.model_type} model, "
            "and Burnish trains causal language models."
        )


def _check_settings(config: Any, settings: ModelConfig) -> None:
    unused = settings.changed("processor", *() if has_tower(config) else ["freeze_vision"])
    if unused and not reads_images(config):
        raise InputError(f"model.{unused[0]}: {settings.name} reads only text here. Remove it.")
    if settings.quantization == "nf4":
        require_extra("bitsandbytes", "qlora", "model.quantization")


def _choose_head(config: Any, adapter: Mapping[str, Any], wanted: bool | None, name: str) -> bool:
    classifies = any("SequenceClassification" in kind for kind in config.architectures or ())
    stored = classifies or adapter.get("task_type") == "SEQ_CLS"
    if classifies and config.num_labels != 1:
        raise InputError(f"model.name: {name} is a classifier with {config.num_labels} labels.")
    if wanted is None:
        return stored
    if stored and not wanted:
        raise InputError(f"model.name: {name} is a reward model, so it cannot write text.")
    if wanted and not stored and adapter:
        raise InputError(
            f"model.name: {name} is a language model's adapter. To make a reward model of it, "
            "merge it first: burnish export --merge."
        )
    has_head = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or needs_processor(config)
    if wanted and not has_head:
        raise InputError(f"model.name: transformers has no scoring head for {config.model_type}.")
    return wanted


def _configure_classifier(config: Any, tokens: TokenizerBundle) -> None:
    config.num_labels = 1
    text, pad = config.get_text_config(), tokens.tokenizer.pad_token_id
    # transformers needs a pad id to score a batch, but would pass over a stop token that is one.
    if getattr(text, "pad_token_id", None) is None and pad not in tokens.stop_ids:
        text.pad_token_id = pad


def _fit_vocabulary(
    tokens: TokenizerBundle, config: Any, adapter: Mapping[str, Any], rows: int | None
) -> tuple[TokenizerBundle, int]:
    """Drop the new tokens that a stored adapter knows, and return the vocabulary size needed.

    `rows` is the size of the whole embedding that the adapter brings, if it brings one.
    """
    trained = files.trained_token_ids(adapter) | {
        token for token in tokens.new if token < (rows or 0)
    }
    if adapter and tokens.new - trained:
        raise InputError(
            "model.chat_template: it has tokens that the adapter and its base do not know. Merge "
            "the adapter first: burnish export --merge."
        )
    size = max(config.get_text_config().vocab_size, max({*tokens.new, *trained}, default=0) + 1)
    return replace(tokens, new=tokens.new - trained), rows or size
