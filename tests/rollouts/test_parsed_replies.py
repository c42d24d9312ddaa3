"""Rewards, evaluation, environments and chat all get a sampled reply in its parts."""

import json
import sqlite3
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

import burnish
from burnish.cli.app import app
from tests.helpers.scripted_models import scripted_model
from tests.helpers.scripted_runs import (
    ASKED,
    CALL,
    FUNCTION,
    REASONED,
    TOOLS,
    caller,
    rl,
    written_call,
)
from tests.helpers.tool_calls import BUSY, BUSY_FAMILIES, BUSY_TOOLS, QUESTION, busy_model
from tests.helpers.training import write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", REASONED)
def test_rewards_get_the_answer_apart_from_reasoning_whose_markers_are_special_tokens(name):
    model = scripted_model("model", name, [(ASKED, REASONED[name].format("Lead?", "Mercury"))])
    samples = rl(model, [{"prompt": ASKED, "answer": "Mercury"}], reward=["exact", "format"])
    assert [sample["rewards"] for sample in samples] == [{"exact": 1, "format": 1}] * 2


@pytest.mark.parametrize("name", REASONED)
@pytest.mark.parametrize(("answer", "accuracy"), [(12, 1), (7, 0)])
def test_evaluation_grades_the_answer_and_not_a_discarded_one(name, answer, accuracy):
    text = REASONED[name].format(r"\boxed{7}? No.", "The answer is 12")
    model = scripted_model("model", name, [(ASKED, text)])
    rows = write_rows("rows.jsonl", [{"prompt": ASKED, "answer": answer}])
    task = {"name": "own", "data": rows, "reward": "math"}
    (result,) = burnish.evaluate(model, task).tasks.values()
    assert result.metrics["accuracy"].value == accuracy


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "mistral_medium_3_5", "qwen3_coder"])
def test_a_trl_reward_gets_tool_calls_outside_an_environment(name):
    seen = []

    def called(completions, **_):
        seen.extend(turn.get("tool_calls") for (turn,) in completions)
        return [1.0] * len(completions)

    row = {"prompt": [{"role": "user", "content": ASKED}], "tools": TOOLS}
    rl(caller(name), [row], reward=[called])
    assert [call["function"] for call in seen[-1]] == [CALL]


class Shop:
    tools = TOOLS

    def reset(self, messages, row, seed): ...

    def step(self, reply):
        return None, [call["function"] for call in reply.get("tool_calls", ())] == [CALL], True


@pytest.mark.parametrize(
    "name", ["gemma4_v5", "deepseekv4_1_flash", "olmo3_instruct", "lfm2_2_5", "inkling"]
)
def test_an_environment_gets_calls_that_are_not_written_in_json(name):
    samples = rl(caller(name), [{"prompt": ASKED}], environment={"name": Shop})
    assert [sample["reward"] for sample in samples] == [1, 1]


@pytest.mark.parametrize("name", BUSY_FAMILIES)
def test_an_environment_and_a_chat_get_reasoning_text_and_calls_as_they_were_written(name):
    model, replies = busy_model("model", name), []

    class Recorder(Shop):
        tools = BUSY_TOOLS

        def step(self, reply):
            replies.append(reply)
            return None, 1.0, True

    settings = {"environment": {"name": Recorder}, "sampling": {"max_new_tokens": 400}}
    rl(model, [{"prompt": [QUESTION]}], **settings)
    conversation = burnish.Conversation(model, tools=BUSY_TOOLS, temperature=0)
    assert "".join(piece.answer for piece in conversation.ask(QUESTION["content"])) == "So."
    assert [*replies, conversation.messages[-1]] == [BUSY] * 3


@pytest.mark.parametrize("name", ["gemma4_v5", "olmo3_instruct", "lfm2_2_5", "gptoss"])
def test_a_calls_result_reaches_the_model_as_its_template_writes_it(name):
    class Counting(Shop):
        def step(self, reply):
            return "340", reply["content"] == "Plenty", "tool_calls" not in reply

    call = {"id": "call00000", "type": "function", "function": CALL}
    chat = [
        {"role": "user", "content": ASKED},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "340", "name": CALL["name"], "tool_call_id": call["id"]},
    ]
    header = "<|channel|>final<|message|>" * (name == "gptoss")
    script = [(ASKED, written_call(name).rstrip()), (chat, f"{header}Plenty</s>")]
    model = scripted_model("model", name, script, tools=TOOLS)
    environment = {"name": Counting, "max_tokens": 500}
    assert [s["reward"] for s in rl(model, [{"prompt": ASKED}], environment=environment)] == [1, 1]


@pytest.mark.parametrize(
    ("name", "text", "reward"),
    [
        # A prompt in the style of R1-Zero teaches these tags to models with other markers.
        ("gemma4_v5", "<think>Lead?</think><answer>Mercury</answer><turn|>", 1),
        ("gptoss", REASONED["gptoss"].format("Lead?", "<think>Tin?</think>Mercury"), 1),
        ("qwen2_5", "Lead?</think>Mercury<|im_end|>", 1),
        # The reasoning never ends, so there is no answer.
        ("gptoss", "<|channel|>analysis<|message|>Mercury<|return|>", 0),
        ("mistral_medium_3_5", "[THINK]Mercury</s>", 0),
        ("qwen3_5_think", "Mercury<|im_end|>", 0),
    ],
)
def test_only_what_follows_the_reasoning_is_graded(name, text, reward):
    model = scripted_model("model", name, [(ASKED, text)])
    samples = rl(model, [{"prompt": ASKED, "answer": "Mercury"}], reward=["exact"])
    assert [sample["reward"] for sample in samples] == [reward] * 2


def test_an_environment_renders_with_the_rows_template_arguments():
    model = scripted_model("model", "qwen3", [(ASKED, "Tin<|im_end|>")], enable_thinking=False)

    class Listener(Shop):
        tools = None

        def step(self, reply):
            return None, reply["content"] == "Tin", True

    row = {"prompt": ASKED, "chat_template_kwargs": {"enable_thinking": False}}
    assert [s["reward"] for s in rl(model, [row], environment={"name": Listener})] == [1, 1]


def test_evaluation_renders_with_the_rows_template_arguments_and_tools():
    script = [(ASKED, "Tin<|im_end|>")]
    model = scripted_model("model", "qwen3", script, enable_thinking=False, tools=TOOLS)
    row = {"prompt": ASKED, "answer": "Tin", "chat_template_kwargs": {"enable_thinking": False}}
    rows = write_rows("rows.jsonl", [row | {"tools": TOOLS}])
    task = {"name": "own", "data": rows, "reward": "exact"}
    assert burnish.evaluate(model, task).tasks["own"].metrics["accuracy"].value == 1


class Ledger:
    """A connection to SQLite may be used only on the thread that opened it."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    @property
    def tools(self):
        return self.database.execute("select null").fetchone()[0]

    def reset(self, messages, row, seed):
        self.database.execute("create table turns (n)")

    def step(self, reply):
        self.database.execute("insert into turns values (1)")
        return None, 1.0, True

    def close(self):
        self.database.close()


class AsyncLedger(Ledger):
    async def step(self, reply):
        return Ledger.step(self, reply)


@pytest.mark.parametrize(("kind", "concurrency"), [(Ledger, 4), (AsyncLedger, 4), (AsyncLedger, 1)])
def test_an_episode_stays_on_one_thread(kind, concurrency, caplog):
    model = scripted_model("model", "qwen2_5", [(ASKED, "Tin<|im_end|>")])
    environment, before = {"name": kind, "concurrency": concurrency}, {*threading.enumerate()}
    method = {"name": "grpo", "group_size": 16}
    samples = rl(model, [{"prompt": ASKED}], environment=environment, method=method)
    assert {sample["reward"] for sample in samples} == {1} and "environment" not in caplog.text
    for thread in {*threading.enumerate()} - before:
        thread.join(1)
    assert len({*threading.enumerate()} - before) < 4


def shopkeeper():
    calls = [{"type": "function", "function": CALL}] * 2
    chat = [
        {"role": "user", "content": ASKED},
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        *({"role": "tool", "content": text} for text in ("340", "12")),
    ]
    call = f"\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
    script = [(ASKED, f"Wait.{call * 2}<|im_end|>"), (chat, "It is 352.<|im_end|>")]
    return scripted_model("model", "qwen2_5", script, tools=TOOLS)


def test_chat_prints_calls_and_takes_the_next_lines_as_their_results():
    Path("tools.json").write_text(json.dumps([FUNCTION], indent="\t"), "utf-8-sig")
    arguments = ["chat", shopkeeper(), "--tools", "tools.json", "--temperature", "0"]
    result = CliRunner().invoke(app, arguments, input=f"{ASKED}\n340\n12\n")
    assert result.stdout.splitlines() == ["Wait.", *[json.dumps(CALL)] * 2, "It is 352."]


def test_a_conversation_lists_the_calls_that_await_a_result():
    conversation = burnish.Conversation(shopkeeper(), tools=TOOLS, temperature=0)
    for text, pending, answer in ((ASKED, 2, "Wait."), ("340", 1, ""), ("12", 0, "It is 352.")):
        assert "".join(piece.answer for piece in conversation.ask(text)) == answer
        assert [call["function"] for call in conversation.pending_calls] == [CALL] * pending


@pytest.mark.parametrize(
    ("tools", "cause"),
    [(TOOLS, "writes no tool calls"), ("absent.json", "cannot be read"), ([{}], "needs a name")],
)
def test_tools_that_cannot_be_offered_are_refused(tools, cause):
    with pytest.raises(burnish.InputError, match=cause):
        burnish.Conversation(scripted_model("model", "smollm2"), tools=tools)
