"""Every rank scores its share with a reward model or a teacher, and gives one process's scores."""

import json
from functools import partial
from pathlib import Path

import pytest

import burnish
from tests.helpers import frozen_models, tiny
from tests.helpers.parallel_cases import case_folder, recipe_of
from tests.helpers.ranks import train_all
from tests.helpers.training import lines

pytestmark = pytest.mark.slow

MODELS = ["llama", "bloom", "gpt_oss", "mxfp4", "half", "adapter/model"]
TASK = "{name: scored, data: prompts.jsonl, reward: 'model:scorer', limit: 3, max_new_tokens: 4}"
RUN = ["reward=model:scorer", "data.eval_ratio=0.2", f"eval.tasks=[{TASK}]"]


@pytest.fixture(scope="module", autouse=True)
def two_ranks(tmp_path_factory):
    with case_folder(tmp_path_factory.mktemp("frozen")):
        frozen_models.save_reward_model("scorer", "llama")
        tiny.plain("llama", dtype="bfloat16").save_pretrained("half")
        tiny.tokenizer().save_pretrained("half")
        burnish.train(recipe_of("dpo", "adapter"))
        layout = "parallel={processes: 2, shard: none, frozen_shards: 2}"
        others = [partial(frozen_models.score, f"shards-{n}", MODELS, n) for n in (1, 2)]
        train_all([recipe_of("distill", "two", *RUN, layout)], 2, others, forked=True)
        frozen_models.score("alone", MODELS, 1)
        yield


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_ranks_share_the_work_and_the_weights(name, shards):
    ours, alone = (
        json.loads(Path(f"{output}.json").read_text())[name]
        for output in (f"shards-{shards}", "alone")
    )
    assert ours["scores"] == pytest.approx(alone["scores"], abs=0.05 if name == "half" else 1e-5)
    (whole,) = alone["ranks"]
    assert sum(rank["bytes"] for rank in ours["ranks"]) == whole["bytes"] * 2 / shards
    for rank in ours["ranks"]:
        assert rank["bytes"] <= 1.25 * whole["bytes"] / shards  # Some have three experts.
        assert rank["passes"] <= whole["passes"] / 2 + 1


def test_a_run_trains_and_evaluates_with_them_as_one_process_does():
    assert not Path("two.error").exists(), Path("two.error").read_text()
    alone = burnish.train(recipe_of("distill", "one", *RUN)).metrics
    keys = ["reward", "teacher_divergence", "grad_norm", "eval_reward", "eval_scored_reward"]
    ours, theirs = ([run[-1][key] for key in keys] for run in (lines("two/metrics.jsonl"), alone))
    assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
