"""Sample responses to problems and score them: the common part of rollouts and evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from burnish.data import Problem
from burnish.rewards import Attempt, Context, Rewards, Scored
from burnish.sampling import Request, Response, Sample, SamplingSettings
from burnish.seeds import derive_seed


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    response: Response
    text: str
    score: Scored
    extras: dict[str, Any]


Group = list[Outcome]


@dataclass(frozen=True)
class Judge:
    tokenizer: Any
    rewards: Rewards

    def attempt(
        self,
        problems: Sequence[tuple[int, Problem]],
        count: int,
        sample: Sample,
        settings: SamplingSettings,
        context: Context,
    ) -> list[Group]:
        """`count` scored responses to each problem, which comes with the seed of its group."""
        requests = [
            Request(problem.tokens, tuple(derive_seed(seed, index) for index in range(count)))
            for seed, problem in problems
        ]
        responses = [response for group in sample(requests, settings) for response in group]
        attempts = [
            Attempt(problems[index // count][1], response.tokens, self._text(response))
            for index, response in enumerate(responses)
        ]
        context.extras.clear()
        scores = self.rewards.score(attempts, context)
        outcomes = [
            Outcome(attempt.problem, response, attempt.text, score, _extras(context, index))
            for index, (attempt, response, score) in enumerate(
                zip(attempts, responses, scores, strict=True)
            )
        ]
        return [outcomes[start : start + count] for start in range(0, len(outcomes), count)]

    def _text(self, response: Response) -> str:
        tokens = response.tokens[:-1] if response.stop_reason == "stop" else response.tokens
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


def _extras(context: Context, index: int) -> dict[str, Any]:
    return {name: values[index] for name, values in context.extras.items() if index < len(values)}
