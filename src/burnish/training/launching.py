"""Start the servers that a recipe asks for."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path

from burnish.model.configuring import context_length
from burnish.recipe import Recipe
from burnish.runs.writing import reporting_write_failure
from burnish.sampling.remote import APIS, Launch, ServerProcess, Weights
from burnish.training.engine_checks import gpus_of, program_of, shares_gpus, sleeps
from burnish.training.plan import OnlinePlan

log = logging.getLogger(__name__)

_SHARE_ALONE, _SHARE_BESIDE_TRAINING = 0.85, 0.4
# SGLang keeps a few positions of its context for itself.
_SPARE_POSITIONS = 8


def start_servers(
    plan: OnlinePlan, weights: Weights, slots: int, closing: ExitStack
) -> list[ServerProcess]:
    engine, api = plan.recipe.engine, APIS[plan.recipe.engine.name]
    arguments = api.arguments(_launch(plan, weights, slots))
    command = [str(program_of(engine)), *arguments, *engine.args]
    servers: list[ServerProcess] = []
    closing.callback(_stop, servers)
    for index in range(engine.replicas):
        path = Path(plan.recipe.output).expanduser() / f"engine-{index}.log"
        log.info("Starting %s. Its log is %s.", engine.name, path)
        with reporting_write_failure(path):
            variables = api.environment | device_variables(plan.recipe, index)
            servers.append(ServerProcess(command, variables, path))
    return servers


def context_needed(plan: OnlinePlan) -> int:
    """An environment may open some episodes with more than it adds to the first."""
    return int(plan.recipe.train.max_length) if plan.recipe.environment else plan.longest_episode


def device_variables(recipe: Recipe, replica: int) -> dict[str, str]:
    if recipe.device != "cuda":
        return {}
    size = recipe.engine.tensor_parallel
    own = gpus_of(recipe.engine)[replica * size : (replica + 1) * size]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index] if visible else str(index) for index in own]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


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


def _stop(servers: list[ServerProcess]) -> None:
    for server in servers:
        server.ask_to_stop()
    for server in servers:
        server.wait()
