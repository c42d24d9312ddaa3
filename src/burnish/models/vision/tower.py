"""Find the two parts of a multimodal model: its text model, and the towers that feed it."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from burnish.models.vision.processor import needs_processor


def has_tower(config: Any) -> bool:
    """Say whether it has a tower, even if its family is only ever given text here."""
    return needs_processor(config) or (
        "text_config" in config.sub_configs
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )


def is_saved_without_tower(config: Any) -> bool:
    """Say whether a multimodal config describes a text model, as Burnish 0.1 saved Qwen3.5."""
    if not has_tower(config) or needs_processor(config):
        return False
    cls: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return cls.config_class is not type(config) and config.architectures == [cls.__name__]


def text_model(model: Any) -> Any:
    """Return the module that runs from the token embedding to the final norm."""
    body = model.base_model.get_decoder() if has_tower(model.config) else model.base_model
    # In Llama 4 and Mllama, what goes by either name still has the head.
    return body.model if hasattr(body, "lm_head") else body


def tower_parts(model: Any) -> list[nn.Module]:
    """Return the encoders of images and sound, and the projections after them."""
    if not has_tower(model.config):
        return []
    text = text_model(model)
    return [part for part in model.base_model.children() if text not in part.modules()]


def sound_modules(model: Any) -> set[nn.Module]:
    """Return what reads sound, in a tower or in the text model. It never gets an input."""
    return {module for name, module in model.named_modules() if "audio" in name}


def frozen_parts(model: Any, freezes_tower: bool) -> list[nn.Module]:
    """Return the tower's parts that are not trained."""
    return [part for part in tower_parts(model) if freezes_tower or part in sound_modules(model)]


def frozen_modules(model: Any, freezes_tower: bool) -> set[nn.Module]:
    return {module for part in frozen_parts(model, freezes_tower) for module in part.modules()}


def tower_modules(model: Any) -> set[nn.Module]:
    return {module for part in tower_parts(model) for module in part.modules()}


def tower_parameters(model: Any) -> list[nn.Parameter]:
    return [parameter for part in tower_parts(model) for parameter in part.parameters()]


def paths_of(model: nn.Module, modules: list[nn.Module]) -> list[str]:
    return [path for path, module in model.named_modules() if module in modules]


def text_to_multimodal_names(model: Any) -> Callable[[str], str]:
    """Return a function from names in the family's text-only class to those in this model."""
    if not has_tower(model.config):
        return lambda name: name
    paths = {module: path for path, module in model.named_modules()}
    parts = {f"model.{name}": child for name, child in text_model(model).named_children()}
    parts |= {"lm_head": head} if (head := model.get_output_embeddings()) else {}

    def rename(name: str) -> str:
        old = next((path for path in parts if f"{name}.".startswith(f"{path}.")), None)
        return name if old is None else paths[parts[old]] + name.removeprefix(old)

    return rename
