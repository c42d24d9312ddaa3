"""Training with tools, TRL's classes, rows without prompts, and images from an environment."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

import burnish
from burnish.algorithms.policy_gradient import PolicyGradient
from burnish.config.data import DataConfig
from burnish.data import load_prompts
from burnish.trainer import Trainer
from tests.helpers import texts, vision
from tests.helpers.agents import AGENTS
from tests.helpers.engine_runs import assert_same_training, on
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.tool_episodes import caller_recipe, results_in, trained, written_call
from tests.helpers.training import interrupt_at, lines, outcome, write_rows

pytestmark = pytest.mark.slow

SHOP = '''
class Shop:
    def reset(self, budget, **row):
        self.left, self.bought = budget, 0
        return f" You have {budget} coins."

    def buy(self, count: int) -> dict:
        """Buy apples.

        Args:
            count: How many.
        """
        if count > self.left:
            raise ValueError("too dear")
        self.left, self.bought = self.left - count, self.bought + count
        return {"left": self.left}

    def get_reward(self):
        return float(self.bought)

class Museum:
    def reset(self, **row):
        return "Look around."

class Critic(Museum):
    def get_reward(self):
        return None

async def greet(name: str) -> str:
    """Greet someone.

    Args:
        name: Whom.
    """
    return f"Hello, {name}."

def thrift(environments, **_):
    return [e.left / 10 if isinstance(e, Shop) else None for e in environments]
'''
REPLIES = [written_call("buy", count=2), written_call("greet", name="Ada"), "Done."]
ROWS = [{"prompt": [{"role": "user", "content": "Shop."}], "budget": 3}] * 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shop.py").write_text(SHOP)


def under_trl():
    """Train two steps with GRPOTrainer, and return its first prompt's text and each episode."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    spec = importlib.util.spec_from_file_location("shop", "shop.py")
    spec.loader.exec_module(shop := importlib.util.module_from_spec(spec))
    episodes = []

    def thrift(prompts, completions, environments, **_):
        scores = shop.thrift(environments)
        totals = [score + e.get_reward() for score, e in zip(scores, environments, strict=True)]
        episodes.extend(zip(prompts, completions, totals, strict=True))
        return scores

    settings = {"per_device_train_batch_size": 4, "num_generations": 4, "max_steps": 2}
    settings |= {"max_completion_length": 600, "use_cpu": True, "bf16": False, "report_to": []}
    trainer = GRPOTrainer(
        "caller",
        thrift,
        GRPOConfig("trl", save_strategy="no", disable_tqdm=True, **settings),
        Dataset.from_list(ROWS),
        tools=[shop.greet],
        environment_factory=shop.Shop,
    )
    assert trainer.train().global_step == 2
    render = trainer.processing_class.apply_chat_template
    options = {"tools": trainer.tools, "tokenize": False, "add_generation_prompt": True}
    return render(episodes[0][0][:1], **options), episodes


def expected(messages):
    """What the shop answers to these messages' calls, and the total reward."""
    left, results = 3, []
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        if call["function"]["name"] == "greet":
            results.append("Hello, Ada.")
        else:
            results.append("{'left': 1}" if left == 3 else "{'error': 'too dear'}")
            left = 1
    return results, 3 - left + left / 10


@pytest.mark.filterwarnings("ignore")
def test_one_file_trains_under_trl_and_here_with_the_same_prompt_results_and_rewards(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    environment = {"name": "shop.py:Shop", "tools": ["shop.py:greet"]}
    recipe = caller_recipe(REPLIES, environment, ROWS, ["shop.py:thrift"])
    metrics, samples = trained(recipe, "method.group_size=8")
    prompt, episodes = under_trl()
    ours = [(sample["messages"], sample["reward"]) for sample in samples]
    for played in (ours, [(messages, total) for _, messages, total in episodes]):
        for messages, total in played:
            results, reward = expected(messages)
            assert results_in({"messages": messages}) == results and total == pytest.approx(reward)
        assert "{'error': 'too dear'}" in {r for m, _ in played for r in expected(m)[0]}
    ((shown,),) = burnish.plan(recipe | {"output": "planned"}, samples=1).samples
    assert shown["pieces"][0]["text"] == prompt
    errors = sum("error" in result for sample in samples for result in results_in(sample))
    assert sum(line["tool_errors"] for line in metrics) == errors
    assert max(len(results_in(sample)) for sample in samples) > 4


def test_rows_without_prompts_are_held_out_evaluated_and_resumed(monkeypatch):
    rows = [{"environment": "shop", "budget": budget} for budget in range(2, 9)]
    classes = {"name": {"shop": "shop.py:Shop"}, "max_turns": 3}
    recipe = caller_recipe(REPLIES, classes, rows, ["shop.py:thrift"])
    settings = ["data.eval_ratio=0.3", "train.steps=3", "eval.tasks=[held_out]"]
    last = burnish.train(recipe, [*settings, "output=whole"]).metrics[-1]
    assert last["eval_reward"] > 0
    (responses,) = {len(lines(path)) for path in Path("whole").rglob("responses.jsonl")}
    assert responses == 2
    interrupt_at(monkeypatch, PolicyGradient, "step", 2)
    with pytest.raises(burnish.Interrupted):
        burnish.train(recipe, settings)
    burnish.train(recipe, settings)
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize(
    ("environment", "reward", "message"),
    [
        ("shop.py:Museum", [], "reward: required, since shop.py:Museum has no get_reward"),
        ({"tools": "shop.py:greet"}, [], "reward: required"),
        ({"tools": "shop.py:greet"}, ["shop.py:thrift"], "needs 'environments'"),
        ({"name": {"shop": "shop.py:Shop"}}, [], "line 1: its 'environment' column"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_training(environment, reward, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.train(caller_recipe(REPLIES, environment, ROWS, reward))
    assert not Path("run/metrics.jsonl").exists()


def test_distillation_learns_in_a_class_that_gives_no_reward():
    recipe = caller_recipe(REPLIES, {"name": "shop.py:Museum", "max_turns": 2}, ROWS)
    teacher = vision.tiny.plain(shutil.copytree("caller", "teacher"))
    teacher.lm_head.weight.data[-1] *= 1.1
    teacher.save_pretrained("teacher")
    metrics = burnish.train(recipe, ["method.name=distill", "method.teacher=teacher"]).metrics
    assert all(line["grad_norm"] > 0 and not line["unscored"] for line in metrics)


def test_an_episode_that_nothing_gives_a_reward_is_counted_as_unscored():
    recipe = caller_recipe(REPLIES, {"name": "shop.py:Critic", "max_turns": 2}, ROWS)
    assert [line["unscored"] for line in burnish.train(recipe).metrics] == [4, 4]


def test_a_prompt_is_optional_only_where_something_else_opens_the_episode():
    system, empty = {"role": "system", "content": "Be brief."}, {"role": "user", "content": ""}
    rows = [{"prompt": "Hi", "answer": 1, "goal": 1}, {"goal": 2, "answer": 2}, {"prompt": ""}]
    rows += [{"prompt": [empty]}, {"prompt": [system, empty]}, {"prompt": "Again"}]
    data = DataConfig(train=write_rows("mixed.jsonl", rows))
    prompts = load_prompts(data, texts.ENCODER, 100, needs_prompt=False)["train"]
    assert [p.prompt for p in prompts] == ["Hi", "", "", "", [system, empty], "Again"]
    assert [p.answer for p in prompts][:3] == ["1", "2", None] and not prompts.events("noted")
    assert [p.row for p in prompts] == rows and len({*prompts.facts["prompt"]}) == len(rows)
    with pytest.raises(burnish.InputError, match="no prompt column"):
        burnish.train(caller_recipe(REPLIES, {"tools": "shop.py:greet"}, [{"a": 1}], ["format"]))


AGENT = """
import httpx

def solve(row, base_url, api_key):
    body = {"model": "any", "messages": [{"role": "user", "content": f"Spend {row['budget']}."}]}
    key = {"Authorization": f"Bearer {api_key}"}
    reply = httpx.post(f"{base_url}/chat/completions", json=body, headers=key, timeout=60)
    return reply.json()["choices"][0]["message"]["content"]

def grade(solution_str):
    return len(solution_str)
"""


def test_an_agents_rows_need_no_prompt_and_its_answers_are_scored_as_they_come():
    Path("agent.py").write_text(AGENT)
    reward = {"source": "agent.py:grade", "concurrency": 2}
    recipe = caller_recipe(["Yes.", "Not now."], None, [{"budget": 1}, {"budget": 2}], [reward])
    burnish.train(recipe | {"agent": "agent.py:solve"})
    scored = {(sample["response"], sample["reward"]) for sample in lines("run/samples.jsonl")}
    assert scored == {("Yes.", 4), ("Not now.", 8)}


GALLERY = """
import random
from tests.helpers.vision import noise

class Gallery:
    def reset(self, messages, row, seed):
        self.chance = random.Random(seed)
        return [{"role": "user", "content": ["look", noise(self.chance.randrange(999))]}]

    def step(self, reply):
        text = reply["content"]
        return noise(self.chance.randrange(999)), {"digits": sum(map(str.isdigit, text))}, False
"""


def save_viewer(family):
    """Half of all tokens end a turn."""
    vision.save_model("model", family)
    stops = {"eos_token_id": [vision.tiny.EOS, *range(30, vision.PLACEHOLDER)]}
    Path("model/generation_config.json").write_text(json.dumps(stops))


@pytest.fixture
def image_counts(monkeypatch):
    """The numbers of images that trained sequences hold."""
    counts, update = set(), Trainer.forward_backward

    def counting(trainer, episodes, *arguments, **options):
        counts.update(len(s.images) for episode in episodes for s in episode.sequences)
        return update(trainer, episodes, *arguments, **options)

    monkeypatch.setattr(Trainer, "forward_backward", counting)
    return counts


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_an_environments_images_are_trained_on_and_survive_a_resume_with_a_lag(
    recipe, monkeypatch, tmp_path, image_counts, family
):
    monkeypatch.setenv("BURNISH_DATA_CACHE", str(cache := tmp_path / "cache"))
    Path("gallery.py").write_text(GALLERY)
    save_viewer(family)
    settings = ["model.name=model", "reward=[]", "engine.lag=1", "train.steps=3"]
    settings += ["environment={name: gallery.py:Gallery, max_turns: 2, max_tokens: 100}"]
    metrics = burnish.train(recipe, [*settings, "output=whole"]).metrics
    assert 2 in image_counts and metrics[0]["sampler_gap"] < 1e-4 and "reward_digits" in metrics[0]
    interrupt_at(monkeypatch, PolicyGradient, "step", 2)
    with pytest.raises(burnish.Interrupted):
        burnish.train(recipe, settings)
    shutil.rmtree(cache)
    burnish.train(recipe, settings)
    assert outcome("run") == outcome("whole")


def assert_alike_elsewhere(recipe, model, *settings):
    burnish.train(recipe, [*settings, "output=local"])
    with StandInEngine("vllm", model) as server:
        server.context = 4096
        burnish.train(recipe, [*settings, *on(server), "method.importance=none", "output=served"])
    burnish.train(recipe, [*settings, "parallel={processes: 2, shard: full}", "output=two"])
    for output in ("served", "two"):
        metrics = assert_same_training(output, "local")
        assert all(m["sampler_gap"] < 1e-4 and not m["environment_failures"] for m in metrics)
        assert any(m["turns"] > 1 and m["grad_norm"] > 0 for m in metrics)


def test_tools_train_alike_on_a_server_and_with_two_processes():
    environment = {"name": "shop.py:Shop", "tools": ["shop.py:greet"], "max_turns": 3}
    assert_alike_elsewhere(caller_recipe(REPLIES, environment, ROWS, ["shop.py:thrift"]), "caller")


def test_an_environments_images_train_alike_on_a_server_and_with_two_processes(recipe):
    Path("gallery.py").write_text(GALLERY)
    save_viewer("qwen3_vl")
    environment = "environment={name: gallery.py:Gallery, max_turns: 2, max_tokens: 100}"
    settings = ["model.name=model", "reward=[]", "train.steps=2", environment]
    assert_alike_elsewhere(recipe, "model", *settings)


VIEWER = """
def looks(row, base_url, api_key):
    import base64
    data = base64.b64encode(open(row["screen"], "rb").read()).decode()
    screen = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    first = ask(base_url, api_key, row["prompt"])
    last = ask(base_url, api_key, [*row["prompt"], first, {"role": "user", "content": [screen]}])
    return len(first["content"] + last["content"])
"""


def test_an_agent_sends_its_rows_images_and_its_own_and_resumes_with_a_lag(
    recipe, monkeypatch, tmp_path, image_counts
):
    monkeypatch.setenv("BURNISH_DATA_CACHE", str(cache := tmp_path / "cache"))
    Path("agent.py").write_text(AGENTS + VIEWER)
    save_viewer("qwen2_5_vl")
    for seed, name in enumerate(("a.png", "b.bmp", "screen.png")):
        vision.noise(seed).save(name)
    parts = [[{"type": "image", "image": name}] for name in ("a.png", "b.bmp")]
    rows = [{"prompt": [{"role": "user", "content": p}], "screen": "screen.png"} for p in parts]
    write_rows("train.jsonl", rows)
    settings = ["model.name=model", "reward=[]", "engine.lag=1", "train.steps=3"]
    settings += ["agent=agent.py:looks"]
    metrics = burnish.train(recipe, [*settings, "output=whole"]).metrics
    assert max(image_counts) == 2 and 0 not in image_counts
    assert metrics[0]["sampler_gap"] < 1e-4 and not any(m["agent_failures"] for m in metrics)
    interrupt_at(monkeypatch, PolicyGradient, "step", 2)
    with pytest.raises(burnish.Interrupted):
        burnish.train(recipe, settings)
    shutil.rmtree(cache)
    burnish.train(recipe, settings)
    assert outcome("run") == outcome("whole")
