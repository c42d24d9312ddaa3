"""What an algorithm is given, and what the training loop needs from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from burnish.config import Recipe
from burnish.config.data import Split
from burnish.config.engine import EngineConfig
from burnish.config.methods import MethodConfig
from burnish.data import Dataset, RowOrder
from burnish.evaluation.splits import RunSplits
from burnish.models import Hardware, ModelSpec
from burnish.rewards import WeightedRewards
from burnish.rollouts.rollout import RolloutGenerator
from burnish.storage import Checkpoint, RunDir
from burnish.trainer import LrSchedule, Sampler, Trainer, TrainerConfig
from burnish.utils import user_code

if TYPE_CHECKING:
    from burnish.distributed.cluster import Cluster

ConfigT = TypeVar("ConfigT", bound=MethodConfig)


@dataclass(frozen=True)
class RunSpec:
    """All that is known about a run before any weights are loaded."""

    recipe: Recipe
    """It is resolved, except for the sizes that depend on memory."""
    model: ModelSpec
    hardware: Hardware
    data: Mapping[Split, Dataset[Any]]
    splits: RunSplits
    """The data before any held-out row was left out."""
    rewards: WeightedRewards
    steps: int
    schedule: LrSchedule
    per_node: int
    """The number of processes on each node."""
    longest_task: int
    """The most tokens in a prompt and response of `eval.tasks`."""
    recorded: Mapping[str, str]
    """The algorithm's `fingerprints` when the run began, if it is being resumed."""
    only_planning: bool
    elsewhere: bool
    """Whether it is planned for another machine, so that what this one lacks does not matter."""
    closing: ExitStack
    """It is closed when the run ends."""

    @cached_property
    def order(self) -> RowOrder:
        return self.data["train"].order(self.recipe.train.seed, self.recipe.data.shuffle)

    def rows_at(self, cursor: int) -> list[int]:
        """Return a step's rows. A run that is counted in epochs ends each with a short batch."""
        size = self.recipe.train.batch_size
        count = size if self.recipe.train.steps else min(size, self.order.left_in_epoch(cursor))
        return [self.order[cursor + offset] for offset in range(count)]

    def batches(self) -> Iterator[list[int]]:
        """Yield each step's rows, unless dynamic sampling takes more."""
        cursor = 0
        for _ in range(self.steps):
            yield (rows := self.rows_at(cursor))
            cursor += len(rows)


@dataclass(frozen=True)
class LoadContext:
    """What an algorithm needs to load its models."""

    config: TrainerConfig
    cluster: "Cluster | None"
    engine: EngineConfig
    """The recipe's section, with its number of slots chosen."""
    checkpoint: Checkpoint | None
    folder: RunDir
    manifest: Mapping[str, Any]


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, Any]
    rows_used: int
    samples: list[dict[str, Any]] = field(default_factory=list)


class Algorithm(ABC, Generic[ConfigT]):
    """A method. Its constructor checks all that it can without weights, and `load` loads them."""

    keeps_reference = False
    """Whether a copy of the starting weights is held, for `reference=True`."""
    rollouts: RolloutGenerator | None = None
    trainer: Trainer

    def __init__(self, run: RunSpec) -> None:
        self.run, self.method = run, cast(ConfigT, run.recipe.method)
        self.trained_models: dict[str, ModelSpec] = {}
        """Its other models, such as a critic, by their names in the memory plan."""
        self.frozen_models: dict[str, ModelSpec] = {}
        self.extra_data: dict[str, Dataset[Any]] = {}
        """Its other data, by the section of `method` that names it."""
        self.fingerprints: dict[str, str] = {}
        """What its settings name, by recipe key. A run may not resume if one has changed."""

    @abstractmethod
    def step(self, step: int, cursor: int) -> StepResult:
        """Train on the rows from `cursor` on. Steps count from 1."""

    @abstractmethod
    def evaluate(self, split: Split, step: int) -> dict[str, Any]:
        """Return the metrics of held-out rows. `row_metrics` adds each row's score to them."""

    @property
    def longest_row(self) -> int:
        return max(int(rows.facts["longest"].max()) for rows in self.run.data.values())

    @property
    def longest_episode(self) -> int:
        return self.longest_row

    @property
    def longest_sequence(self) -> int:
        """The most tokens in any sequence that it trains on."""
        return self.longest_row

    @property
    def trainers(self) -> dict[str, Trainer]:
        """Its trainers, by their keys in a checkpoint. Each but the first has a folder so named."""
        return {"learner": self.trainer}

    @property
    def updates_applied(self) -> int:
        """The updates of all its models. If a step raises and this is unchanged, so are they."""
        return sum(trainer.weight_version for trainer in self.trainers.values())

    def warnings(self) -> Iterator[str]:
        yield from ()

    def load(self, context: LoadContext) -> None:
        """Load the models, and restore the state of the checkpoint if there is one."""
        self.trainer = Trainer.from_config(context.config, context.cluster)
        self.run.closing.enter_context(self.trainer.closing)
        if checkpoint := context.checkpoint:
            self.trainer.load_optimizer(checkpoint.path, checkpoint.state["learner"])

    def prepare(self) -> None:
        """Do any work that comes before the first step, once the run's folder has been begun."""

    def save(self, checkpoint: Path) -> dict[str, Any]:
        """Return its state, apart from that of its `trainers`. It may write files too."""
        return {}

    def idle_sampler(self) -> Sampler | None:
        """Return the sampler that it learns from, if any, for other work between steps."""
        return None

    def load_user_code(self, key: str, code: str | Callable[..., Any]) -> user_code.UserCode:
        loaded = user_code.load(code, key)
        self.run.closing.callback(loaded.close)
        self.fingerprints[key] = loaded.fingerprint
        return loaded
