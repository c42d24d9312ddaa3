"""LoRA adapters, in PEFT's modules and format."""

import warnings
from typing import Any

from torch import nn

from burnish.errors import InputError, did_you_mean
from burnish.model.linear import is_linear
from burnish.model.source import ModelSource
from burnish.recipe.schema import Lora

_ALL_LINEAR = "all-linear"


def adapt(model: Any, source: ModelSource) -> nn.Module:
    """Continue the source's adapter, start a new one, or merge it to train all weights."""
    lora, stored = source.settings.lora, source.adapter
    if lora is None and stored is None:
        return model
    # PEFT takes a second to import, which a run without adapters need not pay.
    from peft import LoraConfig, PeftModel, get_peft_model

    with warnings.catch_warnings():
        # It remarks on tied heads and on GPT-2's transposed layers, and handles both.
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out).*")
        if stored is None:
            assert lora is not None
            config = LoraConfig(
                task_type="CAUSAL_LM",
                r=lora.rank,
                lora_alpha=lora.alpha,  # type: ignore[arg-type]
                lora_dropout=lora.dropout,
                target_modules=_targets(model, lora),
            )
            return get_peft_model(model, config)
        if lora is not None:
            _check_same_layers(
                model, lora, LoraConfig.from_pretrained(stored.name, **stored.arguments)
            )
        adapted = PeftModel.from_pretrained(
            model, stored.name, is_trainable=True, **stored.arguments
        )
    return adapted if lora else adapted.merge_and_unload().requires_grad_(True)


def _targets(model: Any, lora: Lora) -> list[str]:
    head = model.get_output_embeddings()
    modules = {
        n: m for n, m in model.named_modules() if is_linear(m) or isinstance(m, nn.Embedding)
    }
    linear = {n.rpartition(".")[2] for n, m in modules.items() if is_linear(m) and m is not head}
    targets = set(lora.target_modules) - {_ALL_LINEAR}
    for target in sorted(targets):
        if not any(_matches(name, [target]) for name in modules):
            choices = {_ALL_LINEAR, *(name.rpartition(".")[2] for name in modules)}
            raise InputError(
                f"model.lora.target_modules: the model has no layer called {target!r}. "
                f"{did_you_mean(target, choices)}"
            )
    return sorted(targets | linear if _ALL_LINEAR in lora.target_modules else targets)


def _matches(name: str, targets: list[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for target in targets)


def _check_same_layers(model: Any, lora: Lora, stored: Any) -> None:
    own = stored.target_modules
    own = [own] if isinstance(own, str) else sorted(own)
    if sorted(lora.target_modules) == own:
        return
    wanted = _targets(model, lora)
    if any(_matches(name, wanted) != _matches(name, own) for name, _ in model.named_modules()):
        raise InputError(
            f"model.lora.target_modules: the adapter that training continues has {own}. "
            "Remove the setting."
        )
