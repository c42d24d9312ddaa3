"""Anthropic's Messages and OpenAI's Responses, each through its own SDK."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.helpers.endpoints import ASK, CALL, ORDER, THOUGHT, tool

END = "<|im_end|>"
SCRIPT = (f"{THOUGHT}So.\n{CALL % 'small'}\n{CALL % 'medium'}{END}", "Done." + END)
ANTHROPIC_TOOL = {"name": "order", "description": "Orders.", "input_schema": ORDER}
RESPONSES_TOOL = {"type": "function", "strict": True} | tool()["function"]


class Order(pydantic.BaseModel):
    size: Literal["small", "medium"]


def message(episode, stream=False, **fields):
    fields = {"model": "claude", "max_tokens": 999, "messages": ASK} | fields
    if not stream:
        return episode.anthropic.messages.create(**fields)
    with episode.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def response(episode, stream=False, **fields):
    fields = {"model": "gpt", "input": "Well?"} | fields
    if not stream:
        return episode.openai.responses.create(**fields)
    with episode.openai.responses.stream(**fields) as events:
        return events.get_final_response()


def assert_is_the_chat_of_the_script(episode):
    """The last prompt is what transformers makes of the same chat, in one trained sequence."""
    calls = [{"function": {"name": "order", "arguments": {"size": s}}} for s in ("small", "medium")]
    chat = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "reasoning_content": "Hm", "content": "So.", "tool_calls": calls},
        *({"role": "tool", "content": f"ok {size}"} for size in ("small", "medium")),
    ]
    recorder = episode.recorder
    expected = recorder.encoder.tokenizer.apply_chat_template(
        chat, [tool()], add_generation_prompt=True, tokenize=False
    )
    assert recorder.text(recorder.prompts[1].tokens) == expected
    assert len(recorder.trajectory().sequences) == 1


@pytest.mark.parametrize(("stream", "thinks"), [(False, False), (False, True), (True, True)])
def test_a_tool_loop_in_anthropics_form(server, stream, thinks):
    episode = server.episode(*SCRIPT)
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    asked = {"system": system, "tools": [ANTHROPIC_TOOL]}
    asked |= {"thinking": {"type": "enabled", "budget_tokens": 1024}} if thinks else {}
    first = message(episode, stream, **asked)
    *thinking, text, small, medium = first.content
    assert [block.thinking for block in thinking] == ["Hm"] * thinks
    assert (text.text, first.stop_reason, first.model) == ("So.", "tool_use", "claude")
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": f"ok {use.input['size']}"}
        for use in (small, medium)
    ]
    chat = [
        *ASK,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    counted = episode.anthropic.messages.count_tokens(model="claude", messages=chat, **asked)
    last = message(episode, stream, messages=chat, **asked)
    assert (last.content[0].text, last.stop_reason) == ("Done.", "end_turn")
    assert (
        counted.input_tokens == last.usage.input_tokens == len(episode.recorder.prompts[1].tokens)
    )
    assert last.usage.output_tokens == 6
    assert_is_the_chat_of_the_script(episode)


def test_anthropics_stops_limits_and_switches_act(server):
    episode = server.episode("one, two" + END)
    stopped = message(episode, stop_sequences=["x", ", t"], thinking={"type": "disabled"})
    assert (stopped.content[0].text, stopped.stop_reason) == ("one", "stop_sequence")
    assert stopped.stop_sequence == ", t"
    assert episode.recorder.prompts[0].text.endswith("</think>\n\n")
    assert message(episode, max_tokens=2).stop_reason == "max_tokens"
    for choice in (
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "order"},
    ):
        (use,) = message(episode, tools=[ANTHROPIC_TOOL], tool_choice=choice).content
        assert Order(**use.input)
    asked = {"model": "claude", "max_tokens": 99, "messages": ASK, "output_format": Order}
    assert isinstance(episode.anthropic.messages.parse(**asked).parsed_output, Order)


def test_messages_are_served_whether_or_not_the_base_url_has_its_version(server):
    episode = server.episode("Hi" + END)
    client = episode.anthropic.with_options(base_url=episode.url.removesuffix("/v1"))
    assert client.messages.create(model="m", max_tokens=9, messages=ASK).content[0].text == "Hi"
    assert [model.id for model in client.models.list()] == ["policy"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"messages": [*ASK, {"role": "assistant", "content": "{"}]}, "cannot be prefilled"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[0\].type"),
        ({"tool_choice": {"type": "tool", "name": "nothing"}}, "No tool is named"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "'document'"),
    ],
)
def test_a_refusal_has_anthropics_shape(server, fields, reason):
    with pytest.raises(anthropic.BadRequestError, match=reason) as refusal:
        message(server.episode(""), **fields)
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(("stream", "by_id"), [(False, False), (True, False), (False, True)])
def test_a_tool_loop_in_the_form_of_responses(server, stream, by_id):
    episode, asked = (
        server.episode(*SCRIPT),
        {"instructions": "Be brief.", "tools": [RESPONSES_TOOL]},
    )
    first = response(episode, stream, **asked)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hm", "So.")
    results = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": f"ok {json.loads(call.arguments)['size']}",
        }
        for call in calls
    ]
    earlier = [] if by_id else [*ASK, *first.output]
    asked |= {"previous_response_id": first.id} if by_id else {}
    last = response(episode, stream, input=earlier + results, **asked)
    assert (last.output_text, last.status, last.usage.output_tokens) == ("Done.", "completed", 6)
    assert_is_the_chat_of_the_script(episode)


def test_the_limits_and_constraints_of_responses_act(server):
    episode = server.episode("one, two" + END)
    cut = response(episode, max_output_tokens=3)
    assert (cut.output_text, cut.incomplete_details.reason) == ("one", "max_output_tokens")
    choice = {"type": "function", "name": "order"}
    (call,) = response(episode, tools=[RESPONSES_TOOL], tool_choice=choice).output
    assert Order.model_validate_json(call.arguments)
    parsed = episode.openai.responses.parse(model="gpt", input="Well?", text_format=Order)
    assert isinstance(parsed.output_parsed, Order)


def test_responses_refuses_what_only_openai_has(server):
    episode, other = server.episode(END), server.episode(END)
    for fields, param in (
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"previous_response_id": response(other).id}, "previous_response_id"),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            response(episode, **fields)
        assert refusal.value.param == param
