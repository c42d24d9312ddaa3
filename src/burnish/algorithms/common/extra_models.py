"""Open and load a second model, such as a teacher, and check that it can read the episodes."""

from functools import partial
from pathlib import Path
from typing import Any

from burnish.algorithms.common.base import RunSpec
from burnish.models import ModelSpec, load_frozen, open_trained
from burnish.models.logprobs import FrozenModel
from burnish.rewards import WeightedRewards
from burnish.storage import check_starting_point
from burnish.trainer import Trainer
from burnish.utils.errors import InputError, rewrite_error

_TOWER_GEOMETRY = ("image_size", "patch_size", "spatial_merge_size")


def open_extra_model(key: str, name: str, run: RunSpec) -> ModelSpec:
    """Open a model as it is stored. It may know more tokens than the policy, but no other ids."""
    with rewrite_error(lambda message: message.replace("model.name", key)):
        if key not in run.recorded:
            check_starting_point(Path(name).expanduser())
        model = open_trained(name, None, run.recipe.model.trust_remote_code, run.recorded.get(key))
    theirs, ours = model.tokenizer.get_vocab(), run.model.tokenizer.get_vocab()
    if differing := [token for token, index in ours.items() if theirs.get(token) != index]:
        first = min(differing, key=ours.__getitem__)
        cause = f"{len(differing)} tokens, such as {first!r}, have other ids or none"
        raise vocabulary_error(key, name, cause)
    return model


def load_beside(trainer: Trainer, source: ModelSpec) -> FrozenModel:
    """Load a frozen model on the trainer's device, or on all of its ranks."""
    config = trainer.config
    if trainer.cluster is None:
        policy = load_frozen(source, config.hardware.device.type)
        return FrozenModel(policy, config.micro_batch_tokens)
    from burnish.trainer.parallel.frozen import load_on_ranks  # It imports FSDP.

    return load_on_ranks(source, config, trainer.cluster)


def spread_reward_models(rewards: WeightedRewards, trainer: Trainer) -> None:
    if trainer.cluster:
        rewards.load_models_with(partial(load_beside, trainer))


def vocabulary_error(key: str, name: Any, cause: str) -> InputError:
    return InputError(
        f"{key}: {name} has another vocabulary than the policy: {cause}. "
        "It reads the policy's token ids, so choose a model with the same tokenizer."
    )


def check_context(key: str, context: int | None, longest: int) -> None:
    if context and context < longest:
        raise InputError(
            f"{key}: it reads at most {context} tokens, but an episode may have {longest}. "
            f"Set train.max_length to {context} or less."
        )


def check_images(key: str, model: ModelSpec | None, run: RunSpec) -> None:
    """`model` is None for a server, which cannot be sent images."""
    images, processor = (i for row in run.data["train"] for i in row.images), run.model.processor
    if processor is None or (image := next(images, None)) is None:
        return
    if model is None or model.processor is None:
        raise InputError(f"{key}: the data has images, so it must be a local vision model.")
    if model.processor.text_for(picture := image.open()) != processor.text_for(picture):
        raise InputError(
            f"{key}: it makes other tokens of an image than the policy does. Choose a model with "
            "the same processor."
        )


def with_policys_processor(model: ModelSpec, policy: ModelSpec) -> ModelSpec:
    """Give a vision tower of the policy's geometry the same pixels, by the recipe's settings."""

    def geometry(spec: ModelSpec) -> list[Any]:
        tower = getattr(spec.config, "vision_config", None)
        return [spec.config.model_type, *(getattr(tower, key, None) for key in _TOWER_GEOMETRY)]

    if model.processor is None or geometry(model) != geometry(policy):
        return model
    return model.with_processor(policy.processor)
