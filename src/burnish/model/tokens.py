"""A model's tokenizer, its chat template, and the tokens that the two make special."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from burnish.errors import InputError
from burnish.model.locating import Location, locate, reading_model
from burnish.recipe.model import Model
from burnish.templates import CHATML, ChatTemplate, TemplateRefusal

log = logging.getLogger(__name__)

_MARKERS = ("tokenizer_config.json", "tokenizer.json")
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")


@dataclass(frozen=True)
class Tokens:
    tokenizer: Any
    template: ChatTemplate | None
    stop_ids: frozenset[int]
    """Every id that ends a reply. Nothing else is taken from the checkpoint's generation config."""
    template_origin: str
    """What `model.chat_template` comes to."""
    framing: frozenset[int] = frozenset()
    """The added tokens that the template writes."""
    untrained: frozenset[int] = frozenset()
    """Those of them that the model has, by all signs, never been trained on."""
    new: frozenset[int] = frozenset()
    """Those that it has never even had in its vocabulary."""


def open_tokens(
    settings: Model,
    places: list[Location],
    config: Any,
    template_args: Mapping[str, Any],
    needs_template: Callable[[], bool],
) -> Tokens:
    """`places` are the model's own: its adapter, if any, and then its base."""
    tokenizer = _load_tokenizer(settings, places)
    declared = _declared_stop_ids(places, config)
    if settings.tokenizer:
        # In another tokenizer, the model's own stop id may be an ordinary word.
        declared &= set(tokenizer.added_tokens_decoder)
    stop_ids = frozenset({*declared, tokenizer.eos_token_id} - {None})
    own_template, known = tokenizer.chat_template, len(tokenizer)
    origin = _install_template(tokenizer, settings.chat_template, needs_template)
    if not tokenizer.chat_template:
        if template_args:
            raise InputError("data.template_args: there is no chat template to pass them to.")
        return Tokens(tokenizer, None, stop_ids, origin)
    template = ChatTemplate(tokenizer, template_args, stop_ids)
    with suppress(TemplateRefusal):  # Then the rows that it refuses will say why.
        framing, end = template.token_ids, {template.end_of_turn} - {None}
        rows = min(known, config.get_text_config().vocab_size)
        new = frozenset(token for token in framing if token >= rows)
        # A model that does not stop at its template's end of turn was not trained on chats.
        foreign = settings.tokenizer or tokenizer.chat_template != own_template or end - declared
        untrained = framing - {*declared, tokenizer.bos_token_id} if foreign else frozenset()
        stop_ids |= {token for token in end if token is not None}
        return Tokens(tokenizer, template, stop_ids, origin, framing, untrained | new, new)
    return Tokens(tokenizer, template, stop_ids, origin)


def _load_tokenizer(settings: Model, places: list[Location]) -> Any:
    key = "model.tokenizer" if settings.tokenizer else "model.name"
    if settings.tokenizer:
        place = locate(settings.tokenizer, None, _MARKERS, key)
    else:
        place = next((p for p in places[:-1] if p.file(_MARKERS[0])), places[-1])
    with reading_model(f"the tokenizer of {place.name}", key):
        tokenizer = AutoTokenizer.from_pretrained(
            place.name, trust_remote_code=settings.trust_remote_code, **place.arguments
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {place.name} holds no tokenizer. Set model.tokenizer.")
    return tokenizer


def _declared_stop_ids(places: list[Location], config: Any) -> set[int]:
    values = [getattr(config.get_text_config(), "eos_token_id", None)]
    for place in places:
        with suppress(OSError):
            values.append(
                GenerationConfig.from_pretrained(place.name, **place.arguments).eos_token_id
            )
    ids = (i for value in values for i in (value if isinstance(value, list) else [value]))
    return {i for i in ids if i is not None}


def _install_template(tokenizer: Any, choice: str, needs_template: Callable[[], bool]) -> str:
    """Returns the choice, with auto settled."""
    if choice == "auto":
        choice = "own" if tokenizer.chat_template else "chatml" if needs_template() else "none"
        if choice == "chatml":
            log.info("The model has no chat template, so it is trained on ChatML.")
    if choice == "own" and not tokenizer.chat_template:
        raise InputError("model.chat_template: the model has none of its own. Use auto or chatml.")
    if choice == "none":
        tokenizer.chat_template = None
    if choice in ("own", "none"):
        return choice
    try:
        text = CHATML if choice == "chatml" else Path(choice).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"model.chat_template: {choice!r:.80} is not auto, own, chatml, none or a readable "
            f"Jinja file: {getattr(error, 'strerror', 'it is not UTF-8')}."
        ) from None
    tokenizer.chat_template = text
    vocabulary = tokenizer.get_added_vocab()
    if missing := [token for token in _CHATML_TOKENS if token in text and token not in vocabulary]:
        tokenizer.add_tokens(missing, special_tokens=True)
    return choice
