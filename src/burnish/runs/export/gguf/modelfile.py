"""Write an Ollama Modelfile. Ollama runs Go templates, so one is derived from rendered chats."""

import json
import logging
import re
from typing import NamedTuple

from burnish.models import ModelSpec
from burnish.templates import ChatTemplate, ChatTemplateError
from burnish.utils.secrets import redact_samples

log = logging.getLogger(__name__)

_QUOTES = '"""'  # The format cannot escape them.
_TEXT = re.compile("\ue000\\d\ue000")


class _Frames(NamedTuple):
    """What a template writes around the messages' texts."""

    start: str  # This leads to the first question, without a system prompt.
    around_system: list[str]  # These do with one.
    before_answer: str
    before_question: str
    prompt: str  # This follows the last question.


def modelfile(spec: ModelSpec, file: str, adds_bos: bool) -> str:
    lines = [f"FROM ./{file}"]
    if spec.template:
        if frames := _frames(spec.template, spec.tokenizer.bos_token if adds_bos else ""):
            lines.append(f"TEMPLATE {_QUOTES}{_go_template(frames)}{_QUOTES}")
        else:
            log.warning("The chat template cannot be written for Ollama. Add a TEMPLATE yourself.")
    if system := redact_samples(spec.tokens.prompting.system_prompt):
        if _QUOTES in system:
            log.warning("A Modelfile cannot hold the %s in the system prompt. Send it.", _QUOTES)
        else:
            lines.append(f"SYSTEM {_QUOTES}{system}{_QUOTES}")
    stops = (spec.tokenizer.decode([token]) for token in sorted(spec.tokens.stop_ids))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\n]+', stop)]
    return "\n".join(lines) + "\n"


def _frames(template: ChatTemplate, added: str) -> _Frames | None:
    """Return None unless every chat is its texts in order, in the same frames."""

    def split(*roles: str) -> list[str]:
        texts = [f"\ue000{number}\ue000" for number in range(len(roles))]
        chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        text = redact_samples(template.render(chat, prompt=True))
        if _TEXT.findall(text) != texts:
            raise ChatTemplateError("the chat template moves or drops a message")
        return _TEXT.split(text.removeprefix(added))

    try:
        start, before_answer, before_question, *rest = split(*["user", "assistant"] * 2, "user")
        prompt = split("user")[-1]
    except ChatTemplateError:
        return None
    if rest != [before_answer, before_question, prompt]:
        return None
    try:
        around_system = split("system", "user")[:2]
    except ChatTemplateError:  # It has no system role, so the text opens the first question.
        around_system = [start, "\n\n"]
    return _Frames(start, around_system, before_answer, before_question, prompt)


def _go_template(frames: _Frames) -> str:
    def literal(text: str) -> str:
        return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""

    before, after = map(literal, frames.around_system)
    is_last = "eq (len (slice $.Messages $i)) 1"
    return (
        f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}"
        f"{{{{ else }}}}{literal(frames.start)}{{{{ end }}}}\n"
        "{{- range $i, $_ := .Messages }}\n"
        '{{- if eq .Role "user" }}{{ .Content }}\n'
        f"{{{{- if {is_last} }}}}{literal(frames.prompt)}"
        f"{{{{ else }}}}{literal(frames.before_answer)}{{{{ end }}}}\n"
        '{{- else if eq .Role "assistant" }}{{ .Content }}\n'
        f"{{{{- if not ({is_last}) }}}}{literal(frames.before_question)}{{{{ end }}}}\n"
        "{{- end }}{{ end }}"
    )
