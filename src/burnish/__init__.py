"""Burnish post-trains Hugging Face language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish.utils.errors import BurnishError as BurnishError
from burnish.utils.errors import InputError as InputError
from burnish.utils.errors import Interrupted as Interrupted
from burnish.utils.errors import TrainingError as TrainingError
from burnish.utils.imports import fast_imports

if TYPE_CHECKING:  # To type checkers, `as` marks a name as exported.
    from burnish.analysis.replay.api import replay as replay
    from burnish.analysis.reports.api import report as report
    from burnish.analysis.studies import StudyResult as StudyResult
    from burnish.analysis.studies import study as study
    from burnish.analysis.sweeps.api import SweepResult as SweepResult
    from burnish.analysis.sweeps.api import sweep as sweep
    from burnish.analysis.weights import WeightDiff as WeightDiff
    from burnish.analysis.weights import diff as diff
    from burnish.batch import Episode as Episode
    from burnish.chat.conversation import Conversation as Conversation
    from burnish.client import JobClient as JobClient
    from burnish.config import Recipe as Recipe
    from burnish.config import load_recipe as load_recipe
    from burnish.config.catalog import BundledFile as BundledFile
    from burnish.config.catalog import bundled_file as bundled_file
    from burnish.config.catalog import bundled_files as bundled_files
    from burnish.config.json_schema import json_schema as json_schema
    from burnish.distributed.launch import launch as launch
    from burnish.evaluation.api import Evaluation as Evaluation
    from burnish.evaluation.api import evaluate as evaluate
    from burnish.importers.api import Imported as Imported
    from burnish.importers.api import import_config as import_config
    from burnish.rewards.api import grade as grade
    from burnish.runs.api import plan as plan
    from burnish.runs.api import train as train
    from burnish.runs.callbacks import Event as Event
    from burnish.runs.export.api import ExportResult as ExportResult
    from burnish.runs.export.api import export as export
    from burnish.runs.plan.report import PlanReport as PlanReport
    from burnish.runs.result import RunResult as RunResult
    from burnish.server.api import serve as serve
    from burnish.trainer import Sampler as Sampler
    from burnish.trainer import SharedBase as SharedBase
    from burnish.trainer import Trainer as Trainer

_HOMES = {
    "analysis.replay.api": ("replay",),
    "analysis.reports.api": ("report",),
    "analysis.studies": ("StudyResult", "study"),
    "analysis.sweeps.api": ("SweepResult", "sweep"),
    "analysis.weights": ("WeightDiff", "diff"),
    "client": ("JobClient",),
    "evaluation.api": ("Evaluation", "evaluate"),
    "chat.conversation": ("Conversation",),
    "config": ("Recipe", "load_recipe"),
    "config.catalog": ("BundledFile", "bundled_file", "bundled_files"),
    "config.json_schema": ("json_schema",),
    "importers.api": ("Imported", "import_config"),
    "rewards.api": ("grade",),
    "runs.export.api": ("ExportResult", "export"),
    "server.api": ("serve",),
    "runs.plan.report": ("PlanReport",),
    "runs.result": ("RunResult",),
    "trainer": ("Sampler", "SharedBase", "Trainer"),
    "batch": ("Episode",),
    "distributed.launch": ("launch",),
    "runs.callbacks": ("Event",),
    "runs.api": ("plan", "train"),
    "utils.errors": ("BurnishError", "InputError", "Interrupted", "TrainingError"),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            with fast_imports():
                return getattr(import_module(f"burnish.{module}"), name)
    raise AttributeError(f"module 'burnish' has no attribute {name!r}")
