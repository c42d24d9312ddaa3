"""Finding episodes in samples.jsonl, choosing those of a report, and showing them in a browser."""

import json
import operator
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

import burnish
from burnish.analysis.episodes.index import EpisodeIndex, EpisodeQuery
from burnish.analysis.episodes.view import episode_view
from burnish.analysis.reports.episodes import episodes_section
from burnish.storage.samples import is_tool_error, with_repeats
from tests.helpers.episodes import SYSTEM, agent_records, as_written, chromium, exchange, fail
from tests.helpers.paths import FIXTURES_DIR
from tests.helpers.training import write_rows

HTML = '</script><img src=x onerror="window.ran=1"><!--<script>window.ran=1</script>'
QUERIES = [
    {},
    {"order": "earliest", "min_step": 2, "max_step": 3},
    {"order": "lowest"},
    {"order": "highest", "reward": "brevity"},
    {"order": "lowest", "reward": "correct", "min_reward": 0, "max_reward": 0},
    {"max_reward": 0.9, "outcome": "none"},
    {"outcome": "failed"},
    {"outcome": "tool error"},
]


@pytest.fixture
def records():
    records = agent_records(steps=4)
    fail(records[3], f"raised KeyError: {HTML}")
    fail(records[20], "timed out after 60 seconds")
    middle = [*exchange("SELECT 1", "[[1]]") * 3, *exchange("SELEC", f"Error: {HTML}")]
    records[9]["messages"] = [*middle, *exchange("SELECT 2", "[[2]]") * 3, *records[9]["messages"]]
    records[9]["branches"] = [{"shared": 4, "messages": exchange("SELECT 'retry'", "[]")}]
    return records


def index_of(path, records):
    (index := EpisodeIndex(write_rows(path, as_written(records)))).refresh()
    return index


def plainly_found(records, order="latest", reward="", outcome="", **bounds):
    """Return the `tokens` of the records that a query should find."""

    def score(record):
        return record.get("rewards", {}).get(reward) if reward else record["reward"]

    def kind(record):
        has_error = any(m["content"].startswith("Error") for m in record["messages"])
        return "failed" if "failure" in record else "tool error" if has_error else "none"

    found = [r for r in records if outcome in ("", kind(r))]
    for name, bound in bounds.items():
        value = score if name.endswith("reward") else lambda record: record["step"]
        keeps = operator.ge if name.startswith("min") else operator.le
        found = [r for r in found if value(r) is not None and keeps(value(r), bound)]
    if order != "earliest":
        found.sort(key=lambda record: -record["step"])
    if sign := {"lowest": 1, "highest": -1}.get(order):
        found.sort(key=lambda record: (score(record) is None, sign * (score(record) or 0)))
    return [record["tokens"] for record in found]


@pytest.mark.parametrize("query", QUERIES)
def test_the_index_finds_what_plain_python_does(tmp_path, records, query):
    index = index_of(tmp_path / "samples.jsonl", records)
    found = [view["tokens"] for view in index.views(index.find(EpisodeQuery(**query)))]
    assert found and found == plainly_found(records, **query)


def test_an_opening_is_written_once_and_read_for_each_episode(tmp_path, records):
    index = index_of(tmp_path / "samples.jsonl", records)
    assert index.path.read_text().count(SYSTEM["content"]) == 8
    assert [*with_repeats(as_written(records))] == records
    assert [view["opening"] for view in index.views([6, 1])] == [
        records[n]["opening"] for n in (6, 1)
    ]


def test_the_index_follows_a_file_that_grows_and_is_cut_back(tmp_path, records):
    path = tmp_path / "samples.jsonl"
    index, text = EpisodeIndex(path), "".join(json.dumps(r) + "\n" for r in as_written(records))
    other = "damaged\n[]\n" + "".join(json.dumps(r) + "\n" for r in records[:2] * 40)
    for content, expected in [
        (None, []),
        (text[: text.index('"tokens": 4,')], records[:2]),
        (text, records),
        (other, records[:2] * 40),
        ("", []),
    ]:
        if content is not None:
            path.write_text(content)
        index.refresh()
        lines = index.find(EpisodeQuery(order="earliest"))
        assert [*index.views(lines)] == [*map(episode_view, expected)]
        assert len(index.rewards("correct")) == len(expected)


def test_a_selection_keeps_the_rare_and_the_bad_and_says_what_it_left_out(tmp_path):
    records = agent_records(steps=500)
    for number, record in enumerate(records[::4]):
        fail(record, f"timed out after {number} seconds")
    fail(records[1001], "raised KeyError: 'rare'")
    records[2001]["reward"], records[2002]["reward"] = -5, 5
    records[2003]["rewards"]["brevity"] = -1
    records[3001]["messages"][1]["content"] = "Error: no such table"
    index = index_of(tmp_path / "samples.jsonl", records)
    (run,) = episodes_section({"run": index}, 60).data
    kept = [view["tokens"] - 2 for view in run["episodes"]]
    assert len({*kept}) == 60 and {1001, 2001, 2002, 2003, 3001} <= {*kept}
    assert sum(all(line + n in kept for n in range(4)) for line in kept if line % 4 == 0) >= 7
    failed = sum("failure" in records[line] for line in kept)
    assert "60 of the run's 4,000 episodes" in run["caption"]
    assert f"failed {failed} of 1,001; tool error 1 of 1" in run["caption"]
    assert len(episodes_section({"run": index}, None).data[0]["episodes"]) == 2000


@pytest.mark.parametrize(
    ("response", "thinking", "content"),
    [
        ("<think>a</think>\n\nb", "<think>a</think>", "b"),
        ("a</think>b", "a</think>", "b"),
        ("<think>cut", "<think>cut", ""),
        (" b <think>", None, " b <think>"),
    ],
)
def test_a_single_response_shows_its_reasoning_apart(response, thinking, content):
    (message,) = episode_view({"prompt": "q", "response": response})["messages"]
    assert (message.get("thinking"), message["content"]) == (thinking, content)


def test_reasons_and_logged_values_are_shown():
    record = {
        "reward": None,
        "reward_judge_failure": "timed out",
        "note": [1],
        "response": "x" * 7000,
    }
    view = episode_view(record)
    assert (view["outcomes"], view["failures"]) == (
        ["reward missing"],
        ["The reward judge timed out"],
    )
    assert view["logged"] == [["note", "[1]"]]
    assert "[1,000 characters are left out" in view["messages"][0]["content"]
    assert "not recorded" in episode_view({"stop_reason": "failure"})["failures"][0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Error: division by zero.", True),
        ("{'error': 'no such tool'}", True),
        ("KeyError: 'a'", True),
        ("An error occurred while running the tool.", True),
        ("errors: 0", False),
        ("Terror at Sea, 1998", False),
        ('{"error": null, "rows": 3}', False),
        ("The standard error is 3.", False),
    ],
)
def test_a_tools_error_is_known_by_its_beginning(content, expected):
    assert is_tool_error({"role": "tool", "content": content}) == expected


KEYS = st.sampled_from(
    [
        *("prompt", "opening", "response", "messages", "branches", "shared", "failure", "rewards"),
        *("reward", "answer", "role", "content", "tool_calls", "function", "name", "stop_reason"),
    ]
)
VALUES = st.recursive(
    st.none() | st.floats() | st.text(max_size=3) | st.sampled_from(["assistant", "tool"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_whatever_a_reward_has_logged_under_a_known_name_can_be_shown(record):
    view = episode_view(record)
    assert all(
        isinstance(message["content"], str) for message in view["opening"] + view["messages"]
    )
    json.dumps(view, allow_nan=False)


@pytest.fixture(scope="module")
def browser():
    with chromium(30_000) as browser:
        yield browser


@pytest.fixture
def report(browser, tmp_path, records):
    """The report of the records, on a phone. It must throw nothing and run no markup."""
    run, faults = Path(shutil.copytree(FIXTURES_DIR / "format-1/run", tmp_path / "run")), []
    write_rows(run / "samples.jsonl", as_written(records))
    write_rows(run / "showcase.jsonl", [{"prompt": "why", "reasoning": "so", "answer": HTML}])
    with browser.new_context(viewport={"width": 390, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.goto(burnish.report(run, weights=False).as_uri())
        yield page
        assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 390]
    assert not faults


@pytest.mark.slow
def test_the_report_sorts_and_filters_as_the_index_does(report, records):
    section = report.locator("#episodes")
    unset = dict.fromkeys(
        ("min_reward", "max_reward", "min_step", "max_step", "reward", "outcome"), ""
    )
    for query in QUERIES:
        for name, value in ({"order": "latest"} | unset | query).items():
            control = section.locator(f"[name={name}]")
            (control.fill if "_" in name else control.select_option)(str(value))
        found = [f" {tokens} tokens" for tokens in plainly_found(records, **query)]
        expect(section.locator(".verdict")).to_contain_text(found[:8])
        if len(found) > 8:
            section.get_by_role("button", name="Next").last.click()
            expect(section.locator(".verdict")).to_contain_text(found[8:16])


@pytest.mark.slow
def test_the_report_shows_a_whole_conversation_as_text(report):
    section = report.locator("#episodes")
    section.get_by_label("Outcome").select_option("tool error")
    for title in ("System prompt", "with 1 tool error", "Other branch 1, which forks after 2"):
        section.get_by_text(title).click()
    expect(section.locator(".tool.failure .text")).to_have_text(f"Error: {HTML}")
    expect(section.locator(".call")).to_have_count(9)
    expect(section.locator(".call").last).to_have_text("""query {"sql": "SELECT 'retry'"}""")
    expect(section.locator(".reasoning").first).to_have_text("The orders table should have it.")
    expect(section.locator(".prompt .text")).to_contain_text([SYSTEM["content"], "customer 4"])
    expect(section.locator(".reference .text")).to_have_text("7")
    expect(section.locator(".verdict")).to_contain_text("brevity")
    section.get_by_label("Outcome").select_option("failed")
    section.get_by_label("Find text").fill("keyerror")
    expect(section.locator(".failure")).to_have_text(f"raised KeyError: {HTML}")
    expect(report.locator("#samples .text")).to_have_text(["why", "so", HTML])
