"""Describe a tokenizer, with its chat template and stop tokens, in the terms of llama.cpp."""

import json
import logging
import re
from typing import Any

from gguf import TokenType

from burnish.models import ModelSpec
from burnish.runs.export.gguf.families import architecture, unsupported
from burnish.templates.reply_parser import ReplyParser
from burnish.utils.secrets import redact_samples

log = logging.getLogger(__name__)

_SPACE = "\u2581"
_GPT2 = "gpt2"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
# llama.cpp has each pre-tokenizer built in, and the file names one.
_PRE_TOKENIZERS = {
    (_GPT2,): "gpt-2",
    ("digits", _GPT2): "smollm",
    (rf"{_CONTRACTIONS}{_WORDS}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}",): "llama-bpe",
    (rf"{_CONTRACTIONS}{_WORDS}\p{{L}}+|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}",): "qwen2",
    (
        rf"{_CONTRACTIONS}{_WORDS}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|"
        rf"{_BLANKS}",
    ): "qwen35",
    (
        rf"{_WORDS}{_UPPER}*{_LOWER}+|{_WORDS}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}",
    ): "tekken",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_QUESTION = [{"role": "user", "content": "?"}]


def tokenizer_settings(spec: ModelSpec) -> dict[str, Any]:
    """Return the file's settings, by their keys after `tokenizer.`."""
    tokenizer = spec.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    described = json.loads(backend.to_str()) if backend else {"model": {"type": "Python"}}
    if (kind := described["model"]["type"]) != "BPE":
        raise unsupported(f"its tokenizer is of the kind {kind}, and Burnish writes only BPE")
    tokens, types = _tokens(spec, described["model"])
    prompt = spec.template.render(_QUESTION, prompt=True) if spec.template else None
    bos = tokenizer.bos_token_id
    adds_bos = tokenizer("?").input_ids[0] == bos
    settings = {
        "tokens": tokens,
        "token_type": types,
        "bos_token_id": bos,
        "unknown_token_id": tokenizer.unk_token_id,
        # If llama.cpp adds one, it drops the template's. A chat without one must not get one.
        "add_bos_token": adds_bos and (prompt is None or prompt.startswith(tokenizer.bos_token)),
        "add_eos_token": False,
        **_merging(spec, described, tokens, prompt),
        **_stops(spec),
    }
    return {f"ggml.{k}": v for k, v in settings.items() if v is not None} | _templates(spec)


def _tokens(spec: ModelSpec, model: dict[str, Any]) -> tuple[list[str], list[int]]:
    """Return a text and a type for each row of the embedding."""
    texts = {index: text for text, index in model["vocab"].items()}
    types = {
        index: TokenType.BYTE
        if model["byte_fallback"] and _BYTE.fullmatch(text)
        else TokenType.NORMAL
        for index, text in texts.items()
    }
    # llama.cpp does not print control tokens, so its parsers would miss those of a tool call.
    hidden = ReplyParser(spec.tokenizer, spec.template).hidden | spec.tokens.stop_ids
    for index, token in spec.tokenizer.added_tokens_decoder.items():
        texts[index] = token.content
        if token.content.strip(_SPACE):  # Runs of spaces are reached by merges.
            types[index] = TokenType.CONTROL if index in hidden else TokenType.USER_DEFINED
    rows = range(spec.vocabulary)
    return (
        [texts.get(index, f"[PAD{index}]") for index in rows],
        [int(types.get(index, TokenType.UNUSED)) for index in rows],
    )


def _merging(
    spec: ModelSpec, described: dict[str, Any], tokens: list[str], prompt: str | None
) -> dict[str, Any]:
    model, steps = described["model"], _steps(described["pre_tokenizer"], "pretokenizers")
    merges = [" ".join(pair) for pair in model["merges"]]
    if not model["byte_fallback"]:
        if not (name := _PRE_TOKENIZERS.get(tuple(filter(None, map(_signature, steps))))):
            raise unsupported("Burnish does not know llama.cpp's name for its pre-tokenizer")
        return {"model": "gpt2", "pre": name, "merges": merges}
    if architecture(spec.config.get_text_config()) == "gemma4":
        return {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    # SentencePiece makes the merge whose result scores highest, so a score is a negative rank.
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(model["merges"])])}
    # llama.cpp adds the space after every special token too. Some tokenizers do that, and the
    # others never add one to a chat that begins with such a token.
    tokenizer = spec.tokenizer
    lead = next((t for t in tokenizer.get_added_vocab() if (prompt or "").startswith(t)), "")
    return {
        "model": "llama",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": _SPACE in "".join(tokenizer.tokenize(f"{lead}a")[bool(lead) :]),
    }


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return part.get(key, [part]) if part else []


def _signature(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return _GPT2 if splits else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            return pattern
    return step["type"]


def _stops(spec: ModelSpec) -> dict[str, Any]:
    """llama.cpp has three places for stop tokens. Templates print the first as `eos_token`."""
    first = [spec.tokenizer.eos_token_id, spec.template and spec.template.end_of_turn]
    stops = [*dict.fromkeys(t for t in (*first, *sorted(spec.tokens.stop_ids)) if t is not None)]
    if extra := spec.tokenizer.convert_ids_to_tokens(stops[3:]):
        log.warning("GGUF holds three stop tokens, so llama.cpp may not stop at %s.", extra)
    places = ("eos_token_id", "eot_token_id", "eom_token_id")
    return dict(zip(places, stops, strict=False)) | {"eos_token_ids": stops}  # Ollama reads all.


def _templates(spec: ModelSpec) -> dict[str, str]:
    """Set the trained arguments in the template, since llama.cpp would supply its own."""
    if not spec.template:
        return {}
    arguments = redact_samples(spec.template.arguments)
    start = "".join(f"{{%- set {name} = {value!r} %}}" for name, value in arguments.items())
    plain = spec.tokenizer.get_chat_template()
    for_tools = spec.tokenizer.get_chat_template(tools=[{}])
    templates = {"chat_template": plain}
    if for_tools != plain:
        templates["chat_template.tool_use"] = for_tools
    # A block would swallow a line break that follows it.
    return {key: f"{start}{{{{ '' }}}}{text}" if start else text for key, text in templates.items()}
