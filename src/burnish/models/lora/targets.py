"""Choose the layers and expert weights that an adapter targets."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.config.model import LoraConfig
from burnish.models.hf_config import experts_per_token
from burnish.models.moe.expert_weights import is_experts, projection_names
from burnish.models.moe.layouts import layout_of
from burnish.models.vision.tower import frozen_modules, text_to_multimodal_names, tower_modules
from burnish.utils.errors import InputError, did_you_mean

ALL_LINEAR = "all-linear"
_ADAPTABLE = nn.Linear | Conv1D | nn.Embedding
_OLD_EXPERT_NAMES = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
# PEFT refuses the first, which Mamba's kernels may not call, and misnames the others as it loads.
_REFUSED_BY_PEFT = {
    **dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), "out_proj"),
    **dict.fromkeys(
        ("inkling2", "inkling2_text", "inkling2_loop", "inkling2_loop_text"), "weight_proj"
    ),
    "laguna": "shared_experts.*",
}
# Llama 4's router returns a pair, and DeepSeek V4's grouped layer is block-diagonal.
_NOT_LINEAR = ("Router", "GroupedLinear")


def expert_weights(model: Any) -> dict[str, nn.Parameter]:
    modules = ((path, module) for path, module in model.named_modules() if is_experts(module))
    return {
        f"{path}.{name}": getattr(m, name) for path, m in modules for name in projection_names(m)
    }


def adaptable_experts(model: Any) -> dict[str, nn.Parameter]:
    """Return `expert_weights`, and the weights of experts in the other layouts that are known."""
    others = (m.named_parameters(path) for path, m in model.named_modules() if layout_of(m))
    return expert_weights(model) | dict(chain(*others))


def resolve_experts(model: Any, lora: LoraConfig) -> LoraConfig:
    """Turn `auto` into the names of the experts' weights, and choose their rank.

    A token passes through several experts, whose ranks then add up to that of a dense layer.
    """
    if lora.target_parameters != "auto":
        return lora
    is_wanted = ALL_LINEAR in lora.target_modules and not lora.changed("dropout", "dora")
    tower, config = tower_modules(model), model.config.get_text_config()
    weights = adaptable_experts(model) if is_wanted else {}
    names = [name for name in weights if model.get_submodule(name.rpartition(".")[0]) not in tower]
    top_k = experts_per_token(config) or 1
    rank = lora.expert_rank or (max(1, lora.rank // top_k) if names else None)
    targets = _shortest_names(model, names, parts=2)
    return lora.model_copy(update={"target_parameters": targets, "expert_rank": rank})


def target_parameters(model: Any, lora: LoraConfig) -> list[str]:
    """Return the checked targets. PEFT would only warn of one that matches nothing."""
    names, targets = [*adaptable_experts(model)], [*resolve_experts(model, lora).target_parameters]
    for target in targets:
        if not any(matches(name, [target]) for name in names):
            hint = f"The last is {names[-1]}; give any end of such a name." if names else ""
            raise InputError(
                f"model.lora.target_parameters: there is no experts' weight called {target!r}. "
                + (hint or "It has no experts that PEFT can adapt.")
            )
    if lora.expert_rank and not targets:
        raise InputError("model.lora.expert_rank: no experts are adapted. Remove it.")
    return sorted(_without_wildcards(targets, names))


def expert_ranks(model: Any, lora: LoraConfig) -> dict[str, int]:
    """Return PEFT's `rank_pattern`, in names that fit the adapted experts and no linear layer."""
    lora = resolve_experts(model, lora)
    if not lora.expert_rank or lora.expert_rank == lora.rank:
        return {}
    names = [name for name in adaptable_experts(model) if matches(name, [*lora.target_parameters])]
    return dict.fromkeys(_shortest_names(model, names, parts=2), lora.expert_rank)


def refused_by_peft(model: Any) -> list[str]:
    """Return the layers on which PEFT would load no adapter."""
    return [name] if (name := _REFUSED_BY_PEFT.get(model.config.model_type)) else []


def target_modules(
    model: Any, lora: LoraConfig, freeze_vision: bool = False, unserved: Collection[str] = ()
) -> list[str]:
    """Return the names to give PEFT. It is an error if one of the recipe's matches nothing.

    all-linear leaves out the layers whose own names are in `unserved`.
    """
    tower = tower_modules(model)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, _ADAPTABLE)}
    frozen = frozen_modules(model, freeze_vision)
    named = {*map(text_to_multimodal_names(model), lora.target_modules)}
    targets = _expand_targets(model, layers, named, frozen, unserved)
    if not any(matches(name, targets) for name, m in model.named_modules() if m in tower):
        return targets
    # Give full names, since the tower's layers often have the same names as the text model's.
    chosen = [n for n, m in layers.items() if matches(n, targets) and m not in frozen]
    for target in sorted(named - {ALL_LINEAR}):
        if not any(matches(name, [target]) for name in chosen):
            raise InputError(
                f"model.lora.target_modules: {target!r} is in the vision tower, which stays as "
                "it is under model.freeze_vision, or if no images are trained on. Remove it."
            )
    return sorted(chosen)


def _expand_targets(
    model: Any,
    layers: dict[str, Any],
    named: set[str],
    frozen: set[nn.Module],
    unserved: Collection[str],
) -> list[str]:
    heads = model.get_output_embeddings(), getattr(model, "score", None)
    refused = refused_by_peft(model)
    # Mamba 1 multiplies by the weight of dt_proj without calling the layer.
    left_out = ["dt_proj", *refused, *unserved]
    linear = [
        name
        for name, module in layers.items()
        if not isinstance(module, nn.Embedding)
        and module not in heads
        and module not in frozen
        and not type(module).__name__.endswith(_NOT_LINEAR)
        and not matches(name, left_out)
    ]
    targets = named - {ALL_LINEAR}
    for target in sorted(targets):
        if not any(matches(name, [target]) for name in layers):
            choices = {ALL_LINEAR, *(name.rpartition(".")[2] for name in layers)}
            experts = " Experts go in target_parameters." if adaptable_experts(model) else ""
            raise InputError(
                f"model.lora.target_modules: the model has no layer called {target!r}. "
                f"{did_you_mean(target, choices)}{experts}"
            )
    targets = _without_wildcards(targets, layers)
    if any(matches(name, refused) and matches(name, [*targets]) for name in layers):
        raise InputError(
            f"model.lora.target_modules: PEFT loads no adapter on {refused[0]} in "
            f"{model.config.model_type} models. Leave it out."
        )
    if ALL_LINEAR in named:
        targets.update(_shortest_names(model, linear, ignored=frozen))
    # PEFT takes these bare names to mean the experts as well, so they get their parents' names.
    clashing = targets & _OLD_EXPERT_NAMES if expert_weights(model) else set()
    qualified = {".".join(name.split(".")[-2:]) for name in layers if matches(name, [*clashing])}
    return sorted(targets - clashing | qualified)


def _without_wildcards(targets: Collection[str], names: Iterable[str]) -> set[str]:
    """PEFT knows no wildcards, so it gets the names that they stand for."""
    patterns = [target for target in targets if "*" in target]
    return {*targets} - {*patterns} | {name for name in names if matches(name, patterns)}


def _shortest_names(
    model: Any, names: Collection[str], parts: int = 1, ignored: Collection[nn.Module] = ()
) -> list[str]:
    """Cut each name to its shortest end, of at least so many parts, that fits nothing else."""

    def ends(name: str) -> list[str]:
        pieces = name.split(".")
        return [".".join(pieces[-count:]) for count in range(parts, len(pieces) + 1)]

    if not names:
        return []
    modules = {name for name, module in model.named_modules() if module not in ignored}
    others = (modules | adaptable_experts(model).keys() if parts > 1 else modules) - {*names}
    taken = {end for name in others for end in ends(name)}
    return sorted({next((end for end in ends(name) if end not in taken), name) for name in names})


def matches(name: str, targets: list[str]) -> bool:
    """Say whether a target is the whole name, or its end from some dot on."""
    dotted = f".{name}"
    return any(
        fnmatchcase(dotted, f"*.{target}") if "*" in target else dotted.endswith(f".{target}")
        for target in targets
    )


def check_same_layers(
    model: Any, lora: LoraConfig, stored_as: list[str], config: Any, freeze_vision: bool
) -> None:
    """Refuse a recipe that targets other layers than the stored adapter with this `config`."""
    if sorted(lora.target_modules) == stored_as:
        return
    wanted, frozen = (
        target_modules(model, lora, freeze_vision),
        frozen_modules(model, freeze_vision),
    )
    stored = (
        stored_as if isinstance(config.target_modules, str) else [*(config.target_modules or ())]
    )
    names = (n for n, m in model.named_modules() if m not in frozen)
    if any(matches(name, wanted) != matches(name, stored) for name in names):
        raise InputError(
            f"model.lora.target_modules: the adapter that training continues has {stored_as}. "
            "Remove the setting."
        )
