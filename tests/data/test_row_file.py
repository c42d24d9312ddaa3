"""Prompts are kept on disk, and come back as they were read."""

import json
import tempfile
import tracemalloc
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pyarrow.parquet
import pytest

from burnish.config.data import DataConfig
from burnish.data import row_file
from burnish.data.prompts import load_task_prompts
from burnish.rewards import WeightedRewards
from burnish.utils.errors import WriteError


@dataclass
class Row:
    value: object


@pytest.fixture(autouse=True)
def _always_on_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(row_file, "_BYTES_IN_MEMORY", 1)
    monkeypatch.setenv("BURNISH_DATA_CACHE", str(tmp_path / "cache"))


def prompts_of(train):
    return load_task_prompts(DataConfig(train=train), None, None)


def test_memory_does_not_grow_with_the_text_of_the_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.data.readers.json_rows.ROW_CHARACTERS", 2**15)  # Its window.
    path, text = tmp_path / "rows.jsonl", "word " * 2000
    path.write_text("".join(f'{{"prompt": "{n} {text}", "answer": {n}}}\n' for n in range(2000)))
    rewards = WeightedRewards(["exact"])
    tracemalloc.start()
    prompts = prompts_of(str(path))
    rewards.check(prompts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert [prompts[n].row for n in (1999, 0)] == [
        json.loads(path.read_text().splitlines()[n]) for n in (1999, 0)
    ]
    assert [p.answer for p in prompts[5:8]] == ["5", "6", "7"]
    assert not [*(tmp_path / "cache/rows").iterdir()]


def test_values_keep_their_types_and_a_callers_objects_stay_the_same(tmp_path):
    rows = [{"prompt": "a", "day": date(2020, 1, 2), "price": Decimal("1.10"), "raw": b"\xff"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    assert [prompt.row for prompt in prompts_of(str(path))] == rows
    own = Row(1)
    assert prompts_of([{"prompt": "a", "own": own}])[0].row["own"] is own


def test_a_row_in_use_is_one_object_and_one_that_cannot_be_pickled_is_kept():
    rows, given = row_file.RowFile(), [Row(1), Row(lambda: 2), Row("three")]
    for row in given:
        rows.append(row)
    assert [rows[2], rows[1], rows[0]] == given[::-1]
    assert rows[0] is rows[0] is not given[0]


def test_a_cache_that_cannot_be_written_is_passed_over(tmp_path, monkeypatch):
    def refusing(*arguments, dir, **options):
        if str(dir).startswith(str(tmp_path / "cache")):
            raise OSError(30, "Read-only file system")
        return real(*arguments, dir=dir, **options)

    real = tempfile.TemporaryFile
    for module in (tempfile, row_file):
        monkeypatch.setattr(module, "TemporaryFile", refusing)
    (rows := row_file.RowFile()).append(Row("text"))
    assert rows[0] == Row("text")


def test_a_full_disk_is_explained(monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", full)
    with pytest.raises(WriteError, match=r"cache/rows: No space left on device\. Free"):
        row_file.RowFile().append(Row("text"))
