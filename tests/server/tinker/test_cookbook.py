"""Unmodified recipes of tinker-cookbook against `burnish serve`: make test-cookbook."""

import json
import os
import subprocess
from statistics import mean

import pytest

from benchmarks.workloads import MODEL
from tests.helpers.job_servers import jsonl, live
from tests.helpers.paths import ROOT
from tests.helpers.tinker_clients import pointed_at

pytestmark = pytest.mark.cookbook


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if "BURNISH_TEST_COOKBOOK" not in os.environ:
        pytest.fail("These need tinker-cookbook. Run `make test-cookbook`.", pytrace=False)

    def run(recipe, logs, **settings):
        """Return the recipe's metrics, a line for each step."""
        settings |= {"model_name": MODEL, "renderer_name": "qwen3_instruct", "log_path": logs}
        script = ROOT / "tests/helpers/cookbook_recipe.py"
        command = [os.environ["BURNISH_TEST_COOKBOOK"], "-I", script, recipe, "eval_every=0"]
        command += [f"{name}={value}" for name, value in settings.items()]
        environment = os.environ | {"TINKER_API_KEY": "tml-none"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr[-5000:]
        lines = map(json.loads, (logs / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line.keys() & {"train_mean_nll", "env/all/reward/total"}]

    with live(tmp_path_factory.mktemp("live"), MODEL) as server, pointed_at(server.url):
        yield run


def test_chat_sl_learns_and_resumes(run, tmp_path):
    def chat(number):
        question = {"role": "user", "content": f"Say {number}."}
        return {"messages": [question, {"role": "assistant", "content": f"Aye: {number}!"}]}

    (data := tmp_path / "chats.jsonl").write_bytes(jsonl(map(chat, range(32))))
    settings = {"dataset": data, "batch_size": 4, "learning_rate": 5e-4}
    settings["behavior_if_log_dir_exists"] = "resume"
    first = run("chat_sl", tmp_path / "first", max_steps=5, **settings)
    assert first[-1]["train_mean_nll"] < first[0]["train_mean_nll"] / 2
    saved = json.loads((tmp_path / "first/checkpoints.jsonl").read_text().splitlines()[-1])
    settings["load_checkpoint_path"] = saved["state_path"]
    second = run("chat_sl", tmp_path / "second", max_steps=1, **settings)
    assert second[0]["train_mean_nll"] < first[0]["train_mean_nll"] / 2


def test_the_reward_of_math_rl_rises(run, tmp_path):
    settings = {"group_size": 8, "groups_per_batch": 12, "learning_rate": 2e-4, "max_steps": 28}
    lines = run("math_rl", tmp_path / "logs", loss_fn="importance_sampling", **settings)
    rewards = [line["env/all/reward/total"] for line in lines]
    print(f"Rewards: {[round(reward, 3) for reward in rewards]}")
    assert mean(rewards[-4:]) > mean(rewards[:2]) + 0.1


def test_guess_number_plays_several_turns(run, tmp_path):
    settings = {"group_size": 4, "batch_size": 1, "max_tokens": 8, "max_steps": 2}
    lines = run("multiplayer_rl.guess_number", tmp_path / "logs", **settings)
    print(f"Turns: {[line['env/all/turns_per_episode'] for line in lines]}")
    assert len(lines) == 2 and all(line["env/all/total_episodes"] == 4 for line in lines)
