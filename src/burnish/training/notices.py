"""What a user should hear about a plan before it runs."""

import logging
from collections.abc import Iterator

from burnish.training.plan import Plan

log = logging.getLogger(__name__)

# Half a unit in the last place of a bf16 weight of ordinary size, about 0.03.
_SMALLEST_BF16_STEP = 6e-5
_CLIPS = ["clip_low", "clip_high", "clip_dual"]


def announce(plan: Plan) -> None:
    recipe = plan.recipe
    log.info(
        "Training %s (%s) with %s on %s in %s: %d steps of %d prompts x %d samples, from %d rows.",
        recipe.model.name,
        f"LoRA rank {recipe.model.lora.rank}" if recipe.model.lora else "all weights",
        recipe.method.name,
        recipe.device,
        recipe.precision,
        plan.steps,
        recipe.train.batch_size,
        recipe.method.group_size,
        len(plan.data["train"].problems),
    )
    for warning in (
        *_about_data(plan),
        *_about_sampling(plan),
        *_about_numerics(plan),
        *_without_effect(plan),
    ):
        log.warning(warning)


def _about_data(plan: Plan) -> Iterator[str]:
    for role, part in plan.data.items():
        if part.overlong:
            yield (
                f"data.{role}: dropped {part.overlong} overlong prompts, which leave no room for "
                f"{plan.sampling.max_new_tokens} new tokens in train.max_length "
                f"({plan.recipe.train.max_length})."
            )
    if "eval" in plan.data:
        trained = {problem.tokens for problem in plan.data["train"].problems}
        if leaked := sum(problem.tokens in trained for problem in plan.data["eval"].problems):
            yield f"data.eval: {leaked} prompts are also in data.train, so they are not held out."


def _about_sampling(plan: Plan) -> Iterator[str]:
    sampling = plan.sampling
    reshaping = {
        "top_p": sampling.top_p < 1,
        "top_k": bool(sampling.top_k),
        "repetition_penalty": sampling.repetition_penalty != 1,
    }
    if sampling.temperature == 0:
        yield "sampling.temperature: greedy responses to a prompt are alike, so none stands out."
    elif used := [f"sampling.{name}" for name, on in reshaping.items() if on]:
        yield (
            f"{', '.join(used)}: responses are not drawn from the policy's own distribution, "
            "which biases the gradient."
        )
    if not sampling.stop_ids:
        yield "The model has no end-of-sequence token, so every response runs to the length limit."


def _about_numerics(plan: Plan) -> Iterator[str]:
    recipe = plan.recipe
    rounds_to_nearest = recipe.precision == "bf16-pure" and recipe.optimizer.rounding == "nearest"
    if rounds_to_nearest and plan.schedule.peak < _SMALLEST_BF16_STEP:
        yield (
            f"precision: without master weights, most updates at rate {plan.schedule.peak:g} round "
            "away. Use precision=bf16 or optimizer.rounding=stochastic, unless that is the point."
        )
    if recipe.model.lora and recipe.model.config:
        yield "model.config: PEFT does not store it, so pass it again when you load the base."
    if plan.schedule.warmup > plan.schedule.updates:
        yield (
            f"optimizer.warmup_steps: the run has only {plan.schedule.updates} updates, "
            "so the rate never reaches its peak."
        )


def _without_effect(plan: Plan) -> Iterator[str]:
    """Not errors, so that one recipe serves every device and every arm of a comparison."""
    recipe = plan.recipe
    conditions = [
        (recipe.device == "cuda", "on CUDA", "train", ["tf32"]),
        (recipe.method.updates > 1, "if method.updates is above 1", "method", _CLIPS),
        (recipe.optimizer.weight_decay > 0, "with weight decay", "optimizer", ["no_decay"]),
        (recipe.sampling.temperature > 0, "above temperature 0", "sampling", ["top_p", "top_k"]),
    ]
    for holds, condition, section_name, names in conditions:
        section = getattr(recipe, section_name)
        for name in () if holds else names:
            if getattr(section, name) != type(section).model_fields[name].default:
                yield f"{section_name}.{name} acts only {condition}, so it has no effect here."
