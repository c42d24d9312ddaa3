"""A reward model's score as a reward."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence

from burnish.batch import Episode
from burnish.config.rewards import MODEL_PREFIX, RewardConfig
from burnish.data import Encoder, Prompt
from burnish.data.encoder import TokenizedText
from burnish.data.examples import ChatExample, TextExample
from burnish.data.renderer import RenderedText
from burnish.data.rows import BadRow
from burnish.models import ModelSpec, load_frozen, open_trained
from burnish.models.files.bases import holds_other_model
from burnish.models.hf_config import context_length
from burnish.models.logprobs import FrozenModel
from burnish.rewards.base import NoScore, Reward, RewardContext, RewardInput, Score
from burnish.templates import ChatTemplateError
from burnish.utils.calls import CallFailure
from burnish.utils.errors import InputError, rewrite_error

log = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS = 2048
_CHECK_BATCH_SIZE = 1024
_PENALTY = 1.0
"""Scores are logits, so this much lower is preferred about once in four comparisons."""
_TOO_LONG = CallFailure(NoScore("cannot read so long a text"))


class ModelReward(Reward):
    """Scores with a reward model. `recorded` is the fingerprint that a run took of it, if any."""

    name = "model"
    description = "reward model"

    def __init__(self, settings: RewardConfig, device: str, recorded: str | None = None) -> None:
        super().__init__(settings)
        self.label = name = str(settings.source).removeprefix(MODEL_PREFIX)
        with rewrite_error(lambda message: f"reward: {message.removeprefix('model.name: ')}"):
            self._source = source = open_trained(name, recorded=recorded)
        if not source.value_head:
            raise InputError(f"reward: {name} is not a reward model. Train one with method reward.")
        self.fingerprint = source.fingerprint()
        if recorded == self.fingerprint and holds_other_model(name, recorded):
            log.info(
                "reward: %s has been trained further, but this run keeps the model that it had. "
                "To change that, name the new checkpoint.",
                name,
            )
        self._encoder = Encoder.of(source, source.tokens.prompting.system_prompt)
        self._context = context_length(source.config) or math.inf
        self._model: FrozenModel | None = None
        self.load: Callable[[ModelSpec], FrozenModel] = lambda source: FrozenModel(
            load_frozen(source, device), _MICRO_BATCH_TOKENS
        )
        """It is called when the model is first needed."""

    @property
    def models(self) -> list[ModelSpec]:
        return [self._source]

    def pin(self) -> None:
        """Read it from files that its own run will not replace or prune."""
        self._source = self._source.kept()

    def check(self, problems: Sequence[Prompt]) -> None:
        for start in range(0, len(problems), _CHECK_BATCH_SIZE):
            batch = problems[start : start + _CHECK_BATCH_SIZE]
            for problem, tokens in zip(batch, self._encode(map(_unanswered, batch)), strict=True):
                if isinstance(tokens, BadRow):
                    raise InputError(f"{problem.place}: for the reward model, {tokens}.")
                if len(tokens.ids) > self._context:
                    raise InputError(
                        f"{problem.place}: the prompt alone is longer than the {self._context} "
                        f"tokens that the reward model {self.label} reads. Remove such rows, or "
                        "use a reward model with a longer context."
                    )
        if any(problem.images for problem in problems):
            self._source = self._source.for_images()  # So that loading checks how it reads them.
            if not self._source.processor:
                log.warning("The reward model %s reads only text, so it sees no image.", self.label)

    def __call__(self, samples: Sequence[RewardInput], context: RewardContext) -> list[Score]:
        """Score the samples. One that is too long to read ranks below all others to its prompt.

        Left unscored it would go unpunished, and cut short it could end in anything.
        """
        scores = self._score(samples)
        overlong = [index for index, score in enumerate(scores) if score is None]
        if not overlong:
            return scores
        problems = {id(samples[index].problem): samples[index].problem for index in overlong}
        unanswered = self._score([*map(_unanswered, problems.values())])
        floors = dict(zip(problems, unanswered, strict=True))
        for sample, score in zip(samples, scores, strict=True):
            floor = floors.get(id(sample.problem))
            if isinstance(floor, float) and isinstance(score, float):
                floors[id(sample.problem)] = min(floor, score)
        self._log_results(context, ["too long" if score is None else None for score in scores])
        context.counts[f"reward_{self.name}_too_long"] += len(overlong)
        for index in overlong:
            floor = floors[id(samples[index].problem)]
            scores[index] = floor - _PENALTY if isinstance(floor, float) else floor or _TOO_LONG
        return scores

    def close(self) -> None:
        model, self._model = self._model, None
        if model:
            model.close()

    def _score(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Return the model's scores, with None for a text that is too long."""
        self._model = model = self._model or self.load(self._source)
        scores: list[Score] = [None] * len(samples)
        episodes = {}
        for index, tokens in enumerate(self._encode(samples)):
            if isinstance(tokens, BadRow):
                scores[index] = CallFailure(NoScore(f"cannot read the response: {tokens}"))
            elif len(tokens.ids) <= self._context:
                sequence = self._encoder.for_reward(tokens).expanded()
                episodes[index] = Episode.from_sequences([sequence])
        for index, value in zip(episodes, model.score([*episodes.values()]), strict=True):
            scores[index] = value.item()
        return scores

    def _encode(self, samples: Iterable[RewardInput]) -> list[TokenizedText | BadRow]:
        return self._encoder.encode([*map(self._render, samples)], limit=self._context)

    def _render(self, sample: RewardInput) -> RenderedText:
        problem, prompt = sample.problem, sample.problem.prompt
        images = problem.images if self._source.processor else ()
        example: ChatExample | TextExample
        if scene := sample.scene:
            example = ChatExample([*scene.opening, *sample.messages], scene.tools, images=images)
        elif sample.tools and not self._encoder.parser.tool_call_error:
            asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            example = ChatExample([*asked, sample.reply.message], sample.tools, images=images)
        elif isinstance(prompt, str):
            example = TextExample(prompt, sample.text, is_exchange=True, images=images)
        else:
            reply = {"role": "assistant", "content": sample.text}
            example = ChatExample([*prompt, reply], images=images)
        try:
            return self._encoder.renderer.whole(example).passages[0]
        except (BadRow, ChatTemplateError) as cause:
            raise InputError(f"{problem.place}: for the reward model, {cause}.") from None


def _unanswered(problem: Prompt) -> RewardInput:
    return RewardInput(problem, (), "?")
