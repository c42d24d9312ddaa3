"""Talk to a model, with its replies streamed."""

import logging
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from burnish.data import Encoder
from burnish.data.records import BadRow
from burnish.errors import InputError
from burnish.model import load_frozen, open_trained
from burnish.model.configuring import working_length
from burnish.model.process import without_progress_bars
from burnish.recipe.schema import Sampling
from burnish.runs import check_starting_point
from burnish.sampling import LocalSampler, Request, SamplingSettings
from burnish.seeds import derive_seed
from burnish.templates import Markers, Message, Reply, TemplateRefusal

log = logging.getLogger(__name__)


class Conversation:
    """A chat with a model, an adapter, a run or a checkpoint.

    The system prompt and template arguments that it was trained with apply unless others are
    given. A model without a chat template continues each text by itself.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        system: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        max_new_tokens: int = 1024,
        temperature: float = 0.7,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        device: str = "auto",
        trust_remote_code: bool = False,
    ) -> None:
        settings = _checked(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
        )
        check_starting_point(Path(model).expanduser())
        with without_progress_bars():
            source = open_trained(str(model), template_args, trust_remote_code)
            if source.scalar:
                raise InputError(f"{model} is a reward model, so it cannot write text.")
            if system and source.tokens.template is None:
                raise InputError(f"{model} has no chat template, so it takes no system prompt.")
            policy = load_frozen(source, device)
        system = source.tokens.prompting.system_prompt if system is None else system
        self.messages: list[Message] = []
        """The chat so far. Clear it to start again."""
        self._context = working_length(source.config)
        self._encoder = Encoder.of(source, system)
        self._sampler = LocalSampler(policy, slots=1, prefill_tokens=self._context)
        self._settings = SamplingSettings(**settings, stop_ids=source.tokens.stop_ids)
        self._seed = secrets.randbits(63) if seed is None else seed

    def ask(self, text: str) -> Iterator[Reply]:
        """Yield the reply in pieces, each with what its reasoning and its answer have gained.

        The exchange joins `messages` once the reply is whole.
        """
        question = {"role": "user", "content": text}
        prompt, tokens = self._prompt(question)
        shown = Reply("", "")
        for reply in self._replies(prompt, tokens):
            piece = Reply(*(new[len(old) :] for new, old in zip(reply, shown, strict=True)))
            shown = Reply(*map(str.__add__, shown, piece))
            if any(piece):
                yield piece
        reasoning = {"thinking": shown.reasoning} if shown.reasoning else {}
        self.messages += [question, {"role": "assistant", "content": shown.answer, **reasoning}]

    def _prompt(self, question: Message) -> tuple[str, tuple[int, ...]]:
        """The oldest exchanges make way until there is room for a reply."""
        room = self._context - min(self._settings.max_new_tokens, self._context // 4)
        for start in range(0, len(self.messages) + 1, 2):
            chat = (
                [*self.messages[start:], question]
                if self._encoder.template
                else question["content"]
            )
            try:
                text, tokens, _ = self._encoder.prompt(chat)
            except (BadRow, TemplateRefusal) as refusal:
                raise InputError(f"This message cannot be sent: {refusal}.") from None
            if len(tokens) <= room:
                if start:
                    log.warning("The first %d messages no longer fit the model's context.", start)
                return text, tokens
        raise InputError(
            f"This message is too long for the model's context of {self._context} tokens."
        )

    def _replies(self, prompt: str, tokens: tuple[int, ...]) -> Iterator[Reply]:
        """The reply so far, after each token."""
        template, tokenizer = self._encoder.template, self._encoder.tokenizer
        markers = template.markers if template else Markers()
        limit = min(self._settings.max_new_tokens, self._context - len(tokens))
        request = Request(tokens, (derive_seed(self._seed, len(self.messages)),))
        written: list[int] = []
        for token in self._sampler.stream(request, replace(self._settings, max_new_tokens=limit)):
            if token not in self._settings.stop_ids:
                written.append(token)
                # A character of several bytes decodes as a placeholder until all have come.
                yield markers.split(
                    prompt, tokenizer.decode(written).rstrip("\ufffd"), complete=False
                )
        yield markers.split(prompt, tokenizer.decode(written))
        if len(written) == limit:
            log.warning("The reply was cut off after %d tokens.", limit)


def _checked(**settings: float) -> dict[str, Any]:
    try:
        return Sampling.model_validate(settings).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]}: {first['msg']}.") from None
