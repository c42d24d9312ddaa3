"""The data, the tool and the loop of examples/sql_agent. test_guides.py also trains it."""

import json
import re
import runpy
import shutil
import subprocess
import sys

import httpx2
import pytest

from tests.helpers import manual
from tests.helpers.training import lines

EXAMPLE = manual.ROOT / "examples" / "sql_agent"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sql_agent")
    for path in EXAMPLE.glob("*.py"):
        shutil.copy(path, folder)
    subprocess.run([sys.executable, "make_data.py"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def agent(folder):
    return runpy.run_path(str(folder / "agent.py"))


def test_the_guide_shows_the_files_as_they_are():
    shown = {block.language: block.text for block in manual.blocks("docs/guides/agent.md")}
    assert shown["python"] in (EXAMPLE / "agent.py").read_text()
    assert shown["yaml"] in (EXAMPLE / "rl.yaml").read_text()


def test_each_held_out_question_names_something_that_training_never_does(folder):
    data = folder / "data"
    seen = [row["question"] for row in lines(data / "train.jsonl")]
    seen += [row["messages"][0]["content"] for row in lines(data / "demonstrations.jsonl")]
    known, held_out = {*re.findall(r"\w+", " ".join(seen))}, lines(data / "held_out.jsonl")
    assert len(held_out) == 183
    for row in held_out:
        assert {*re.findall(r"\w+", row["question"])} - known
        assert re.fullmatch(r"\w+", row["answer"]) and row["answer"] != "None"


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM orders",
        "ATTACH '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/other.db'",
        "SELECT 1; SELECT 2",
        "SELECT COUNT(*) FROM orders a, orders b, orders c, orders d",
        "SELECT '\0'",
    ],
)
def test_a_query_that_writes_or_runs_long_is_an_error_for_the_model(agent, folder, query):
    assert agent["sql"](query.format(folder=folder)).startswith("Error: ")
    assert agent["sql"]("SELECT COUNT(*) FROM orders") == "600"
    assert not (folder / "other.db").exists()


def test_the_agent_gives_the_model_its_querys_result(agent, monkeypatch):
    def model(request):
        last = json.loads(request.content)["messages"][-1]
        function = {"name": "sql", "arguments": '{"query": "SELECT MIN(id) FROM orders"}'}
        call = {"tool_calls": [{"id": "1", "type": "function", "function": function}]}
        said = {"content": last["content"]} if last["role"] == "tool" else call
        return httpx2.Response(200, json={"choices": [{"message": {"role": "assistant", **said}}]})

    solve, client = agent["solve"], httpx2.Client(transport=httpx2.MockTransport(model))
    monkeypatch.setitem(solve.__globals__, "HTTP", client)
    assert solve({"question": "Which order is first?"}, "http://127.0.0.1/v1", "key") == "100"
