"""Functions as tools, and environment classes of both protocols."""

import asyncio
import gc
import signal
import sqlite3
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from burnish.config import load_recipe
from burnish.config.resume import changes_on_resume
from burnish.rewards.environments import dispatch
from burnish.utils.calls import CallError
from burnish.utils.errors import InputError
from tests.helpers import vision
from tests.helpers.job_servers import GRPO
from tests.helpers.tool_episodes import calling, episode_in, play, runner_of, saying


def divide(a: float, b: float = 1) -> float:
    """Divide two numbers.

    Args:
        a: The numerator.
        b: The denominator.
    """
    return a / b


@dataclass
class Point:
    x: int
    y: int


async def walk(to: Point, schema: Literal["fast", "slow"] = "slow", note=print):
    return {"sum": to.x + to.y, "pace": schema}


def nap(seconds: float) -> str:
    time.sleep(seconds)
    return threading.current_thread().name


async def doze(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "awake"


class Shop:
    """As TRL has them."""

    made = 0

    def __init__(self, price=2):
        type(self).made += 1
        self.price = price

    def reset(self, budget=5, **row):
        self.left, self.row = budget, row
        return f" You have {budget}."

    @property
    def broke(self):
        raise AssertionError("a property is no tool")

    def step(self, count: int) -> str:
        """Buy.

        Args:
            count: How many.
        """
        self.left -= count * self.price
        return f"{self.left} left"

    async def get_reward(self):
        return {"thrift": self.left, "unknown": None}


class Game:
    tools = ({"name": "move", "parameters": {}},)

    def __init__(self):
        self.tools = list(self.tools)

    def reset(self, messages, row, seed): ...

    def step(self, reply):
        names = [call["function"]["name"] for call in reply.get("tool_calls", ())]
        return [f"moved {names}"], {"moves": len(names), "turns": 1}, not names


def test_a_documented_function_has_the_schema_that_trl_shows():
    assert play([], tools=[divide]).episode.tools == [get_json_schema(divide)]


def test_a_function_without_a_docstring_is_described_and_given_the_types_that_it_names():
    played = play([calling(("walk", {"to": {"x": 1, "y": 2}}), ("walk", {"to": 3}))], tools=[walk])
    parameters = played.episode.tools[0]["function"]["parameters"]
    assert parameters["required"] == ["to"]
    assert parameters["properties"]["schema"] == {"enum": ["fast", "slow"], "type": "string"}
    assert played.texts[0] == "{'sum': 3, 'pace': 'slow'}"
    assert played.texts[1].startswith("{'error': 'to: Input should be")


def test_a_partial_function_hides_the_arguments_that_it_was_given():
    played = play([calling(("divide", {"a": 6}))], tools=[partial(divide, b=4)])
    (schema,) = played.episode.tools
    assert schema["function"]["parameters"]["properties"] == {
        "a": {"description": "The numerator.", "type": "number"}
    }
    assert played.texts == ["1.5"]


def test_errors_go_back_to_the_model_in_trls_words_and_are_counted(caplog):
    calls = [("divide", {"a": 1, "b": 0}), ("add", {}), ("divide", {"c": 1}), ("divide", {"a": 3})]
    played = play([calling(*calls), saying("Done.")], tools=[divide])
    assert played.texts == [
        "{'error': 'division by zero'}",
        "{'error': 'Tool add not found.'}",
        "{'error': \"divide() got an unexpected keyword argument 'c'\"}",
        "3.0",
    ]
    assert [m["tool_call_id"] for m in played.steps[0].messages] == [f"call{n}" for n in range(4)]
    assert [step.done for step in played.steps] == [False, True]
    assert (played.episode.tool_errors, played.rewards) == (3, {})
    assert caplog.text.count("the tool divide raised ZeroDivisionError at") == 1


@pytest.mark.parametrize(("tool", "concurrency"), [(nap, "auto"), (nap, 2), (doze, "auto")])
def test_a_tool_that_runs_out_of_time_is_an_error_and_the_episode_goes_on(tool, concurrency):
    name = tool.__name__
    replies = [calling((name, {"seconds": 5})), calling((name, {"seconds": 0}))]
    late, prompt = play(replies, tools=[tool], timeout=0.3, concurrency=concurrency).texts
    assert late == f"{{'error': 'Tool {name} gave no result in 0.3 seconds.'}}"
    assert "error" not in prompt


def test_by_default_plain_code_may_use_signals_and_a_modules_connection():
    database = sqlite3.connect(":memory:")

    def query(sql: str):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return database.execute(sql).fetchall()

    assert play([calling(("query", {"sql": "select 1"}))], tools=[query]).texts == ["[(1,)]"]
    database.close()


@pytest.mark.parametrize(("concurrency", "most"), [("auto", 12), (3, 3)])
def test_async_tools_run_at_once_within_the_concurrency(concurrency, most):
    running, peak = set(), []

    async def hold(key: int):
        running.add(key)
        await asyncio.sleep(0.2)
        peak.append(len(running))
        running.remove(key)

    async def play_all(runner):
        replies = ([calling(("hold", {"key": key}))] for key in range(12))
        await asyncio.gather(*(episode_in(runner, each) for each in replies))

    with runner_of(tools=[hold], concurrency=concurrency) as runner:
        assert not runner.uses_main_thread
        asyncio.run(play_all(runner))
    assert max(peak) == most


@pytest.mark.parametrize(("concurrency", "hints"), [("auto", 1), (1, 0)])
def test_synchronous_calls_that_hold_a_run_up_get_one_hint(monkeypatch, caplog, concurrency, hints):
    monkeypatch.setattr(dispatch, "_HINT_SECONDS", 0.1)
    play([calling(("nap", {"seconds": 0.08}))] * 4, tools=[nap], concurrency=concurrency)
    assert caplog.text.count("environment.concurrency=32") == hints


def test_the_tools_of_one_file_share_its_globals(tmp_path):
    file = tmp_path / "notes.py"
    file.write_text("NOTES = []\ndef put(text: str): NOTES.append(text)\ndef get(): return NOTES")
    replies = [calling(("put", {"text": "milk"}), ("get", {}))]
    assert play(replies, tools=[f"{file}:put", f"{file}:get"]).texts == ["None", "['milk']"]


def test_a_trl_class_gets_the_row_and_its_public_methods_are_tools():
    replies = [calling(("step", {"count": 2}), ("divide", {"a": 1, "b": 2})), saying("Done.")]
    played = play(replies, row={"budget": 9, "x": 1}, name=Shop, args={"price": 3}, tools=[divide])
    episode = played.episode
    assert episode.messages == [{"role": "user", "content": "Go. You have 9."}]
    assert episode.tools == [get_json_schema(divide), get_json_schema(Shop().step)]
    assert (played.texts, played.rewards) == (["3 left", "0.5"], {"thrift": 3.0})
    assert (episode.instance.row, episode.max_turns) == ({"x": 1}, None)


@pytest.mark.parametrize("concurrency", ["auto", 4])
def test_instances_are_used_again_on_their_own_threads_as_trl_reuses_them(concurrency):
    class Ledger(Shop):
        made = 0

        def __init__(self):
            super().__init__()
            self._database = sqlite3.connect(":memory:")

        def reset(self, **row):
            self.left = self._database.execute("select 7").fetchone()[0]

    with runner_of(name=Ledger, concurrency=concurrency) as runner:
        rewards = [asyncio.run(episode_in(runner, [])).rewards for _ in range(3)]
    assert (rewards, Ledger.made) == ([{"thrift": 7}] * 3, 1)


def test_close_is_a_tool_only_where_trl_would_take_it_for_one():
    class Tickets(Shop):
        def close(self):
            """Close the ticket."""

    class Files(Shop):
        def close(self):
            self.is_closed = True

    def names(played):
        return [tool["function"]["name"] for tool in played.episode.tools]

    assert names(play([], name=Tickets)) == ["close", "step"]
    assert names(played := play([], name=Files)) == ["step"] and played.episode.instance.is_closed


def test_a_row_chooses_among_several_classes():
    classes = {"shop": lambda: Shop(), "game": Game}
    shop = play([], row={"environment": "shop", "x": 1}, name=classes).episode.instance
    assert shop.row == {"x": 1}
    assert type(play([], row={"environment": "game"}, name=classes).episode.instance) is Game
    with pytest.raises(InputError, match=r"line 1: its 'environment' column .* mean 'shop'"):
        play([], row={"environment": "shp"}, name=classes)


def test_tools_beside_a_class_with_step_keep_the_order_of_the_calls():
    replies = [calling(("move", {}), ("divide", {"a": 2})), calling(("jump", {})), saying("End.")]
    played = play(replies, name=Game, tools=[divide])
    assert played.texts == ["moved ['move']", "2.0", "{'error': 'Tool jump not found.'}"]
    assert (played.rewards, played.episode.max_turns) == ({"moves": 1, "turns": 2}, 4)


def test_reset_supplies_the_opening_of_a_row_without_a_prompt():
    system = {"role": "system", "content": "Be brief."}
    user = {"role": "user", "content": " You have 5."}
    assert play([], "", name=Shop).episode.messages == [user]
    assert play([], [system, user | {"content": ""}], name=Shop).episode.messages == [system, user]
    with pytest.raises(CallError, match="no opening, and the row has no prompt"):
        play([], "", name=Game)


@pytest.mark.parametrize("reward", ["high", {"a": "high"}, float("nan"), {"a": float("inf")}])
def test_a_reward_that_is_no_finite_number_costs_the_episode(reward):
    class Odd(Shop):
        def get_reward(self):
            return reward

    with pytest.raises(CallError, match=r"returned something unusable: .*reward"):
        play([], name=Odd)


def test_images_outlast_the_files_that_they_came_from_and_are_deleted_when_unused(tmp_path):
    def shoot(seed: int):
        vision.noise(seed).save(path := tmp_path / "screen.png")
        return [{"type": "text", "text": "An <image>: "}, {"type": "image", "image": str(path)}]

    def draw():
        return vision.noise(3)

    calls = ("shoot", {"seed": 1}), ("shoot", {"seed": 2}), ("draw", {})
    played = play([calling(*calls)], tools=[shoot, draw])
    assert played.texts == ["An <image >: <image>"] * 2 + ["<image>"]
    pixels = [image.open().tobytes() for image in played.steps[0].images]
    assert pixels == [vision.noise(seed).tobytes() for seed in (1, 2, 3)]
    files = [Path(image.path) for image in played.steps[0].images]
    del played
    gc.collect()
    assert not any(map(Path.exists, files))


def unfit(lock: threading.Thread): ...


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [divide, divide]}, "two tools have the name 'divide'"),
        ({"tools": [Shop]}, "Shop is a class. Give it as the name"),
        ({"tools": ["search"]}, "Write it as file.py:name"),
        ({"tools": [unfit]}, "the tool unfit cannot be described in JSON"),
        ({"name": lambda: divide}, "needs a method reset.* goes in environment.tools"),
        ({"tools": [{"mcp": ["no-such-program"]}]}, "no program 'no-such-program'"),
    ],
)
def test_what_cannot_be_a_tool_or_a_class_is_explained(settings, message):
    with pytest.raises(InputError, match=message):
        play([], **settings)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"max_turns": 2}, "a name, or tools"),
        ({"tools": "a.py:f", "args": {"x": 1}}, "Tools take none"),
        ({"name": "a.py:B", "action_field": "text"}, "for an OpenEnv server"),
        ({"tools": [{"mcp": "python server.py"}]}, r"a list such as \[python, server.py\]"),
        ({"tools": [{"mcp": ["server"], "headers": {"a": "b"}}]}, "headers are for a URL"),
        ({"tools": [{"mcp": ["server"], "share": True}]}, "environment.tools.shared"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(section, message):
    with pytest.raises(InputError, match=message):
        load_recipe(GRPO | {"environment": section})


def test_a_run_that_stored_the_old_defaults_resumes():
    def stored(**section):
        recipe = load_recipe(GRPO | {"environment": {"name": "game.py:Guess", **section}})
        return recipe.model_dump(mode="json")

    def allowed(old, new):
        return [change.allowed(False) for change in changes_on_resume(old, new, ())]

    assert allowed(stored(max_turns=4, concurrency=1), stored()) == [True, True]
    assert (
        allowed(stored(max_turns=5), stored()) == allowed(stored(), stored(max_turns=5)) == [False]
    )
