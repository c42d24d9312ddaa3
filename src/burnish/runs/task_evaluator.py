"""Score a recipe's `eval.tasks` with the weights in training."""

import logging
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from burnish.algorithms.common.extra_models import spread_reward_models
from burnish.evaluation.eval_model import EVALUATIONS_FOLDER
from burnish.evaluation.results import Evaluation
from burnish.evaluation.task_runner import TaskRunner
from burnish.runs.plan.plan import Plan
from burnish.storage import RunDir
from burnish.storage.atomic import remove_dir
from burnish.trainer import Sampler
from burnish.utils.secrets import redact

log = logging.getLogger(__name__)

_PREFIX = "training-step-"
# Nothing is resumed within a step, so batches only bound what is held in memory.
_SLOTS = 512


def evaluate_tasks(plan: Plan, sampler: Sampler, folder: RunDir, step: int) -> dict[str, float]:
    """Return the tasks' metrics. Each key is a task's name and then a metric's."""
    recipe, seed = plan.recipe, plan.recipe.train.seed
    metrics: dict[str, float] = {}
    forget_evaluations_after(folder, step - 1)
    # The run's folder may be moved meanwhile, so the results go there only at the end.
    with TemporaryDirectory(prefix="burnish-") as scratch:
        results, weights = Path(scratch, "results"), f"{folder.manifest['id']}-{step}"
        precision, engine = recipe.precision.removesuffix("-pure"), recipe.engine.name
        evaluation = Evaluation(
            model=redact(recipe.output),
            step=step,
            seed=seed,
            precision=precision,
            engine=engine,
            weights=weights,
            tasks={},
            folder=results,
        )
        with sampler.serving() as session:
            for task in plan.tasks:
                name, slug = task.config.name, task.config.slug
                spread_reward_models(task.generator.rewards, plan.algorithm.trainer)
                runner = TaskRunner(task, session, _SLOTS, seed, step, plan.steps)
                evaluation.tasks[name] = scores = runner.run(results / slug)
                log.info("%s at step %d: %s", name, step, scores.describe_headline())
                metrics |= {f"{slug}_{key}": value for key, value in scores.as_metrics().items()}
        evaluation.save()
        copy = partial(shutil.copytree, results, dirs_exist_ok=True)
        folder.save_folder(f"{EVALUATIONS_FOLDER}/{_PREFIX}{step}", copy)
    return metrics


def evaluation_folder(folder: RunDir, step: int) -> Path:
    return folder.path / EVALUATIONS_FOLDER / f"{_PREFIX}{step}"


def forget_evaluations_after(folder: RunDir, step: int) -> None:
    """Those steps are about to be run again, perhaps to other weights."""
    for path in (folder.path / EVALUATIONS_FOLDER).glob(f"{_PREFIX}*"):
        if (number := path.name.removeprefix(_PREFIX)).isdecimal() and int(number) > step:
            remove_dir(path)
