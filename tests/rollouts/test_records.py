"""What a run records of an agent's episodes, as the report and a replay read it."""

from dataclasses import replace
from pathlib import Path

import pytest

import burnish
from burnish.data import Prompt
from burnish.rollouts import metrics
from burnish.rollouts.trajectory import Trajectory
from tests.helpers.agents import AGENTS
from tests.helpers.episodes import SYSTEM, exchange
from tests.helpers.report_page import Page
from tests.helpers.training import lines

AGENT = """
def forks_or_fails(row, base_url, api_key):
    share = forks(row, base_url, api_key)
    return {"share": share / (row["prompt"] not in ("row 1", "new 4"))}

def size(completions, **_):
    return [len(turns[-1]["content"]) for turns in completions]
"""


def test_branches_are_written_from_their_forks_and_their_calls_are_counted_once():
    asked, task = ({"role": "user", "content": text} for text in ("ask", "help"))
    first, wrong, helped, retried = (
        exchange(sql, result, id=sql)
        for sql, result in [("a", "1"), ("b", "Error: no"), ("c", "2"), ("d", "3")]
    )
    shortened = [wrong[0], wrong[1] | {"content": "Error"}]
    main = [SYSTEM, asked, *first, *shortened]
    others = [[SYSTEM, asked, *first, *wrong], [task, *helped], [task, *helped, *retried]]
    episode = Trajectory(Prompt("ask", (), None, {}, ""), (), (), "", "stop")
    episode = replace(episode, opening=main[:2], messages=main[2:], branches=others)
    fields = metrics.conversation_fields(episode)
    chats = [fields["opening"] + fields["messages"]]
    for branch in fields["branches"]:
        chats.append(chats[branch["parent"]][: branch["shared"]] + branch["messages"])
    assert chats == [main, *others]
    assert [len(branch["messages"]) for branch in fields["branches"]] == [1, 3, 2]
    assert (metrics._count_calls(episode), metrics._count_errors(episode)) == (4, 1)


@pytest.mark.slow
def test_an_agents_run_is_reported_and_replayed(recipe, game):
    Path("agent.py").write_text(AGENTS + AGENT)
    settings = [*game[:1], "agent=agent.py:forks_or_fails", "reward=agent.py:size", "train.steps=1"]
    burnish.train(recipe, [*settings, "data.shuffle=false", "data.eval=test.jsonl"])
    burnish.evaluate("run", "held_out")
    samples, page = lines("run/samples.jsonl"), Page(burnish.report("run", weights=False))
    assert [s["answer"] for s in samples] == [*"00001111"] and "opening" not in samples[0]
    assert {"Chart: reward_share", "Chart: Episodes whose agent failed"} <= {*page.values("alt")}
    trained = page.data("episodes")[0]["episodes"]
    evaluated = [card["episodes"][0] for card in page.data("samples")[0]["cards"]]
    for good, bad in [(trained[0], trained[4]), (evaluated[0], evaluated[4])]:
        assert [name for name, _ in good["rewards"]] == ["size", "share"] and not good["failures"]
        assert [message["role"] for message in good["messages"]] == [
            "assistant",
            "user",
            "assistant",
        ]
        assert [branch["shared"] for branch in good["branches"]] == [1, 0]
        assert bad["outcomes"] == ["failed"] and "ZeroDivisionError" in bad["failures"][0]
    results = list(burnish.replay("run"))
    assert [r["reward"] for r in results[:4]] == pytest.approx([s["reward"] for s in samples[:4]])
    assert [result["skipped"] for result in results[4:]] == ["the episode failed"] * 4
