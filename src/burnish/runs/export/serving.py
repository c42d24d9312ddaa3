"""Choose the options with which vLLM reads a model's tool calls and reasoning."""

import json
import re

from burnish.models import ModelSpec
from burnish.templates import ChatTemplate, ChatTemplateError
from burnish.templates.reply_parser import ReplyParser
from burnish.templates.tool_calls import PROBE_NAME, QUESTION
from burnish.utils.secrets import redact_samples

# Each pattern finds its parser's syntax in a call that the template wrote.
_TOOL_PARSERS = {
    "hermes": r'<tool_call>\s*\{"name"',
    "qwen3_coder": r"<tool_call>\s*<function=",
    "glm45": rf"<tool_call>{PROBE_NAME}\n<arg_key>",
    "glm47": rf"<tool_call>{PROBE_NAME}<arg_key>",
    "llama3_json": rf'^\s*\{{"name": "{PROBE_NAME}", "parameters"',
    "kimi_k2": r"<\|tool_call_begin\|>",
    "mistral": r"\[TOOL_CALLS\]",
    "gemma4": r"<\|tool_call>call:",
    "lfm2": r"<\|tool_call_start\|>\[",
    "olmo3": rf"<function_calls>{PROBE_NAME}\(",
    "deepseek_v3": r"call.begin.>function",
    "deepseek_v31": rf"call.begin.>{PROBE_NAME}",
    "deepseek_v41": r"DSML. calls>",
    "openai": r"to=functions\.",
}
_REASONING_PARSERS = {
    "hermes": "qwen3",
    "qwen3_coder": "qwen3",
    "deepseek_v31": "deepseek_v3",
    "openai": "openai_gptoss",
    **{name: name for name in ("glm45", "glm47", "kimi_k2", "gemma4", "olmo3", "deepseek_v41")},
}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM accepts only these limits.


def vllm_options(spec: ModelSpec, as_adapter: bool) -> list[str]:
    options = []
    if as_adapter and (lora := spec.settings.lora):
        rank = next((limit for limit in _LORA_RANKS if limit >= lora.rank), lora.rank)
        options += ["--max-lora-rank", str(rank)]
    if not (template := spec.template):
        return options
    parser = ReplyParser(spec.tokenizer, template)
    call = "" if parser.tool_call_error else parser.calls.probe
    tools = next((name for name, sign in _TOOL_PARSERS.items() if re.search(sign, call)), "")
    if tools:
        options += ["--enable-auto-tool-choice", "--tool-call-parser", tools]
    if _may_reason(template):
        common = "deepseek_r1" if template.markers.after_reasoning == "</think>" else None
        if reasoning := _REASONING_PARSERS.get(tools, common):
            options += ["--reasoning-parser", reasoning]
    if arguments := redact_samples(template.arguments):
        options += ["--default-chat-template-kwargs", json.dumps(arguments, default=str)]
    return options


def _may_reason(template: ChatTemplate) -> bool:
    """A parser would take the whole answer of a model that never reasons for reasoning."""
    try:
        markers, prompt = template.markers, template.render([QUESTION], prompt=True)
    except ChatTemplateError:
        return False
    has_switch = template.reads("enable_thinking") or template.reads("reasoning_effort")
    return has_switch or markers.is_open(prompt) or markers.is_closed(prompt)
