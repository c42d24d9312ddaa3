"""`burnish.train` and `burnish.plan`. What can be refused without torch is refused before it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from burnish.console import Notices
from burnish.errors import BurnishError
from burnish.recipe import RecipeSource, load_recipe
from burnish.recipe.environment import redact
from burnish.runs import RunFolder
from burnish.training.display import Display
from burnish.training.report import PlanReport
from burnish.training.result import RunResult
from burnish.training.stopping import stop_on_signals


def train(recipe: RecipeSource, overrides: Iterable[str] = ()) -> RunResult:
    """Train a recipe to its end. If its output folder holds an unfinished run, resume that.

    `recipe` is a YAML or JSON file, a bundled recipe's name, a mapping or a `Recipe`. Each
    override is `dotted.key=value`.

    Raises `InputError` for wrong input, `Interrupted` after Ctrl-C or SIGTERM, and
    `TrainingError` if the run cannot go on.
    """
    checked = load_recipe(recipe, overrides)
    with (
        _without_secrets(),
        stop_on_signals() as check,
        RunFolder.locked(checked.output) as folder,
        Display() as display,
    ):
        from burnish.training.run import run

        run(checked, folder, display, check)
        return RunResult.read(folder)


def plan(recipe: RecipeSource, overrides: Iterable[str] = (), samples: int = 3) -> PlanReport:
    """Check a recipe and all of its data, and report what would be trained on.

    It loads no weights and writes no run folder. `samples` is the number of rows to show.
    """
    checked = load_recipe(recipe, overrides)
    with _without_secrets(), Notices():
        from burnish.training.preview import preview

        return preview(checked, samples)


@contextmanager
def _without_secrets() -> Iterator[None]:
    try:
        yield
    except BurnishError as error:
        error.args = (redact(str(error)),)
        raise
