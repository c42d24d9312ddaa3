"""Fit the default adapter to the run's engine and history, and say what it leaves frozen."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from burnish.config import Recipe
from burnish.config.model import LoraConfig
from burnish.models import ModelSpec
from burnish.models.lora.targets import (
    ALL_LINEAR,
    adaptable_experts,
    refused_by_peft,
    target_modules,
)
from burnish.models.spec import meta_model
from burnish.sampling.remote.checks import unserved_layers
from burnish.utils.errors import InputError, join_names

UNSERVED_KEY = "unserved_layers"


def with_run_targets(model: ModelSpec, recipe: Recipe, earlier: Mapping[str, Any]) -> ModelSpec:
    """A resumed run keeps its targets. A new one takes those that its server, if any, can serve."""
    asked, lora, engine = recipe.model.lora, model.settings.lora, recipe.engine
    if not asked or not lora or model.adapter or not (earlier or engine.is_server):
        return model
    if asked.target_parameters == "auto":
        before = (earlier["recipe"]["model"]["lora"] if earlier else None) or {}
        experts = {
            "target_parameters": before.get("target_parameters", []),
            "expert_rank": asked.expert_rank or before.get("expert_rank"),
        }
        model = model.with_lora(lora.model_copy(update=experts))
    if earlier or ALL_LINEAR not in lora.target_modules:
        return replace(model, unserved=tuple(earlier.get(UNSERVED_KEY, ())))
    default = model.with_lora(LoraConfig()).for_text()
    unserved = tuple(unserved_layers(default, engine.name))
    if unserved and not target_modules(meta_model(model), lora, True, unserved):
        raise InputError(
            f"model.lora: {engine.name} adapts none of this model's layers. Train all weights, or "
            "set engine.name=local."
        )
    return replace(model, unserved=unserved)


def frozen_warnings(model: ModelSpec, recipe: Recipe) -> Iterator[str]:
    if not (lora := model.settings.lora):
        return
    meta = meta_model(model)
    if model.unserved:
        yield (
            f"model.lora: all-linear leaves out {join_names(model.unserved)}, which a server "
            "cannot adapt. A run that begins on the local engine includes them."
        )
    if ALL_LINEAR in lora.target_modules and (refused := refused_by_peft(meta)):
        yield f"model.lora: {refused[0]} stays frozen, since PEFT would not load its adapter."
    has_experts = any(type(module).__name__.endswith("Experts") for module in meta.modules())
    if lora.target_parameters or not has_experts:
        return
    if not adaptable_experts(meta):
        reason = ", since PEFT cannot run an adapter on them in this model's layout"
    elif recipe.engine.is_server:
        reason = ", since a server cannot load adapters on them"
    elif settings := lora.changed("dropout", "dora"):
        reason = f", since PEFT allows no {settings[0]} beside adapters on them"
    else:
        reason = ". To adapt them in a new adapter, set target_parameters"
    yield f"model.lora: the experts stay frozen{reason}."
