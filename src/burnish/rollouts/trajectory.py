"""What the model did with one prompt, and how that was scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal

from burnish.batch import Episode, TokenSequence
from burnish.data import Prompt
from burnish.rewards import EnvContext, RewardInput, RewardResult
from burnish.sampling import Response
from burnish.templates import Message, ParsedReply

SeededPrompts = Sequence[tuple[int, Prompt]]
"""Prompts, each with the seed of its group."""
FinishReason = Literal["stop", "length", "turns", "failure"]
NOT_SCORED = RewardResult(None, {}, "failed")


@dataclass(frozen=True)
class Trajectory:
    problem: Prompt
    sequences: tuple[TokenSequence, ...]
    """Their targets are the tokens of `turns` that no constraint forced, in that order."""
    turns: Sequence[Response]
    text: str
    """The last reply."""
    finish_reason: FinishReason
    reply: ParsedReply | None = None
    """The last reply in its parts. Only rewards read it, so it is not stored."""
    opening: Sequence[Message] = ()
    """What the model first read. The fields down to `limit` come from an environment or agent."""
    tools: list[dict[str, Any]] | None = None
    messages: Sequence[Message] = ()
    """The messages after the opening, in the conversation of the last call."""
    branches: Sequence[Sequence[Message]] = ()
    """An agent's other conversations, each whole."""
    failure: str | None = None
    env_rewards: Mapping[str, float] | None = None
    env_context: EnvContext | None = None
    added: int = 0
    """The tokens that count against `limit`, which in an environment include its own."""
    limit: int | None = None
    """The most tokens that may be added."""
    tool_errors: int | None = None
    """The calls that the model got an error for, where Burnish runs the tools."""
    early: Mapping[Any, Any] = field(default_factory=dict)
    """The rewards' calls that began when it ended."""
    score: RewardResult = NOT_SCORED
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What the rewards logged about it."""

    @property
    def unscored(self) -> bool:
        return self.score.gap is not None

    @property
    def reward_input(self) -> RewardInput:
        given: dict[str, Any] = {"early": self.early} | (
            {"reply": self.reply} if self.reply else {}
        )
        return RewardInput(
            self.problem, self.tokens, self.text, self.messages, self.env_context, **given
        )

    @property
    def tokens_spent(self) -> int:
        """The tokens that count against the limit. An episode that was cut off has used it all."""
        if self.limit is None:
            return len(self.tokens)
        return self.limit if self.finish_reason == "length" else self.added

    @property
    def tokens(self) -> tuple[int, ...]:
        """The tokens that are trained."""
        return tuple(token for turn in self.turns for token in compress(turn.tokens, turn.trained))

    def episode(self, temperature: float | None = None) -> Episode:
        logprobs = [
            logprob for turn in self.turns for logprob in compress(turn.logprobs, turn.trained)
        ]
        episode = Episode.from_sequences(self.sequences, sampler_logprob=logprobs)
        episode.temperature = temperature
        return episode


Group = list[Trajectory]


def flatten_groups(groups: Sequence[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group]
