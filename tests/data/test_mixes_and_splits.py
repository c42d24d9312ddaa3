"""Mixes, splits and flags."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish import InputError
from burnish.data.dataset import MixedOrder, quotas
from tests.helpers.numbered_rows import rows
from tests.helpers.texts import load, marked
from tests.helpers.training import write_rows


def texts(part):
    return {marked(row.sequences[0]) for row in part}


def test_splits_have_their_sizes_and_ignore_the_rows_order():
    parts = load(rows(100), eval_ratio=0.1, test_ratio=0.05)
    assert [len(part) for part in parts.values()] == [85, 10, 5]
    assert len(set.union(*map(texts, parts.values()))) == 100
    assert texts(load(rows(100)[::-1], eval_ratio=0.1, test_ratio=0.05)["eval"]) == texts(
        parts["eval"]
    )


def test_rows_with_one_prompt_stay_on_one_side():
    parts = load([row | {"answer": a} for row in rows(20) for a in "xyz"], eval_ratio=0.2)
    assert len(parts["eval"]) == 12 and parts["eval"].count_overlap(parts["train"]) == 0
    assert len(load(rows(1) * 50 + rows(5, "other"), eval_ratio=0.2)["eval"]) == 5
    with pytest.raises(InputError, match="leaves no row"):
        load(rows(1), eval_ratio=0.1)


def test_rows_in_both_parts_are_counted():
    parts = load(
        rows(5), eval=[rows(1)[0] | {"answer": "b"}, rows(2)[1] | {"system": "s"}, *rows(3, "new")]
    )
    assert parts["eval"].count_overlap(parts["train"]) == 2


def test_a_mix_follows_its_weights_and_each_sources_columns(tmp_path):
    big = write_rows(tmp_path / "big.jsonl", rows(90))
    small = write_rows(tmp_path / "small.jsonl", [{"doc": f"d{n}"} for n in range(10)])
    mix = [{"path": big, "weight": 1}, {"path": small, "weight": 3, "columns": {"text": "doc"}}]
    part = load(mix)["train"]
    order = part.order(seed=0, shuffle=True)
    assert Counter(
        "doc" if marked(part[order[i]].sequences[0])[3] == "⟦" else "chat" for i in range(20)
    ) == {"doc": 15, "chat": 5}
    assert len(load([big, big])["train"]) == 180


@given(st.lists(st.tuples(st.integers(1, 20), st.floats(0.01, 10)), min_size=2, max_size=4))
def test_a_mix_uses_every_row_of_a_source_before_it_repeats_one(sources):
    sizes, weights = zip(*sources, strict=True)
    order, total = MixedOrder(sizes, weights, seed=1, shuffle=True), sum(sizes)
    counts = Counter(order[cursor] for cursor in range(3 * total))
    for index, quota in enumerate(quotas(total, weights)):
        own = [counts[row] for row in range(sum(sizes[:index]), sum(sizes[: index + 1]))]
        assert sum(own) == 3 * quota and max(own) - min(own) <= 1
        assert abs(quota - total * weights[index] / sum(weights)) < len(sizes)


def test_flags():
    flagged = [
        row | {"bad": flag}
        for row, flag in zip(rows(5), (True, "FALSE", "1", None, 0), strict=True)
    ]
    part = load(flagged, drop_if="Bad")["train"]
    assert (len(part), part.events("dropped")["flagged by Bad"]["rows"]) == (3, 2)
    with pytest.raises(InputError, match="no row has a column 'bda'"):
        load(flagged, drop_if="bda")
    with pytest.raises(InputError, match="row 1: 'bad' must be true or false, not 'maybe'"):
        load([flagged[0] | {"bad": "maybe"}], drop_if="bad")


@pytest.mark.parametrize(("limit", "count"), [(7, 7), (12, 12), (99, 25), ("50%", 12), ("1%", 1)])
def test_a_limit_takes_the_first_rows_of_all_a_sources_files(tmp_path, limit, count):
    write_rows(tmp_path / "a.jsonl", rows(25)[:10])
    write_rows(tmp_path / "b.jsonl", rows(25)[10:])
    assert len(load(str(tmp_path))["train"]) == 25  # This is now cached.
    part = load({"path": str(tmp_path), "limit": limit})["train"]
    assert texts(part) == texts(load(rows(count))["train"])


@pytest.mark.parametrize("limit", [2, "50%"])
def test_a_limit_counts_conversations_and_reads_no_later_bad_row(tmp_path, limit):
    lines = [f"{n},{role},text {n}" for n in range(4) for role in ("user", "assistant")]
    lines[-1] = "3,nobody,text"
    (path := tmp_path / "chats.csv").write_text("\n".join(["conversation_id,role,content", *lines]))
    part = load({"path": str(path), "limit": limit})["train"]
    assert len(part) == 2 and "text 1" in marked(part[1].sequences[0])


@pytest.mark.parametrize("limit", [0, 0.1, "0%", "101%", "all", True])
def test_a_limit_is_a_count_or_a_percentage(limit):
    with pytest.raises(ValueError, match="a number of rows, or a whole percentage"):
        load({"path": "rows.jsonl", "limit": limit})
