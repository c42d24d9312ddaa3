import json
import math
import re
from contextlib import AsyncExitStack, closing
from itertools import cycle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import burnish
from burnish.algorithms.policy_gradient import PolicyGradient
from burnish.config.environment import EnvironmentConfig
from burnish.config.rewards import RewardConfig
from burnish.data import Prompt
from burnish.rewards import RewardContext, WeightedRewards
from burnish.rewards.environments import EnvRunner
from burnish.rewards.environments.calculator import Calculator
from burnish.rewards.model import ModelReward
from burnish.rollouts.generator import TrajectoryGenerator
from burnish.rollouts.multi_turn import MultiTurnRunner
from burnish.rollouts.scheduler import Scheduler
from burnish.rollouts.trajectory import flatten_groups
from burnish.sampling import Response, SamplingParams
from burnish.sampling.session import BlockingSession
from burnish.trainer import Trainer
from tests.helpers import texts, tiny
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.scripted_models import TEMPLATES
from tests.helpers.training import interrupt_at, lines, outcome

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", "function": Calculator.tools[0]}]
CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "6 * 7"}}</tool_call>'


def encoder_of(name):
    return texts.encoder(name if name == "chatml" else (TEMPLATES / f"{name}.jinja").read_text())


def generator_of(settings, encoder, max_length, rewards=None):
    runner = MultiTurnRunner(
        EnvRunner(settings), encoder, max_length, scheduler := Scheduler(lockstep=True)
    )
    return TrajectoryGenerator(encoder.parser, rewards or WeightedRewards([]), scheduler, runner)


def play(encoder, replies, environment="calculator", max_length=4096, **settings):
    """One episode, in which the model says these things, letter by letter where it can."""
    tokenizer, prompts, replies = encoder.tokenizer, [], iter(replies)
    stop = encoder.template.end_of_turn

    def sample(requests, sampling):
        prompts.append(requests[0].prompt)
        pieces = re.findall(r"<\|\w+\|>|.", next(replies), re.DOTALL)
        ids = (*(i for p in pieces for i in tokenizer.encode(p, add_special_tokens=False)), stop)
        ids = ids[: sampling.max_new_tokens]
        return [[Response.of(ids, (0.0,) * len(ids), sampling, 0)]]

    settings = EnvironmentConfig(name=environment, **{"max_tokens": 2000} | settings)
    problem = Prompt("What is 6 * 7?", (), "42", {}, "line 1")
    with closing(generator_of(settings, encoder, max_length)) as generator:
        params = SamplingParams(999, frozenset([stop]))
        work = generator.generate([(0, problem)], 1, params, None, AsyncExitStack())
        (transcript,) = generator.scheduler.run(work, BlockingSession(sample))
    return transcript, prompts


def trained_in(transcript, encoder):
    marked = [texts.marked(sequence, encoder) for sequence in transcript.sequences]
    return [re.findall("⟦(.*?)⟧", text, re.DOTALL) for text in marked]


@pytest.mark.parametrize("name", ["chatml", "qwen2_5", "qwen3_instruct_2507"])
def test_a_tool_call_goes_through_the_template_and_only_replies_are_trained(name):
    encoder, said = encoder_of(name), ["In blue: " + CALL, "It is 42."]
    transcript, prompts = play(encoder, said)
    call, result, answer = transcript.messages
    assert (call["content"], result["content"], transcript.text) == ("In blue:", "42", said[1])
    assert trained_in(transcript, encoder) == [[reply + "<|im_end|>" for reply in said]]
    chat = [{"role": "user", "content": "What is 6 * 7?"}, call, result]
    rendered = encoder.template.render(chat, TOOLS, prompt=True)
    after_call = encoder.tokenizer.decode(prompts[1]).partition(CALL)[2]
    assert after_call == rendered.rpartition("</tool_call>")[2]
    # Tokenised again, " blue" would become one token.
    assert prompts[1][len(prompts[0]) :][: len(said[0])] == transcript.tokens[: len(said[0])]
    assert (transcript.finish_reason, answer["content"]) == ("stop", said[1])


class Nagging:
    def reset(self, messages, row, seed): ...

    def step(self, reply):
        return "Sure?", 1.0, False


def test_a_template_that_drops_reasoning_gives_a_sequence_for_each_turn():
    encoder, said = encoder_of("qwen3"), [f"<think>\nr{n}\n</think>\n\nOak" for n in (1, 2)]
    transcript, prompts = play(encoder, said, Nagging, max_turns=2)
    assert trained_in(transcript, encoder) == [[reply + "<|im_end|>"] for reply in said]
    assert "r1" not in encoder.tokenizer.decode(prompts[1])
    assert (transcript.finish_reason, transcript.env_rewards) == ("turns", {"environment": 2.0})


@given(st.integers(1, 90), st.integers(110, 200))
def test_no_episode_passes_its_limits(budget, max_length):
    settings = {"max_tokens": budget, "max_length": max_length, "max_turns": 50}
    transcript, prompts = play(texts.ENCODER, ["A long reply"] * 50, Nagging, **settings)
    (sequence,) = transcript.sequences
    assert sequence.targets[-1] < min(max_length, len(prompts[0]) + budget)
    assert [sequence.tokens[index] for index in sequence.targets] == list(transcript.tokens)
    assert transcript.finish_reason == "length"


def test_a_gigantic_observation_ends_the_episode_without_being_tokenised_whole():
    class Verbose(Nagging):
        def step(self, reply):
            return "ab " * 300_000, 0, False

    transcript, _ = play(texts.ENCODER, ["Oak"], Verbose)
    assert transcript.finish_reason == "length" and transcript.added < 100_000


class Secretive(Nagging):
    def reset(self, messages, row, seed):
        return row.get("opening", "Secret")


class Gymnastic(Nagging):
    def step(self, reply):
        return "Sure?", 1.0, False, False, {}


def judged(environment, rewards=(), rows=({},), steps=(0,), says=("Oak",), encoder=texts.ENCODER):
    """The last step's outcomes, with a response for each of `says`. None never ends its turn."""
    tokenizer, stop = encoder.tokenizer, encoder.template.end_of_turn

    def respond(request, text, limit):
        assert len(request.prompt) + limit <= 200
        ids = (*tokenizer.encode(text, add_special_tokens=False), stop) if text else (9,) * limit
        return Response(ids, (0.0,) * len(ids), "stop" if text else "length", 0)

    texts_in_turn = cycle(says)

    def sample(requests, sampling):
        """Only the first turn comes for every response, and in their order."""
        is_first = requests[0].prompt.count(stop) < 2
        text = next(texts_in_turn) if is_first else next(filter(None, says))
        return [[respond(requests[0], text, sampling.max_new_tokens)]]

    settings = EnvironmentConfig(name=environment, max_turns=2, max_tokens=100)
    problems = [(0, Prompt("The row's", (), "42", row, "line 1")) for row in rows]
    sampling = SamplingParams(30, frozenset([stop]))
    with (
        closing(WeightedRewards(rewards, tokenizer=tokenizer)) as scorers,
        closing(generator_of(settings, encoder, 200, scorers)) as generator,
    ):
        for step in steps:
            work = generator.scored_groups(problems, len(says), sampling, RewardContext(step))
            groups = generator.scheduler.run(work, BlockingSession(sample))
    return flatten_groups(groups)


def test_scorers_read_the_chat_that_took_place(recipe):
    seen, opening = [], "<|user|>Secret<|end|>\n<|assistant|>"
    (only,) = judged(Secretive, [lambda queries, prompts, _: seen.extend(prompts + queries) or [1]])
    assert seen == [opening, f"{opening}Oak<|end|>\n<|user|>Sure?<|end|>\n<|assistant|>Oak<|end|>"]
    config = tiny.plain(tiny.save_model("scorer")).config
    config.update({"architectures": ["LlamaForSequenceClassification"], "num_labels": 1})
    config.save_pretrained("scorer")
    read = ModelReward(RewardConfig.of("scorer"), "cpu")._render(only.reward_input).text
    assert read == "<s>u:Secret\na:Oak\nu:Sure?\na:Oak\n"


def test_the_format_grader_sees_a_think_tag_that_the_template_opened():
    encoder = texts.encoder(texts.SIMPLE.replace("<|assistant|>", "<|assistant|><think>"))
    (only,) = judged(Secretive, ["format"], says=["Hm</think>Oak"], encoder=encoder)
    assert only.score.parts["format"] == 1


@pytest.mark.parametrize(("theirs", "total"), [(0.5, 2.5), (None, 2.0), (math.nan, None)])
def test_only_a_failed_reward_costs_the_environments_own(theirs, total):
    (only,) = judged(Nagging, [lambda completions: [theirs]])
    assert (only.score.reward, only.unscored) == (total, total is None)


def test_the_calculator_gives_no_reward_that_could_stand_alone():
    assert play(encoder_of("chatml"), ["42"])[0].env_rewards is None


def test_a_long_chat_is_not_sampled_beyond_the_context_for_a_neighbours_sake():
    rows = [{"opening": "x" * 183}, {"opening": "x"}, {"opening": "x" * 173}]
    together = [o.tokens for o in judged(Secretive, rows=rows, says=[None])]
    assert together == [judged(Secretive, rows=[r], says=[None])[0].tokens for r in rows]
    assert [*map(len, together)] == [6, 30, 16]


def test_a_reset_that_fails_is_fatal_only_before_any_step():
    rows = [{"opening": []}]
    assert judged(Secretive, rows=rows, steps=[2])[0].unscored
    with pytest.raises(burnish.InputError, match="unusable"):
        judged(Secretive, rows=rows)


def test_episodes_that_were_cut_off_do_not_hide_a_broken_step():
    says = [None, None, "Oak"]
    with pytest.raises(burnish.InputError, match="step must return"):
        judged(Gymnastic, says=says)
    with pytest.raises(burnish.TrainingError, match="3 rollouts failed"):
        judged(Gymnastic, says=says, steps=[1, 2, 3])


def test_what_the_environment_says_is_spent_too_and_a_cut_spends_all():
    whole, cut = judged(Nagging, says=["Oak", None])
    assert (len(whole.tokens), whole.tokens_spent) == (8, 25)
    assert (len(cut.tokens), cut.tokens_spent) == (30, 100)


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("-(2 + 3) * 4", "-20"),
        ("0.1 + 0.2", "0.3"),
        ("1 / 0", "Error"),
        ("9 ** 9", "Error"),
        (7, "Error"),
    ],
)
def test_the_calculator(expression, result):
    call = {"function": {"name": "calculator", "arguments": {"expression": expression}}}
    (observation,), _, done = Calculator().step({"tool_calls": [call]})
    assert observation.partition(":")[0] == result and not done


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_game_is_learned_and_resumes_bit_for_bit(recipe, game, monkeypatch, method):
    settings = [*game, "train.steps=14", "train.batch_size=4", "method.group_size=8"]
    settings += [
        f"method.name={method}",
        "optimizer.lr=3e-3",
        "data.eval=test.jsonl",
        "eval.samples=8",
    ]
    settings += ["environment.max_tokens=40"]
    first, *_, last = burnish.train(recipe, [*settings, "output=whole"]).metrics
    assert last["eval_reward"] > first["eval_before_reward"] + 0.3
    assert last["turns"] > 1.5 and last["sampler_gap"] < 1e-5
    interrupt_at(monkeypatch, PolicyGradient, "step", 6)
    with pytest.raises(burnish.Interrupted):
        burnish.train(recipe, settings)
    burnish.train(recipe, settings)
    assert outcome("run") == outcome("whole")


def test_async_steps_and_a_recipes_rewards_join_in(recipe, game, monkeypatch):
    game = [*game, "environment.max_tokens=40", "reward=[rewards.py:length]"]
    Path("rewards.py").write_text(
        "def length(completions, **_): return [len(c) for c in completions]"
    )
    trained, update = [], Trainer.forward_backward
    monkeypatch.setattr(
        Trainer, "forward_backward", lambda *a, **k: trained.extend(a[1]) or update(*a, **k)
    )
    burnish.train(recipe, [*game, "output=plain"])
    burnish.train(recipe, [*game, "environment.name=games.py:Async", "environment.concurrency=4"])
    assert outcome("run") == outcome("plain")
    for sample in lines("run/samples.jsonl"):
        assert sample["reward"] == sample["rewards"]["environment"] + len(sample["messages"])
    marked = [
        texts.marked(e.sequences[0], texts.Encoder(tiny.tokenizer(), None, 0)) for e in trained
    ]
    assert any(re.search(r"⟧u:again \d+</s>a:⟦", text) for text in marked)


def test_a_server_scores_only_the_turns(recipe, game):
    settings = [*game, "environment.max_tokens=40", "method.name=distill", "train.steps=1"]
    with StandInEngine("sglang", "model") as server:
        (line,) = burnish.train(recipe, [*settings, f"method.teacher={server.url}"]).metrics
    assert line["turns"] > 1 and abs(line["teacher_divergence"]) < 1e-5


def test_failures_are_left_out_and_counted_and_stop_the_run_if_they_persist(recipe, game, caplog):
    settings = [*game, "data.shuffle=false", "train.steps=5", "sampling.max_new_tokens=60"]
    with pytest.raises(burnish.TrainingError, match=r"OSError at .*games\.py.*3 rollouts failed"):
        burnish.train(recipe, [*settings, "environment.args.fails=[1, 4, 5, 6, 7, 8, 9]"])
    first = lines("run/metrics.jsonl")[0]
    assert first["environment_failures"] == first["unscored"] == 4
    assert "4 of 8 episodes are left out" in caplog.text
    assert [s["reward"] is None for s in lines("run/samples.jsonl")[:8]] == [False] * 4 + [True] * 4
    assert json.loads(Path("run/checkpoints/step-4/state.json").read_text())["step"] == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["environment=calculater"], "Did you mean 'calculator'"),
        (["environment=calculator"], "reward: required"),
        (["environment=calculator", "reward=math"], r"it has tools.*chatml"),
        (["environment=games.py:NoStep"], r"needs a method step\(self, reply\)"),
        (["environment=games.py:Deaf"], r"needs a method step\(self, reply\)"),
        (["environment=games.py:factory"], r"needs a method step\(self, reply\)"),
        (["environment=games.py:Terse"], r"must return \(observation, reward, done\)"),
        (["environment.args.colour=1"], r"environment\.args.*colour"),
        (["environment.max_tokens=512"], "leaves no room"),
    ],
)
def test_a_wrong_environment_is_explained(recipe, game, settings, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.train(recipe, [*game, *settings])


def test_plan_shows_what_the_model_will_read(recipe, game):
    ((sequence,),) = burnish.plan(recipe, [*game, "data.shuffle=false"], samples=1).samples
    assert re.fullmatch(r"<s>u:row 0, \d+</s>a:", sequence["pieces"][0]["text"])


def test_plan_tries_a_reward_on_turns(recipe, game):
    Path("rewards.py").write_text(
        "def last(completions, **_): return [len(c[-1]['content']) for c in completions]"
    )
    report = burnish.plan(recipe, [*game, "reward=rewards.py:last"], load_weights=False)
    assert re.search(r"gives (\d+) to the response '\d+'", report.rewards[0])
    assert "The replies were made up" in report.episode[1]


def test_an_episode_that_is_cut_off_gets_the_whole_length_penalty(recipe, game):
    settings = ["method.overlong_buffer=2", "sampling.max_new_tokens=2", "train.steps=1"]
    burnish.train(recipe, [*game, *settings])
    cut = [s for s in lines("run/samples.jsonl") if s["stop_reason"] == "length"]
    assert {sample["length_penalty"] for sample in cut} == {-1}
