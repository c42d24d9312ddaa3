"""Tool calls parse back exactly in every form, and a malformed one is only text."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.rollouts.call_tree import CallTree
from burnish.sampling import Response
from tests.helpers.tool_calls import (
    FORMS,
    NAMES,
    ONE_CALL,
    QUESTION,
    calling,
    encoder_of,
    functions_of,
    written,
)

AWKWARD = [
    {},
    {"empty": "", "padded": "  x \n", "lines": "\n\ny\r\n\n"},
    {"quotes": 'it\'s "q"', "quote": "'", "quoted": '"x"', "base64": "eA==", "sad": ":("},
    {"path": "c:\\new\\", "escapes": "\\u00e9\\x\t", "wide": "é😀\u2028\x00"},
    {"code": "f(x='a', y=\"b\")\nprint('z')\nprint(\"z\")\n", "list": "[g('a'), 1]"},
    {"word": "true", "array": "[1]", "nothing": "null", "digits": "1.0"},
    {"a": None, "b": False, "c": 1e-7, "d": 10**20, "e": [], "f": {}, "g": 1.0},
    {"rows": [{"k": None, "t": True, "s": 'it\'s "q"\n\\ \x1b é\u200b😀\U000e0001'}, [[]]]},
    {"map": {"x y": {"z:": [1, "2"]}, "12:30": 1, "http://a/b?c=d": "e:f", "1": 2}},
    {"a-b": 1, "from": 2, "é": 3, "a.b": 4, "name": "n", "arguments": {"name": "z"}},
    {"thought": "<think>x</think>y", "html": '<div>a</div> & <b x="1">'},
]


def parsed(name, message, tools):
    encoder = encoder_of(name)
    prompt, reply = written(encoder, message)
    return encoder.parser.parse_tokens(prompt, reply[:-1], tools)


def assert_parses_back(name, *arguments):
    is_parallel = encoder_of(name).parser.parallel_calls
    message, tools = calling(*(arguments if is_parallel else arguments[:1]))
    reply = parsed(name, message, tools)
    assert functions_of(reply.message) == functions_of(message)
    assert not reply.content.strip() and not reply.reasoning and not reply.has_malformed_call


@pytest.mark.parametrize("name", FORMS)
def test_awkward_arguments_parse_back(name):
    assert encoder_of(name).parser.parallel_calls == (name not in ONE_CALL)
    for arguments in AWKWARD:
        assert_parses_back(name, arguments, {"last": "1"}, arguments)


@pytest.mark.slow
def test_every_template_that_writes_calls_has_them_read():
    errors = {name: encoder_of(name).parser.tool_call_error for name in NAMES}
    assert {*errors.values()} == {None, "the chat template writes no tool calls"}
    for name in (name for name, error in errors.items() if not error):
        assert_parses_back(name, *[{k: v for each in AWKWARD for k, v in each.items()}] * 2)


def values(texts):
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    keys = st.from_regex(r"[a-zé_][a-z1_.-]{0,3}", fullmatch=True)
    nested = st.recursive(
        st.none() | st.booleans() | numbers | texts,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=6,
    )
    return st.dictionaries(keys, nested, max_size=4)


TEXTS = st.text("ab1 \n\t\\'\"{}[](),:=/é\x1b😀", max_size=12)
# These write a string between quotes and escape nothing, so its own quotes can be ambiguous.
UNESCAPED = {"lfm2_2_5": "'", "lfm2_2_5_vl_v2": '"'}


@settings(max_examples=400)
@given(st.sampled_from(FORMS), st.data())
def test_any_arguments_parse_back(name, data):
    arguments = data.draw(
        values(TEXTS.map(lambda text: text.replace(UNESCAPED.get(name, "?"), "")))
    )
    assert_parses_back(name, arguments, arguments)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm5", "deepseekv4_1_flash", "gemma4"])
def test_a_string_may_hold_the_tags_that_close_a_call(name):
    tags = re.findall(r"</[^>]+>|<tool_call\|>", encoder_of(name).parser.calls.probe)
    assert_parses_back(name, {"text": " and ".join([*sorted({*tags} - {"</s>"}), "so on"]), "n": 1})


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, "all"]}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "7", "7"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"$ref": "#/$defs/Loop"}, "7", 7),
        ({"$ref": "https://example.invalid/a"}, "7", 7),
        ({"type": 3, "anyOf": 4}, "7", 7),
    ],
)
def test_the_tools_schema_says_whether_a_bare_value_is_a_string(schema, text, value):
    message, tools = calling({"a": text})
    named = {"Code": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}]}}
    tools[0]["function"]["parameters"] = {"properties": {"a": schema}, "$defs": named}
    assert functions_of(parsed("glm5", message, tools).message) == functions_of(
        calling({"a": value})[0]
    )


_LFM = "<|tool_call_start|>{}<|tool_call_end|>"
_HERMES = '<tool_call>{{"name": "f", "arguments": {{"a": {}}}}}</tool_call>'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("qwen3", _HERMES.format(v)) for v in ("NaN", "1e999", '"\\ud800"', "9" * 5000)),
        *(("qwen3", _HERMES.format("[" * depth + "]" * depth)) for depth in (100, 10**4)),
        ("lfm2_2_5", _LFM.format("[f(a=__import__('os').getpid())]")),
        ("lfm2_2_5", _LFM.format("[f(a=1 + 1)]")),
        ("lfm2_2_5", _LFM.format("[f(1)]")),
        ("lfm2_2_5", _LFM.format("no call")),
        ("lfm2_2_5_v3", _LFM.format("[f(a='\\U00110000')]")),
        ("olmo3_instruct", "<function_calls>f(a=1)\ng(b=</function_calls>"),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "f", "arguments": {}}, {"name": '),
        ("gemma4", "<|tool_call>f{a:1}<tool_call|>"),
        ("qwen3_coder", "<function=f><parameter=a>1<parameter=b>2</parameter></function>"),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_is_text(name, text):
    reply = encoder_of(name).parser.parse("", text, calling({})[1])
    assert reply.has_malformed_call and not reply.tool_calls


def test_a_string_in_quotes_that_the_template_does_not_use_has_escapes():
    reply = encoder_of("lfm2_2_5").parser.parse("", _LFM.format('[f(a="x\\ny")]'))
    assert reply.tool_calls[0]["function"]["arguments"] == {"a": "x\ny"}


def test_kimis_calls_are_named_in_their_ids_and_so_are_their_results():
    first, second = calling({}, {}, name="add")[0], calling({}, name="sub")[0]
    results = [{"role": "tool", "content": "1", "tool_call_id": f"call0000{n}"} for n in (1, 0)]
    chat = [QUESTION, first, *results, second, {"role": "tool", "content": "2"}]
    ids = re.findall(r"functions\.(\w+:\d)", encoder_of("kimi").template.render(chat))
    assert ids == ["add:0", "add:1", "add:1", "add:0", "sub:2", "sub:2"]


def exchange(name, tokens, tools):
    """Take the tokens as a turn of an episode, and answer it as an environment would."""
    encoder = encoder_of(name)
    tree = CallTree(encoder, frozenset(tokens[-1:]), 10**6)
    prompt = tree.chat_prompt([QUESTION], tools, (), {})
    parsed = encoder.parser.parse_turn(*encoder.parser.texts(prompt.tokens, tokens[:-1]), tools, 0)
    tree.add(prompt, Response(tuple(tokens), (0.0,) * len(tokens), "stop", 0), parsed, whole=True)
    reply = parsed.message
    results = [
        {"role": "tool", "content": "ok", "name": c["function"]["name"], "tool_call_id": c["id"]}
        for c in reply.get("tool_calls", ())
    ]
    tree.chat_prompt([QUESTION, reply, *(results or [QUESTION])], tools, (), {})
    return reply


@settings(max_examples=400)
@given(st.sampled_from(FORMS), st.data())
def test_an_episode_goes_on_after_any_damage_to_a_call(name, data):
    encoder, arguments = encoder_of(name), {"a": "x", "b": [1, {"c": None}]}
    message, tools = calling(*[arguments] * (1 if name in ONE_CALL else 2))
    *tokens, stop = written(encoder, message)[1]
    cuts = st.integers(0, len(tokens)) | st.sampled_from([0, 1, len(tokens)])
    spans = data.draw(st.lists(st.tuples(cuts, cuts), max_size=3))
    reply = exchange(name, [*(t for a, b in spans for t in tokens[a:b]), stop], tools)
    json.dumps(reply, allow_nan=False, ensure_ascii=False).encode()


def test_two_calls_stay_text_in_a_chat_whose_template_can_write_only_one():
    message, tools = calling({"a": 1})
    *tokens, stop = written(encoder_of("llama3_1"), message)[1]
    reply = exchange("llama3_1", [*tokens, *tokens, stop], tools)
    assert reply["content"].count("parameters") == 2 and "tool_calls" not in reply
