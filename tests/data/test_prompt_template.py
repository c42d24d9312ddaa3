"""`data.prompt_template` in whole runs."""

import pytest

import burnish
from tests.helpers.training import lines, outcome, write_rows


def test_a_prompt_template_trains_as_rows_that_were_worded_beforehand(recipe):
    rows = [
        {**row, "prompt": f"{row['prompt']} is {row['answer']}?"} for row in lines("train.jsonl")
    ]
    burnish.train(recipe, [f"data.train={write_rows('worded.jsonl', rows)}", "output=worded"])
    burnish.train(recipe, ["data.prompt='{{ prompt }} is {{ answer }}?'"])
    templated, worded = outcome("run"), outcome("worded")
    for sample in (*templated[1], *worded[1]):
        del sample["row"]  # It is a hash of the columns, which differ.
    assert templated == worded


def test_a_prompt_template_is_refused_where_nothing_is_sampled(offline):
    with pytest.raises(burnish.InputError, match=r"data\.prompt: sft samples nothing"):
        burnish.load_recipe(offline(), ["data.prompt=text"])
