"""Start the servers that a recipe asks for."""

from contextlib import ExitStack
from pathlib import Path

from burnish.model.configuring import context_length
from burnish.sampling.remote import Launch, ServerProcess, Weights
from burnish.sampling.remote.starting import start_replicas
from burnish.training.engine_checks import shares_gpus, sleeps
from burnish.training.plan import OnlinePlan

_SHARE_ALONE, _SHARE_BESIDE_TRAINING = 0.85, 0.4
# SGLang keeps a few positions of its context for itself.
_SPARE_POSITIONS = 8


def start_servers(
    plan: OnlinePlan, weights: Weights, slots: int, closing: ExitStack
) -> list[ServerProcess]:
    folder = Path(plan.recipe.output).expanduser()
    return start_replicas(plan.recipe.engine, _launch(plan, weights, slots), folder, closing)


def context_needed(plan: OnlinePlan) -> int:
    """An environment may open some episodes with more than it adds to the first."""
    return int(plan.recipe.train.max_length) if plan.recipe.environment else plan.longest_episode


def _launch(plan: OnlinePlan, weights: Weights, slots: int) -> Launch:
    recipe, source, engine = plan.recipe, plan.source, plan.recipe.engine
    usual = _SHARE_BESIDE_TRAINING if shares_gpus(plan) else _SHARE_ALONE
    share = usual if engine.memory_share == "auto" else engine.memory_share
    context = context_needed(plan) + _SPARE_POSITIONS
    return Launch(
        model=source.base.name if weights.is_adapter else str(weights.folder),
        revision=source.base.commit if weights.is_adapter else None,
        tokenizer=str(weights.folder),
        dtype=str(plan.hardware.dtype).removeprefix("torch."),
        context=min(context, context_length(source.config) or context),
        slots=slots,
        tensor_parallel=engine.tensor_parallel,
        memory_share=share if recipe.device == "cuda" else None,
        lora_rank=lora.rank if (lora := source.settings.lora) else None,
        sleeps=sleeps(plan),
        trust_remote_code=recipe.model.trust_remote_code,
        sampling=plan.sampling,
    )
