"""One copy of a frozen model, on which any number of adapters are trained and sampled."""

import json
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from burnish.config.loader import validate
from burnish.config.model import LoraConfig
from burnish.models import Hardware, ModelSpec, Policy, load_policy
from burnish.models.files.location import BASE_FILE
from burnish.models.load import load_base, load_frozen_on
from burnish.models.lora.files import resolve_lora
from burnish.models.lora.targets import resolve_experts
from burnish.models.runtime import without_progress_bars
from burnish.models.shape import meta_model
from burnish.trainer.config import default_length, open_spec, resolve_hardware
from burnish.utils.errors import InputError


class SharedBase:
    """A model's frozen weights. Pass it to several `Trainer`s, each with a `lora` of its own.

    The arguments are as for `Trainer`. The weights are loaded when the first trainer is made.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        tokenizer: Any = None,
        precision: str = "auto",
        device: str = "auto",
        **model_settings: Any,
    ) -> None:
        if not isinstance(model, str | PathLike):
            raise InputError("SharedBase: give the model's Hub id or folder, not a loaded model.")
        if "lora" in model_settings:
            raise InputError("SharedBase: give lora to each Trainer instead.")
        self.hardware = resolve_hardware(device, precision)
        with without_progress_bars():
            self.spec = open_spec(model, tokenizer, {**model_settings, "lora": {}})
        if self.spec.adapter:
            raise InputError(f"{model} is an adapter. Merge it first: burnish export --merge.")
        self.max_length = default_length(self.spec)

    def spec_with(self, lora: Any) -> ModelSpec:
        """Return the model with a new adapter, given the keys of a recipe's `model.lora`."""
        if lora is None:
            raise InputError('lora: a shared base is frozen. Give an adapter, as in {"rank": 8}.')
        settings = resolve_lora(validate(LoraConfig, lora, "model.lora"), {}, self.spec.tokenizer)
        if settings.bias != "none":
            raise InputError("model.lora.bias: the biases are shared too, so none can be trained.")
        return self.spec.with_lora(resolve_experts(self.meta_model, settings))

    def load_policy(
        self, source: ModelSpec, hardware: Hardware, longest: int, seed: int
    ) -> tuple[Policy, dict[str, Tensor]]:
        return load_policy(source, hardware, longest, seed, base=self._model)

    def load_frozen(self, adapter: Path | None = None) -> Policy:
        """Return a policy for inference, alone or with an adapter that was saved from this base."""
        if adapter:
            self.check_adapter(adapter)
        alone = replace(self.spec, settings=self.spec.settings.model_copy(update={"lora": None}))
        source = self.spec.resumed_from(adapter) if adapter else alone
        return load_frozen_on(self._model, source, self.hardware, self.max_length)

    def check_adapter(self, folder: Path) -> None:
        """Refuse an adapter that records another base, whose shapes may well be the same."""
        record, base = folder / BASE_FILE, self.spec.base
        if record.is_file() and not base.matches(json.loads(record.read_bytes())["fingerprint"]):
            raise InputError(f"This adapter was trained on other weights than {base.name} has now.")

    @cached_property
    def meta_model(self) -> Any:
        return meta_model(self.spec)

    @cached_property
    def _model(self) -> Any:
        with without_progress_bars():
            return load_base(self.spec, self.hardware)
