"""Everything that can be known about a model without loading its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoTokenizer, GenerationConfig

from burnish.errors import BurnishError, InputError, first_line
from burnish.model.configuring import load_config
from burnish.model.locating import Location, locate
from burnish.recipe.schema import Lora, Model

BASE_FILE = "base_model.json"
"""Beside an adapter: the fingerprint of its base, and the overrides of that base's config."""
_ADAPTER_MARKER = "adapter_config.json"
_MODEL_MARKERS = ("config.json", _ADAPTER_MARKER)
_TOKENIZER_MARKERS = ("tokenizer_config.json", "tokenizer.json")


@dataclass(frozen=True)
class ModelSource:
    settings: Model
    """The recipe's section, with the adapter's settings filled in."""
    base: Location
    adapter: Location | None
    config: Any
    tokenizer: Any
    stop_ids: frozenset[int]

    def fingerprint(self) -> str:
        return "+".join(place.fingerprint() for place in (self.adapter, self.base) if place)

    def resumed_from(self, checkpoint: Path) -> "ModelSource":
        """The same model, with the trained weights that `save_policy` wrote to a folder."""
        saved = locate(str(checkpoint.resolve()), None, _MODEL_MARKERS, "checkpoint")
        if self.settings.lora:
            return replace(self, adapter=saved)
        return replace(self, base=saved, adapter=None)


def open_model(settings: Model, commit: str | None = None) -> ModelSource:
    """`commit` pins a Hub model to the revision that a run started with."""
    base = locate(settings.name, commit or settings.revision, _MODEL_MARKERS, "model.name")
    if settings.revision and not base.commit:
        raise InputError("model.revision: only a Hub model has revisions. Remove it.")
    adapter, stored = None, {}
    with reading_model(settings.name):
        if base.marker.name == _ADAPTER_MARKER:
            adapter, stored = base, json.loads(base.marker.read_bytes())
            name, revision = stored.get("base_model_name_or_path") or "", stored.get("revision")
            base = locate(name, revision, _MODEL_MARKERS[:1], f"the base model of {adapter.name}")
            settings = _on_its_own_base(settings, adapter, base)
        config = load_config(base, settings.config, settings.trust_remote_code)
    _check_trainable(config, settings)
    tokenizer = _load_tokenizer(settings, base, adapter)
    stop_ids = _stop_ids(base, config, tokenizer, foreign=settings.tokenizer is not None)
    if settings.lora:
        settings = settings.model_copy(update={"lora": _resolve_lora(settings.lora, stored)})
    return ModelSource(settings, base, adapter, config, tokenizer, stop_ids)


@contextmanager
def reading_model(name: str, key: str = "model.name") -> Iterator[None]:
    """Report a model's unreadable files as the user's input that they are."""
    try:
        yield
    except (BurnishError, MemoryError):
        raise
    except Exception as error:  # Damaged files surface as many types, some of them bare.
        if "out of memory" in str(error):
            raise
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{key}: {name} needs its own Python code to run. "
                "If you trust that code, set model.trust_remote_code=true."
            ) from None
        raise InputError(f"{key}: {name} cannot be loaded: {first_line(error)}.") from error


def _on_its_own_base(settings: Model, adapter: Location, base: Location) -> Model:
    path = adapter.marker.with_name(BASE_FILE)
    if not path.exists():
        return settings
    trained_on = json.loads(path.read_bytes())
    if trained_on["fingerprint"] != base.fingerprint():
        raise InputError(
            f"model.name: {base.name} has changed since the adapter {adapter.name} was trained "
            "on it. Restore it."
        )
    return settings.model_copy(update={"config": trained_on["config"] | settings.config})


def _check_trainable(config: Any, settings: Model) -> None:
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or settings.trust_remote_code
    masked = any("MaskedLM" in name for name in config.architectures or ())
    if not causal or masked or getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"model.name: {settings.name} is a {config.model_type} model, "
            "and Burnish trains causal language models."
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"model.name: {settings.name} is quantised. Use its unquantised weights.")


def _resolve_lora(lora: Lora, stored: dict[str, Any]) -> Lora:
    """An adapter that is continued brings its own settings, so the recipe may only repeat them."""
    if not stored:
        return lora.model_copy(update={"alpha": lora.alpha or 2.0 * lora.rank})
    if stored.get("peft_type") != "LORA":
        raise InputError(f"model.name: this is a {stored.get('peft_type')} adapter, not LoRA.")
    own = {"rank": stored["r"], "alpha": stored["lora_alpha"], "dropout": stored["lora_dropout"]}
    for name, value in own.items():
        if name in lora.model_fields_set and getattr(lora, name) not in (None, value):
            raise InputError(
                f"model.lora.{name}: the adapter that training continues has {value!r}. "
                "Remove the setting, or omit model.lora to merge the adapter and train all weights."
            )
    if "target_modules" not in lora.model_fields_set:
        targets = stored["target_modules"]
        own["target_modules"] = [targets] if isinstance(targets, str) else sorted(targets)
    return lora.model_copy(update=own)


def _load_tokenizer(settings: Model, base: Location, adapter: Location | None) -> Any:
    place, key = base, "model.name"
    if settings.tokenizer:
        key = "model.tokenizer"
        place = locate(settings.tokenizer, None, _TOKENIZER_MARKERS, key)
    elif adapter and adapter.marker.with_name(_TOKENIZER_MARKERS[0]).exists():
        place = adapter
    with reading_model(f"the tokenizer of {place.name}", key):
        tokenizer = AutoTokenizer.from_pretrained(
            place.name, trust_remote_code=settings.trust_remote_code, **place.arguments
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {place.name} holds no tokenizer. Set model.tokenizer.")
    return tokenizer


def _stop_ids(base: Location, config: Any, tokenizer: Any, foreign: bool) -> frozenset[int]:
    """Every id that ends a reply. Nothing else is taken from the checkpoint's generation config."""
    declared = [getattr(config.get_text_config(), "eos_token_id", None)]
    try:
        declared.append(GenerationConfig.from_pretrained(base.name, **base.arguments).eos_token_id)
    except OSError:
        declared.append(None)
    ids = {i for value in declared for i in (value if isinstance(value, list) else [value])}
    if foreign:
        # In another tokenizer, the model's own stop id may be an ordinary word.
        ids &= set(tokenizer.added_tokens_decoder)
    return frozenset(i for i in {*ids, tokenizer.eos_token_id} if i is not None)
