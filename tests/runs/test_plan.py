"""`burnish plan`: what it reports, and that it stays quick."""

import json
import os
import sys
from pathlib import Path

import pytest

import burnish
from tests.helpers import tiny
from tests.helpers.forks import Forked, _command
from tests.helpers.training import command, write_rows

pytestmark = pytest.mark.slow


def with_encoding(encoding, *arguments):
    sys.stdout.reconfigure(encoding=encoding, errors="strict")
    _command(*arguments)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        (["train.batch_size=10000000"], 4),
        (["train.batch_size=10000000", "train.epochs=3"], 3),
        (["train.steps=1000000000000"], 10**12),
        (["train.epochs=1e9"], 5 * 10**9),
        (["method.group_size=10000000"], 4),
        (["data.eval=test.jsonl", "eval.samples=1000000000"], 4),
    ],
)
def test_planning_does_not_walk_through_a_huge_run(recipe, settings, steps):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += frame.f_code.co_filename.startswith(burnish.__path__[0])
        assert calls < 500_000

    sys.settrace(count)
    try:
        report = burnish.plan(recipe, settings)
    finally:
        sys.settrace(None)
    assert report.steps == steps
    repeats = any("repeats each row 1,000,000 times" in text for text in report.warnings)
    assert repeats == (settings == ["train.batch_size=10000000"])


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_plan_is_printed_where_output_is_not_utf8(offline, encoding):
    process = Forked(with_encoding, encoding, "plan", offline(), "output=你好", "--show-recipe")
    process.stdout.reconfigure(encoding=encoding)
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert r"\u4f60\u597d" in out and "[[yes" in out


def test_showing_a_long_chat_decodes_each_token_a_few_times(offline, monkeypatch):
    from transformers import PreTrainedTokenizerBase

    name, decode, sizes = offline(), PreTrainedTokenizerBase.decode, []
    exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    write_rows("chats.jsonl", [{"messages": exchange * 100}])

    def counting(self, tokens, **options):
        sizes.append(len(tokens))
        return decode(self, tokens, **options)

    settings = ["model.config.max_position_embeddings=8192"]
    burnish.plan(name, settings)  # From now on, its tokens come from the cache.
    monkeypatch.setattr(PreTrainedTokenizerBase, "decode", counting)
    report = burnish.plan(name, settings)
    assert "row 1, text 100 of 100" in report.summary()
    assert sum(sizes) < 20 * report.data["train"]["tokens"]


def test_plan_reports_the_data_without_touching_weights_or_the_run_folder(offline, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    os.remove(f"{model}/model.safetensors")
    rows = [
        {"question": "hi", "answer": "yo </s>"},
        {"question": "a" * 40, "answer": "b"},
        {"question": "c"},
    ]
    write_rows("chats.jsonl", rows)
    write_rows("eval.jsonl", [{"question": text, "answer": "other"} for text in ("hi", "new")])
    settings = [
        f"model.name={model}",
        "data.eval=eval.jsonl",
        "train.max_length=20",
        "data.skip_bad_rows=true",
    ]
    finished = command("plan", offline(), *settings, "--json")
    report = json.loads(finished.stdout)
    train = report["data"]["train"]
    assert (train["rows"], train["tokens"], train["trained_tokens"]) == (1, 13, 5)
    assert {reason: entry["rows"] for reason, entry in train["dropped"].items()} == {
        "bad": 1,
        "too long": 1,
    }
    assert list(train["noted"]) == ["has the control token </s> inside its content"]
    assert (report["data"]["eval"]["also_in_train"], report["data"]["eval"]["rows"]) == (1, 1)
    assert burnish.load_recipe(report["recipe"]).train.max_length == 20
    text = burnish.plan("sft.json", settings).summary()
    assert "<s>u:hi\na:⟦yo </s></s>⟧" in text and "chats.jsonl, line 3: 'answer' is empty" in text
    assert not Path("run").exists()


def test_plan_serves_rl_with_the_same_data_settings(recipe):
    report = burnish.plan(
        recipe, ["data.eval_ratio=0.2", "data.system_prompt=add", "data.shuffle=false"]
    )
    assert [part["rows"] for part in report.data.values()] == [8, 2]
    assert report.samples[0][0]["pieces"][0]["text"].startswith("<s>s:add\nu:row ")


def test_an_end_token_beyond_the_models_vocabulary_is_refused_by_plan(offline, tmp_path):
    model, tokenizer = tiny.save_model(tmp_path / "model"), tiny.tokenizer(None)
    Path(model, "chat_template.jinja").unlink()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.save_pretrained(model)
    settings = [f"model.name={model}", f"data.train={write_rows('texts.jsonl', [{'text': 'hi'}])}"]
    with pytest.raises(burnish.InputError, match="but the model knows only"):
        burnish.plan(offline(), settings)
