"""Servers as samplers. The stand-ins draw as the local engine does, so that is the oracle."""

import itertools
import threading
import time
from pathlib import Path

import pytest

import burnish
from burnish.utils.errors import ServiceUnavailable
from tests.helpers import tiny
from tests.helpers.engine_runs import GENERATE, LORA, assert_same_training, on, shorten_responses
from tests.helpers.fake_engines import Refusal, StandInEngine
from tests.helpers.training import by_position, lines, train_with

pytestmark = pytest.mark.slow


def at_response(server, number, act):
    """Act when the server is asked for that response, of which the first is a trial."""
    counter = itertools.count(1)
    server.before = lambda route, body: route in GENERATE and next(counter) == number and act()


@pytest.fixture
def recipe(recipe):
    return shorten_responses(recipe)


@pytest.fixture(params=["vllm", "sglang"])
def server(request, model_folder):
    with StandInEngine(request.param, model_folder()) as server:
        yield server


@pytest.mark.parametrize("settings", [["engine.sleep=true"], [LORA]], ids=["full", "adapter"])
def test_two_replicas_train_as_the_local_engine_does(recipe, server, settings):
    common = ["train.steps=2", "data.eval=test.jsonl", "eval.limit=2", "sampling.top_p=0.9"]
    common += [setting for setting in settings if setting == LORA]
    local = burnish.train(recipe, [*common, "output=local"]).metrics
    with StandInEngine(server.kind, server.folder) as other:
        burnish.train(recipe, [*common, *settings, *on(server, other)])
    metrics = assert_same_training("run", "local")
    assert metrics[-1]["eval_reward"] == local[-1]["eval_reward"]
    assert all(line["sampler_gap"] < 1e-4 and "entropy" not in line for line in metrics)
    for replica in (server, other):
        assert sum(route in GENERATE for route in replica.routes) > 8
        assert not replica.adapters and not replica.asleep
        slept = {"/sleep", "/release_memory_occupation"} & {*replica.routes}
        assert bool(slept) == ("engine.sleep=true" in settings)
    assert not Path("run/serving").exists()


def test_log_probabilities_are_tempered_or_the_server_is_refused(recipe, server):
    settings = ["sampling.temperature=0.6", "train.steps=1", *on(server)]
    server.tempered = False
    with pytest.raises(burnish.InputError, match=r"processed_logprobs|ORIGINAL_LOGPROB"):
        burnish.train(recipe, settings)
    server.tempered = True
    assert burnish.train(recipe, settings).metrics[0]["sampler_gap"] < 1e-4


def test_a_vllm_that_reports_truncated_log_probabilities_is_refused(recipe, vllm):
    vllm.tempered = True
    with pytest.raises(burnish.InputError, match="raw_logprobs"):
        burnish.train(recipe, ["sampling.top_k=5", *on(vllm)])


def test_a_servers_own_stop_token_ends_nothing(recipe, server):
    server.own_stop = tiny.VOCABULARY.index("7")
    burnish.train(recipe, ["train.steps=1", "sampling.max_new_tokens=10", *on(server)])
    samples = lines("run/samples.jsonl")
    assert any("7" in sample["response"][:-1] for sample in samples)
    assert all(s["tokens"] == 10 or s["stop_reason"] == "stop" for s in samples)


@pytest.mark.parametrize("weights", [[], [LORA]], ids=["full", "adapter"])
def test_a_suppressed_sync_stops_the_run_even_at_a_tiny_rate(recipe, server, weights):
    syncs = {"/collective_rpc", "/update_weights_from_disk"}
    syncs |= {"/v1/load_lora_adapter", "/load_lora_adapter_from_tensors"}
    settings = [*weights, *on(server), "optimizer.lr=1e-9", "train.steps=2"]
    at_response(server, 2, lambda: server.ignored.update(syncs))
    with pytest.raises(
        ServiceUnavailable, match=f"{server.url} serves stale weights: it was sent version 1"
    ):
        train_with(recipe, by_position, *settings)
    assert len(lines("run/metrics.jsonl")) == 1


@pytest.mark.parametrize(
    ("server", "weights"), [("vllm", []), ("sglang", [LORA])], indirect=["server"]
)
def test_a_server_that_restarts_in_mid_rollout_gets_the_weights_again(
    recipe, server, weights, caplog
):
    at_response(server, 15, server.restart)
    result = train_with(recipe, by_position, *weights, "train.steps=2", *on(server))
    assert result.metrics[1]["sampler_gap"] < 1e-5
    assert "Sending the weights again" in caplog.text


def test_a_brief_outage_and_slow_work_are_waited_for(recipe, vllm):
    def slow(completions, **_):
        time.sleep(0.7)
        return by_position(completions)

    statuses = iter([None] * 9 + [503] * 3)
    vllm.refuses = lambda body: next(statuses, None)
    at_response(vllm, 9, lambda: time.sleep(0.7))
    result = train_with(recipe, slow, "train.steps=1", "engine.timeout=0.5", *on(vllm))
    assert result.metrics[0]["unscored"] == 0 and next(statuses, "used") == "used"


@pytest.mark.parametrize(
    ("stuck", "message"),
    [
        (None, r"has been down for 0\.5 s \(engine.timeout\): it answered with status 503"),
        (GENERATE, r"gave no result in 1 seconds \(engine.max_wait\)"),
        ((*GENERATE, "/v1/models"), r"has been down for 0\.5 s \(engine.timeout\): it gave no"),
    ],
    ids=["failing", "stuck", "frozen"],
)
def test_a_dead_replica_is_named_and_the_run_resumes(recipe, vllm, stuck, message):
    def dead(route, body):
        if not stuck:
            raise Refusal(503)
        if route in stuck:
            revived.wait(60)

    revived, limits = threading.Event(), ["engine.timeout=0.5", "engine.max_wait=1"]
    with StandInEngine("vllm", vllm.folder) as other:
        at_response(other, 7, lambda: setattr(other, "before", dead))
        with pytest.raises(ServiceUnavailable, match=f"{other.url} {message}"):
            burnish.train(recipe, ["train.steps=2", *limits, *on(vllm, other)])
        revived.set()
    assert Path("run/checkpoints/step-1").is_dir()
    assert len(burnish.train(recipe, ["train.steps=2", *on(vllm)]).metrics) == 2


def test_a_server_that_does_not_suit_the_recipe_is_refused(recipe, vllm, model_folder):
    with pytest.raises(burnish.InputError, match="is in fact vllm"):
        burnish.train(recipe, [*on(vllm), "engine.name=sglang"])
    vllm.context = 8
    with pytest.raises(burnish.InputError, match="reads at most 8 tokens"):
        burnish.train(recipe, on(vllm))
    with StandInEngine("sglang", tiny.save_model("other", initializer_range=0.5)) as other:
        with pytest.raises(burnish.InputError, match="computes another model"):
            burnish.train(recipe, [LORA, *on(other)])
        other.keeps_weights_asleep = False
        with pytest.raises(ServiceUnavailable, match="enable-weights-cpu-backup"):
            burnish.train(recipe, ["engine.sleep=true", *on(other)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["engine.name=local", "engine.replicas=2"], "replicas needs a server"),
        (["engine.url=http://127.0.0.1:1", "engine.replicas=2"], "that Burnish starts"),
        (["engine.url=127.0.0.1:1"], "must start with http"),
        (["engine.replicas=2", "engine.devices=[1, 1]"], "2 different GPUs"),
        (["engine.args=[--port, 1]"], "decides --port itself"),
        (["engine.args=--max-num-seqs 4"], "each item is one word"),
        (["engine.tensor_parallel=3"], "divides the model's 4 heads"),
        (["sampling.temperature=0.7", "sampling.top_p=0.9"], "sampling.top_p: vLLM reports"),
        (["engine.name=sglang", "sampling.repetition_penalty=1.1"], "after the penalty"),
        (["engine.name=sglang", "model.lora.rslora=true"], "rslora: SGLang would scale"),
        ([LORA, "model.quantization=nf4"], "model.quantization: a server would sample"),
        (
            [LORA, "device=cuda", "train.max_memory=16GB"],
            "on a GPU, vLLM cannot run an adapter in fp32",
        ),
        (["model.lora.dora=true"], "model.lora.dora: a server"),
        (["model.lora.train_tokens=[a]"], "model.lora.train_tokens: a server"),
    ],
)
def test_plan_refuses_what_a_server_cannot_do(recipe, settings, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.plan(recipe, ["engine.name=vllm", *settings])


def test_plan_needs_no_server(recipe):
    settings = ["engine.name=vllm", "engine.command=./absent"]
    local, served = burnish.plan(recipe), burnish.plan(recipe, settings)
    assert local.memory["cache"] > served.memory["cache"] == 0
    assert [p.recipe["method"]["importance"] for p in (local, served)] == ["none", "token"]
    assert any("no program ./absent" in warning for warning in served.warnings)
    with pytest.raises(burnish.InputError, match=r"no program \./absent"):
        burnish.train(recipe, settings)


def test_a_teacher_is_not_overwritten_with_its_student(recipe, vllm):
    settings = ["method.name=distill", f"method.teacher={vllm.url}/v1", *on(vllm)]
    with pytest.raises(burnish.InputError, match="is the teacher too"):
        burnish.plan(recipe, settings)
