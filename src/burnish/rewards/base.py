"""What a reward is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from burnish.config.rewards import RewardConfig
from burnish.data import Prompt
from burnish.data.parsers.columns import first_present
from burnish.data.parsers.detection import ANSWER_COLUMNS
from burnish.rewards.early import EarlyCall
from burnish.templates import Message, ParsedReply, ReplyParser
from burnish.utils.calls import CallError, CallFailure
from burnish.utils.errors import InputError

Score = float | CallFailure | None
"""None means that the reward does not apply. NaN and the infinities count as failures."""

TIME_LIMIT = "time limit"
"""This is logged for an answer that counts as wrong because checking it took too long."""

_UNPARSED = ParsedReply()


class NoScore(CallError):
    """The scorer works, but has no number for this response."""


@dataclass(frozen=True)
class EnvContext:
    """What the model read in an environment, whose opening need not hold the row's prompt."""

    opening: Sequence[Message]
    tools: list[dict[str, Any]] | None
    opening_tokens: tuple[int, ...]
    before_reply: tuple[int, ...]
    """All that the model read before its last reply."""
    reply: tuple[int, ...]
    instance: Any = None
    """The environment's own object, which is closed only after scoring."""


@dataclass(frozen=True)
class RewardInput:
    """A response to score, with the problem that it answers."""

    problem: Prompt
    tokens: tuple[int, ...]
    text: str
    """The response, with its reasoning. In an environment, the last reply."""
    messages: Sequence[Message] = ()
    """In an environment, these are the assistant's and the tools' turns after the opening."""
    scene: EnvContext | None = None
    reply: ParsedReply = _UNPARSED
    """The response in its parts. By default they are parsed from the bare text."""
    early: Mapping["Reward", EarlyCall] = field(default_factory=dict, compare=False)
    """The calls that `WeightedRewards.start` began for it."""

    def __post_init__(self) -> None:
        if self.reply is _UNPARSED:
            object.__setattr__(self, "reply", ReplyParser().parse("", self.text, self.tools))

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        """The tools that the model was offered."""
        return self.scene.tools if self.scene else self.problem.tools

    @property
    def turns(self) -> Sequence[Message]:
        """All that follows the prompt, as messages."""
        # Tools may be described in the prompt's own text, so calls count without a list of them.
        calls = {"tool_calls": list(self.reply.tool_calls)} if self.reply.tool_calls else {}
        return self.messages or [self.reply.message | calls]


@dataclass(frozen=True)
class RewardContext:
    """Where training stands, and a place for what a reward wants logged."""

    steps_done: int = 0
    steps: int = 0
    metrics: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """These are averaged into the step's metrics."""
    counts: Counter[str] = field(default_factory=Counter)
    """These are summed into the step's metrics."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """Each has one value for each sample, which is logged beside it."""
    is_retry: bool = False
    """Whether the samples are only those that failed before, which says little of the reward."""


class Reward(ABC):
    """A scorer of responses. A built-in one is also listed in `registry.BUILTINS`."""

    name: str
    label: str
    """How messages refer to it."""
    description = "built-in"
    fingerprint = "built-in"
    """It changes when the reward's code does."""
    is_grader = False
    """Whether a score of 1 means that the answer is right, so that it gives an accuracy."""
    is_binary = False
    """Whether every score is 0 or 1."""
    needs_environments = False
    """Whether it reads the objects of an environment's class."""

    def __init__(self, settings: RewardConfig) -> None:
        self.settings = settings

    @abstractmethod
    def __call__(self, samples: Sequence[RewardInput], context: RewardContext) -> Sequence[Score]:
        """Return a score for each sample."""

    def start(self, sample: RewardInput, context: RewardContext) -> EarlyCall | None:
        """Begin scoring in the background, if it takes one sample at a time and waits on others."""
        return None

    def check(self, problems: Sequence[Prompt]) -> None:  # noqa: B027
        """Refuse, before any weights load, data that this reward cannot score."""

    def close(self) -> None:  # noqa: B027
        """Release its processes, threads and models."""

    def _log_results(self, context: RewardContext, results: list[Any]) -> None:
        """Log the reason for each sample's score, and count the time-outs among them."""
        context.extras[f"reward_{self.name}_result"] = results
        if timeouts := results.count(TIME_LIMIT):
            context.counts[f"{self.label}_timeouts"] += timeouts


class AnswerGrader(Reward):
    """A grader that extracts an answer and compares it with the row's. Such answers can vote."""

    is_grader = is_binary = True

    @abstractmethod
    def extract_answer(self, content: str, problem: Prompt | None = None) -> str | None:
        """Return the answer in a reply's content, or None if it gives none or several."""

    def is_same_answer(self, first: str, second: str) -> bool:
        return first == second

    def check(self, problems: Sequence[Prompt]) -> None:
        lacking = (problem for problem in problems if problem.answer is None)
        if not (first := next(lacking, None)):
            return
        row, place, count = first.row, first.place, 1 + sum(1 for _ in lacking)
        if count == len(problems) and not first_present(row, ANSWER_COLUMNS):
            raise InputError(
                f"{place}: no answer column (looked for {', '.join(ANSWER_COLUMNS)}). "
                f"Set data.columns.answer to one of: {', '.join(map(str, row))}."
            )
        raise InputError(
            f"{place}: the {self.label} reward needs an answer, as text or a number. "
            f"Fill or remove the {count} rows without one."
        )
