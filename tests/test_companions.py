"""The models and data that accompany an RL run's policy."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import transformers

import burnish
from burnish.data import Encoder, load_problems
from burnish.model import open_model
from burnish.recipe.data import Data
from burnish.recipe.model import Model
from burnish.rewards import Attempt, Context, Rewards
from burnish.training.health import Health
from burnish.training.plan import make_plan
from tests import pictures
from tests.running import write_rows


def critic_of(recipe, *overrides):
    loaded = burnish.load_recipe(recipe, ["method.name=ppo", *overrides])
    with closing(make_plan(loaded, {})) as plan:
        return plan.companions.critic.settings


def test_a_named_critic_is_quantised_as_the_policy_is(recipe, model_folder):
    named = [f"method.critic.model={model_folder('qwen3')}", "model.lora.rank=2"]
    assert critic_of(recipe, *named).quantization == "none"
    assert critic_of(recipe, *named, "model.quantization=nf4").quantization == "nf4"


def test_a_named_critics_tower_is_frozen_if_it_has_one(recipe, tmp_path_factory):
    seeing = pictures.model_folder("idefics3", tmp_path_factory)
    text = transformers.AutoConfig.from_pretrained(seeing).text_config
    transformers.AutoModelForCausalLM.from_config(text).save_pretrained("blind")
    transformers.AutoTokenizer.from_pretrained(seeing).save_pretrained("blind")
    frozen = [f"model.name={seeing}", "model.freeze_vision=true"]
    assert critic_of(recipe, *frozen, f"method.critic.model={seeing}").freeze_vision
    assert not critic_of(recipe, *frozen, "method.critic.model=blind").freeze_vision


def test_a_reward_model_sees_pictures_through_its_own_processor(
    recipe, tmp_path_factory, monkeypatch
):
    policy, start = (pictures.model_folder(name, tmp_path_factory) for name in pictures.FAMILIES)
    shown = [pictures.noise(seed) for seed in range(2)]
    rows = [{"prompt": "<image>what?", "image": picture} for picture in shown]
    pairs = [row | {"chosen": "1", "rejected": "2"} for row in rows]
    training = {"model": {"name": start}, "method": {"name": "reward"}, "data": {"train": pairs}}
    burnish.train(training | {"train": {"steps": 1}, "device": "cpu", "output": "scorer"})
    encoder = Encoder.of(open_model(Model(name=policy)))
    problems = list(load_problems(Data(train=rows), encoder, 500)["train"])
    read, for_reward = [], Encoder.for_reward
    monkeypatch.setattr(Encoder, "for_reward", lambda *a: read.append(a[1]) or for_reward(*a))
    with closing(Rewards(["model:scorer"])) as rewards:
        first, second = rewards.score([Attempt(p, (), "1") for p in problems], Context())
    assert abs(first.reward - second.reward) > 1e-3
    own = pictures.encode(start, "<image>what?", shown[0])
    assert tuple(read[0].ids[: len(own.tokens)]) == own.tokens
    assert read[0].images[0].length == own.images[0].length != problems[0].images[0].length


def test_the_manifest_counts_pretraining_rows_and_holds_a_run_to_them(recipe):
    rows = [{"text": "ab"}, {"text": "a" * 900}]
    settings = [f"method.pretrain.data={write_rows('text.jsonl', rows)}", "train.steps=1"]
    burnish.train(recipe, settings)
    counts = json.loads(Path("run/manifest.json").read_text())["data"]["pretrain"]
    assert sum([*counts["dropped"].values(), *counts["truncated"].values()]) == 1
    write_rows("text.jsonl", [{"text": "cd"}])
    with pytest.raises(burnish.InputError, match=r"resumed:\n  method.pretrain.data: .*\nUndo"):
        burnish.train(recipe, [*settings, "train.steps=2"])


def test_ties_are_not_said_to_end_all_learning_since_a_teacher_still_teaches(caplog):
    line = {"step": 1, "skipped": 0, "tied_share": 1, "teacher_divergence": 0.5}
    Health(1, Path("samples.jsonl")).see(line)
    assert "the reward does not say which is better" in caplog.text
    assert "nothing to learn" not in caplog.text
