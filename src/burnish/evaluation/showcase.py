"""A few replies from the finished model, for people to read."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from burnish.data import Encoder
from burnish.data.records import BadRow
from burnish.errors import InputError
from burnish.model import ModelSource
from burnish.model.configuring import context_length
from burnish.recipe import Recipe
from burnish.sampling import Request, Sample, SamplingSettings
from burnish.seeds import derive_seed
from burnish.templates import Markers, TemplateRefusal

SHOWCASE_SLOTS = 16


class Asked(NamedTuple):
    system: str | None
    prompt: str
    text: str
    request: Request


def showcase_requests(recipe: Recipe, source: ModelSource) -> list[Asked]:
    if not recipe.showcase.prompts:
        return []
    encoder = Encoder.of(source)
    room = (context_length(source.config) or 2**62) - int(recipe.sampling.max_new_tokens)
    systems = recipe.showcase.system_prompts or [recipe.data.system_prompt or ""]
    asked = []
    for prompt, system in product(recipe.showcase.prompts, systems):
        try:
            text, tokens, _ = encoder.prompt(prompt, system=system)
            if len(tokens) > room:
                raise BadRow("it leaves no room for sampling.max_new_tokens in the model's context")
        except (BadRow, TemplateRefusal) as cause:
            raise InputError(
                f"showcase.prompts: {prompt!r:.60} cannot be asked: {cause}."
            ) from None
        seed = derive_seed(recipe.train.seed, "showcase", prompt, system)
        asked.append(Asked(system or None, prompt, text, Request(tokens, (seed,))))
    return asked


def showcase(recipe: Recipe, source: ModelSource, sample: Sample) -> Iterator[dict[str, Any]]:
    asked, template = showcase_requests(recipe, source), source.tokens.template
    settings = SamplingSettings(**recipe.sampling.model_dump(), stop_ids=source.tokens.stop_ids)
    for one, (response,) in zip(
        asked, sample([one.request for one in asked], settings), strict=True
    ):
        text = source.tokenizer.decode([t for t in response.tokens if t not in settings.stop_ids])
        reply = (template.markers if template else Markers()).split(one.text, text)
        yield {
            "system": one.system,
            "prompt": one.prompt,
            **reply._asdict(),
            "stop_reason": response.stop_reason,
        }
