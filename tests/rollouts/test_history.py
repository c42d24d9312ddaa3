import pytest
from burnish.rollouts.history import TokenHistory
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.data import Encoder, Prompt
from burnish.data.rows import BadRow
from burnish.rewards.environments.calculator import Calculator
from burnish.sampling import Response
from burnish.templates.template import CHATML
from tests.helpers import texts
from tests.helpers.real_templates import real

TOOLS = [{"type": "function", "function": Calculator.tools[0]}]
CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "6 * 7"}}</tool_call>'
OPENING = [{"role": "user", "content": "Begin."}]
FORGETFUL = texts.SIMPLE.replace("in messages", "in messages[-7:]")
ENCODERS = {name: real(name) for name in ("smollm2", "qwen3", "llama3_1", "gemma3", "gptoss")}
ENCODERS["forgetful"] = texts.encoder(FORGETFUL)


def history_of(encoder, tools=None):
    return TokenHistory(encoder, Prompt("", (), "", {}, "line 1"), OPENING, tools, 10**6)


def exchange(history, encoder, reply, observation, role="user"):
    stop = encoder.template.end_of_turn
    ids = (*encoder.tokenizer.encode(reply, add_special_tokens=False), stop)
    history.add_turn(Response(ids, (0.0,) * len(ids), "stop", 0))
    history.add_observation([{"role": role, "content": observation}], frozenset([stop]))


@settings(max_examples=30)
@given(
    st.sampled_from(sorted(ENCODERS)),
    st.lists(st.tuples(*[st.text("ab é", min_size=1).map("x{}.".format)] * 2), max_size=8),
)
def test_the_model_always_reads_what_the_template_writes_of_the_whole_chat(name, exchanges):
    encoder = ENCODERS[name]
    history = history_of(encoder)
    for reply, observation in exchanges:
        exchange(history, encoder, reply, observation)
        whole = encoder.template.render([*OPENING, *history.messages], prompt=True)
        assert encoder.tokenizer.decode(history.sequence.tokens) == whole


def test_a_template_that_rewrites_only_long_chats_is_noticed():
    history = history_of(encoder := ENCODERS["forgetful"])
    for _ in range(6):
        exchange(history, encoder, "Oak", "Sure?")
    sequences = history.trajectory("turns", None, 0).sequences
    assert [len(sequence.targets) for sequence in sequences] == [16, 4, 4]


def test_a_late_turn_tokenizes_no_more_than_an_early_one(monkeypatch):
    encoder, sizes, encode = texts.encoder("chatml"), [], Encoder.encode
    history = history_of(encoder, TOOLS)
    monkeypatch.setattr(
        Encoder,
        "encode",
        lambda *a, **k: sizes.extend(len(p.text) for p in a[1]) or encode(*a, **k),
    )
    for _ in range(20):
        exchange(history, encoder, CALL, "42", "tool")
    assert sizes == [sizes[0]] * 20
    assert len({call["id"] for m in history.messages for call in m.get("tool_calls", ())}) == 20


def test_a_call_that_the_template_leaves_out_is_refused_in_any_turn():
    calls = "message.tool_calls or []"
    encoder = texts.encoder(CHATML.replace(calls, f"({calls})[:2]"))
    history = history_of(encoder, TOOLS)
    exchange(history, encoder, CALL, "42", "tool")
    with pytest.raises(BadRow, match="leaves out a tool call"):
        exchange(history, encoder, CALL * 3, "42", "tool")
