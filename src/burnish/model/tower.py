"""The two parts of a vision-language model: its text model, and the tower that feeds it."""

from typing import Any

from torch import nn

from burnish.model.processor import reads_images


def text_model(model: Any) -> Any:
    """The layers from the token embedding to the final norm."""
    return model.base_model.get_decoder() if reads_images(model.config) else model.base_model


def tower_parts(model: Any) -> list[nn.Module]:
    """The image encoder and the projection after it. A text-only model has none."""
    text = text_model(model)
    if text is model.base_model:
        return []
    return [part for part in model.base_model.children() if part is not text]


def tower_modules(model: Any) -> set[nn.Module]:
    return {module for part in tower_parts(model) for module in part.modules()}


def tower_parameters(model: Any) -> list[nn.Parameter]:
    return [parameter for part in tower_parts(model) for parameter in part.parameters()]
