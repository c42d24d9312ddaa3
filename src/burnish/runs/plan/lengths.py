"""Settle a recipe's lengths of sequences and responses, within the model's context."""

from burnish.config import Recipe
from burnish.config.environment import DEFAULT_TURNS, EnvironmentConfig
from burnish.config.methods import RlConfig
from burnish.config.overrides import with_settings
from burnish.config.schema import DEFAULT_NEW_TOKENS
from burnish.models import ModelSpec
from burnish.models.hf_config import context_length, working_length
from burnish.utils.errors import InputError


def with_lengths(recipe: Recipe, model: ModelSpec) -> Recipe:
    context, length = context_length(model.config), recipe.train.max_length
    if length == "auto":
        length = working_length(model.config)
    if context and length > context:
        raise InputError(
            f"train.max_length: {length} is beyond the model's context of {context} tokens. "
            f"Set it to {context} or less."
        )
    lengths = {"train.max_length": length}
    if isinstance(recipe.method, RlConfig):
        lengths |= _response_lengths(recipe, recipe.method, length)
    elif recipe.showcase.prompts and recipe.sampling.max_new_tokens == "auto":
        lengths["sampling.max_new_tokens"] = min(DEFAULT_NEW_TOKENS, length // 2)
    return with_settings(recipe, lengths)


def _response_lengths(recipe: Recipe, method: RlConfig, length: int) -> dict[str, int]:
    limit = recipe.sampling.max_new_tokens
    if limit == "auto":
        limit = max(1, min(DEFAULT_NEW_TOKENS, length // 2))
    if limit >= length:
        raise InputError(
            f"sampling.max_new_tokens: {limit} leaves no room for a prompt in the model's context "
            f"of {length} tokens. Lower it."
        )
    lengths, key = {"sampling.max_new_tokens": limit}, "sampling.max_new_tokens"
    if recipe.environment:
        key = "environment.max_tokens"
        lengths[key] = limit = _episode_tokens(recipe.environment, limit, length)
    elif agent := recipe.agent:
        key, given = "agent.max_tokens", agent.max_tokens
        lengths[key] = limit = agent.max_calls * limit if given == "auto" else given
    if (buffer := method.buffer_tokens(limit)) > limit:
        raise InputError(
            f"method.overlong_buffer: {buffer} exceeds {key} ({limit}), "
            "so every response would be penalized. Lower it."
        )
    return lengths | {"method.overlong_buffer": buffer}


def _episode_tokens(environment: EnvironmentConfig, turn_tokens: int, length: int) -> int:
    if environment.max_tokens == "auto":
        turns = environment.max_turns or DEFAULT_TURNS
        return max(turn_tokens, min(turns * turn_tokens, length // 2))
    if environment.max_tokens >= length:
        raise InputError(
            f"environment.max_tokens: {environment.max_tokens} leaves no room for a prompt in "
            f"train.max_length ({length}). Lower it."
        )
    return environment.max_tokens
