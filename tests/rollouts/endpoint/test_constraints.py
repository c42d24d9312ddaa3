"""Replies that are held to `tool_choice`, strict tools and formats, and what of them is trained."""

import json
from collections import Counter

import jsonschema
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.endpoints import ASK, CALL, ORDER, THOUGHT, logprob_of, tool

END = "<|im_end|>"
FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER, "strict": True}}
NAMED = {"type": "function", "function": {"name": "order"}}
SIZES = [{"size": "small"}, {"size": "medium"}]
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
XML = "<tool_call>\n<function=order>\n<parameter=size>\n%s\n</parameter>\n</function>\n</tool_call>"


def arguments(choice):
    return [json.loads(call.function.arguments) for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize("said", ["No.", "🙂", "", CALL % "large", CALL % "small"])
def test_of_a_named_call_only_the_reasoning_and_the_choice_of_value_are_trained(server, said):
    episode = server.episode(THOUGHT + said + END)
    (choice,) = episode.chat(tools=[tool(strict=True), tool("other")], tool_choice=NAMED).choices
    ((size,),) = (given.values() for given in arguments(choice))
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Hm", "tool_calls")
    assert episode.recorder.written.startswith(THOUGHT + CALL % size)
    assert episode.recorder.trained == THOUGHT + size[0]
    assert size == "small" or said != CALL % "small"


def test_a_pieced_response_has_each_tokens_logprob_routing_and_version(server):
    episode = server.episode(THOUGHT + "No." + END)
    episode.chat(response_format=FORMAT)
    recorder, (response,) = episode.recorder, episode.recorder.recorded
    for token, logprob, is_own in zip(
        response.tokens, response.logprobs, response.trained, strict=True
    ):
        assert logprob == logprob_of(token) or (not is_own and logprob == 0)
    (sequence,) = recorder.trajectory().sequences
    assert tuple(sequence.routing[:, 0, 0]) == sequence.tokens[:-1]
    versions = response.weight_versions
    assert versions == sorted(versions) and (versions[0], versions[-1]) == (
        1,
        len(recorder.requests),
    )
    assert len({request.seeds for request, _ in recorder.requests}) == len(recorder.requests) < 5


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>No.<|return|>"),
        ("qwen3", f"<think>\nHm{END}"),
        ("qwen3", f"<think>\nHm\n</think>🙂{END}"),
        ("qwen3_5_think", f"Hm\n</think>\n\nNo.{END}"),
        ("llama3_1", "No.<|eot_id|>"),
    ],
)
def test_every_form_of_reasoning_is_followed_by_a_valid_call_or_answer(server, model, said):
    episode, reasoning = server.episode(said, model=model), "Hm" if "Hm" in said else None
    (called,) = episode.chat(tools=[tool()], tool_choice=NAMED).choices
    (answered,) = episode.chat(response_format=FORMAT).choices
    assert arguments(called)[0] in SIZES and json.loads(answered.message.content) in SIZES
    assert called.message.content is None
    assert {getattr(c.message, "reasoning_content", None) for c in (called, answered)} == {
        reasoning
    }
    result = {"role": "tool", "tool_call_id": called.message.tool_calls[0].id, "content": "ok"}
    episode.chat(messages=[*ASK, called.message.model_dump(), result], tools=[tool()], max_tokens=1)
    assert episode.recorder.prompts[2].follows.response == episode.recorder.recorded[0]


@pytest.mark.parametrize(("model", "call"), [("qwen3", CALL), ("qwen3_coder", XML)])
def test_a_strict_tool_changes_only_a_call_that_breaks_its_schema(server, model, call):
    def run(size, **more):
        episode = server.episode(f"So.\n{call % size}{END}", model=model)
        (choice,) = episode.chat(tools=[tool(**more)], parallel_tool_calls=False).choices
        assert choice.message.content == "So."
        return arguments(choice), episode.recorder.trained

    assert run("smart") == ([{"size": "smart"}], f"So.\n{call % 'smart'}{END}")
    assert run("small", strict=True) == ([{"size": "small"}], f"So.\n{call % 'small'}{END}")
    (given,), trained = run("smart", strict=True)
    assert given in SIZES and trained == "So.\n" + given["size"][0]
    assert given == SIZES[0] or call == XML


def test_a_strict_tool_need_not_be_called_but_a_broken_call_is_mended(server):
    episode = server.episode("No." + END, (CALL % "small").replace("}}", "}") + END)
    asked = {"tools": [tool(strict=True)], "parallel_tool_calls": False}
    assert episode.chat(**asked).choices[0].message.content == "No."
    assert arguments(episode.chat(**asked).choices[0]) == [{"size": "small"}]


def test_a_stray_opening_of_a_call_does_not_keep_the_text_before_it(server):
    episode = server.episode("so " * 55 + "<tool_call>\nno" + END)
    asked = {"tools": [tool(strict=True)]}
    assert arguments(episode.chat(**asked, tool_choice=NAMED).choices[0])[0] in SIZES
    (choice,) = episode.chat(**asked, response_format=FORMAT).choices
    assert json.loads(choice.message.content) in SIZES


def test_without_parallel_calls_the_reply_ends_after_its_first(server):
    episode = server.episode(f"{CALL % 'small'}\n{CALL % 'medium'}{END}")
    assert arguments(episode.chat(tools=[tool()], tool_choice="required").choices[0]) == SIZES
    assert (
        arguments(episode.chat(tools=[tool()], parallel_tool_calls=False).choices[0]) == SIZES[:1]
    )
    assert "medium" not in episode.recorder.written


def test_a_valid_answer_stays_as_it_was_written_and_tools_may_come_before_it(server):
    pretty = '{\n  "size": "medium"\n}'
    episode = server.episode(CALL % "small" + END, pretty + END)
    asked = {"tools": [tool()], "response_format": FORMAT}
    assert arguments(episode.chat(**asked).choices[0]) == SIZES[:1]
    assert episode.chat(**asked).choices[0].message.content == pretty
    assert len(episode.recorder.requests) == 2


def test_json_mode_ends_an_object_that_the_model_would_go_on_after(server):
    episode = server.episode('{"a": [1, 2]} and so on' + END)
    (choice,) = episode.chat(response_format={"type": "json_object"}).choices
    assert (choice.message.content, choice.finish_reason) == ('{"a": [1, 2]}', "stop")


@pytest.mark.parametrize("limit", [1, 3, 12, 30])
def test_a_call_that_does_not_fit_ends_as_cut_off(server, limit):
    episode = server.episode(THOUGHT + "No." + END)
    reply = episode.chat(tools=[tool()], tool_choice="required", max_tokens=limit)
    assert (reply.choices[0].finish_reason, arguments(reply.choices[0])) == ("length", [])
    (response,) = episode.recorder.recorded
    assert len(response.tokens) == limit
    assert len(response.routing) == reply.usage.total_tokens - 1


def test_a_model_that_is_uniform_picks_uniformly_among_what_is_allowed(server):
    digit = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 2, 3, 4]}}}
    episode = server.episode("", calls=400, max_new_tokens=2)
    replies = [episode.chat(response_format=digit, n=100) for _ in range(4)]
    counts = Counter(choice.message.content for reply in replies for choice in reply.choices)
    assert all(70 < counts[digit] < 130 for digit in "1234")


_LEAVES = st.sampled_from(
    [
        {"type": "boolean"},
        {"enum": ["é", "a b", 7]},
        {"type": "string", "maxLength": 3},
        {"type": "integer", "minimum": -5, "maximum": 99},
    ]
)
_SCHEMAS = st.recursive(
    _LEAVES,
    lambda inner: (
        inner.map(lambda items: {"type": "array", "items": items, "maxItems": 2})
        | st.dictionaries(st.sampled_from("abc"), inner).map(
            lambda properties: ORDER | {"properties": properties, "required": [*properties][:1]}
        )
    ),
    max_leaves=4,
)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(_SCHEMAS, st.sampled_from(["", THOUGHT, "[tr", '{"a": ']))
def test_whatever_the_model_writes_the_answer_fits_its_schema(server, schema, said):
    answer_format = FORMAT | {"json_schema": FORMAT["json_schema"] | {"schema": schema}}
    (choice,) = server.episode(said).chat(response_format=answer_format).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), schema)


def test_a_strict_schema_that_no_grammar_can_express_is_refused(server):
    schema, episode = {"not": {"type": "null"}}, server.episode("{}" + END)
    loose = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
    assert episode.chat(response_format=loose).choices[0].message.content == "{}"
    for fields in (
        {"response_format": loose | {"json_schema": loose["json_schema"] | {"strict": True}}},
        {"tools": [tool(parameters=schema, strict=True)]},
    ):
        with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
            episode.chat(**fields)
