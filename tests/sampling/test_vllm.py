"""Against the real vLLM, which `make test-engines` installs and names in BURNISH_TEST_VLLM."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import burnish
from burnish.sampling import Request, SamplingParams
from burnish.sampling.remote.client import WeightSnapshot
from burnish.sampling.remote.logprobs import connect
from burnish.sampling.remote.pool import ReplicaPool
from burnish.sampling.remote.process import ServerProcess
from burnish.sampling.remote.replica import Replica, ReplicaLimits
from burnish.sampling.remote.session import RemoteSession
from burnish.sampling.remote.vllm import VllmClient
from burnish.utils.errors import ServiceUnavailable
from tests.helpers import tiny, vision
from tests.helpers.agents import AGENTS
from tests.helpers.real_vllm import (
    ARGS,
    DTYPE,
    GAP,
    LAYERS,
    LONG_PROMPT,
    ON_GPU,
    PRECISION,
    OnAPort,
    on_pictures,
    plain_logprobs,
)
from tests.helpers.training import by_position, lines, start, train_with

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A trained adapter, merged. Its generation defaults would make every response alike."""
    folder = tmp_path_factory.mktemp("exported")
    base = tiny.save_model(folder / "base", head_dim=64, tie_word_embeddings=False)
    recipe = {
        "model": {"name": base, "lora": {"rank": 4}},
        "method": {"name": "sft"},
        "data": {"train": [{"question": f"row {n}", "answer": f"{n}"} for n in range(8)]},
        "train": {"steps": 2},
        "optimizer": {"lr": 1e-2},
        "device": "cpu",
        "precision": "fp32",
        "output": folder / "run",
    }
    burnish.train(recipe)
    burnish.export(folder / "run", folder / "model", merge=True)
    path = folder / "model/generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_sample": True, "top_k": 1}))
    return str(folder / "model")


@pytest.fixture
def model_folder(exported):
    """What the `recipe` fixture trains."""
    return lambda: exported


@pytest.fixture(scope="module")
def running(program, exported):
    """A server as a user would start it, and a client of our own."""
    command = [program, "serve", exported, "--dtype", DTYPE, "--enable-lora", *LAYERS, *ARGS]
    command += ["--gpu-memory-utilization", "0.3", "--enable-sleep-mode"] if ON_GPU else []
    process = ServerProcess(OnAPort, command, {}, Path(exported).with_name("vllm.log"))
    try:
        replica = Replica(VllmClient, process, ReplicaLimits(slots=16, timeout=60, max_wait=900))
        with closing(ReplicaPool([replica])) as fleet:
            fleet.connect()
            yield process.address.url, fleet
    finally:
        process.ask_to_stop()
        process.wait()


@pytest.fixture
def url(running, exported):
    yield running[0]
    running[1].load(replace(weights_in(exported), label="default"), wake=True)


def weights_in(folder):
    return WeightSnapshot(Path(folder).resolve(), f"test-{Path(folder).name}", "test", 0, False)


@torch.no_grad()
def test_an_exported_model_is_served_as_transformers_runs_it(url, exported):
    with closing(connect(url)) as server:
        served = server.logprobs(LONG_PROMPT, 1)
        chat = {"messages": [{"role": "user", "content": "row 3"}], "max_tokens": 4}
        chat |= {"return_token_ids": True}
        reply = httpx.post(f"{url}/v1/chat/completions", json=chat, timeout=120)
    assert served == pytest.approx(plain_logprobs(exported, LONG_PROMPT, 1), abs=GAP)
    assert reply.json()["prompt_token_ids"] == tiny.tokenizer().encode("u:row 3\na:")


def test_seeds_repeat_stop_ids_hold_and_the_checkpoints_defaults_do_not(url, running, exported):
    fleet, weights = running[1], weights_in(exported)
    fleet.load(weights, wake=False)
    settings = SamplingParams(12, frozenset(range(4, 10)), top_p=0.9, repetition_penalty=1.2)
    (group,) = RemoteSession(fleet, weights, None)([Request((1, 20), tuple(range(16)))], settings)
    ((alone,),) = RemoteSession(fleet, weights, None)([Request((1, 20), (5,))], settings)
    assert alone.tokens == group[5].tokens and len({r.tokens for r in group}) > 8
    assert any(response.stop_reason == "stop" for response in group)
    for response in group:
        assert settings.stop_ids.isdisjoint(response.tokens[:-1])
        assert response.stop_reason == "stop" or len(response.tokens) == 12
        expected = plain_logprobs(exported, (1, 20, *response.tokens), 2)
        assert response.logprobs == pytest.approx(expected, abs=GAP)


def test_new_weights_outlast_sleep_and_a_cached_prompt(url, running, exported, tmp_path):
    fleet, request = running[1], Request(LONG_PROMPT, (0,))
    greedy = SamplingParams(1, temperature=0)
    fleet.load(old := weights_in(exported), wake=False)
    ((before,),) = RemoteSession(fleet, old, None)([request], greedy)
    model = tiny.plain(tiny.save_model(tmp_path / "new", head_dim=64, tie_word_embeddings=False))
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    hidden = model.model(torch.tensor([LONG_PROMPT])).last_hidden_state[0, -1].detach()
    model.lm_head.weight.data[7] = 5 * hidden / hidden.square().sum()
    model.save_pretrained(tmp_path / "new")
    new = replace(weights_in(tmp_path / "new"), version=1)
    for wake in (False, True):
        fleet.load(new, wake)
        ((after,),) = RemoteSession(fleet, new, None)([request], greedy)
        assert before.tokens != after.tokens == (7,)
        expected = plain_logprobs(new.folder, (*LONG_PROMPT, 7), len(LONG_PROMPT))
        assert after.logprobs == pytest.approx(expected, abs=GAP)
        fleet.sleep()


@pytest.mark.parametrize("weights", [[], ["model.lora.rank=4"]], ids=["full", "adapter"])
def test_grpo_learns_from_what_the_server_samples(recipe, url, exported, weights):
    settings = [*weights, "engine.name=vllm", f"engine.url={url}", "train.steps=8"]
    settings += ["train.batch_size=4", f"optimizer.lr={1e-2 if weights else 3e-3}"]
    metrics = burnish.train(recipe, settings).metrics
    gaps = [line["sampler_gap"] for line in metrics if line["tied_share"] < 1]
    assert len(gaps) > 3 and max(gaps) < GAP
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.3
    assert len(httpx.get(f"{url}/v1/models").json()["data"]) == 1
    with closing(connect(url)) as server:  # It has its own weights again.
        served = server.logprobs(LONG_PROMPT, 1)
    assert served == pytest.approx(plain_logprobs(exported, LONG_PROMPT, 1), abs=GAP)


@pytest.mark.parametrize("ahead", ["engine.lag=0", "engine.lag=1", "engine.max_staleness=1"])
def test_an_agent_that_forks_is_trained_and_evaluated(recipe, url, ahead):
    Path("agent.py").write_text(AGENTS)
    settings = ["agent=agent.py:forks", "reward=[]", "engine.name=vllm", f"engine.url={url}"]
    metrics = burnish.train(recipe, [*settings, ahead, "data.eval=test.jsonl"]).metrics
    assert {(line["turns"], line["agent_failures"]) for line in metrics} == {(4, 0)}
    fresh = [line["sampler_gap"] for line in metrics if not line.get("stale_updates")]
    assert max(fresh) < GAP and (len(fresh) == 4) == ahead.endswith("0")
    (task,) = burnish.evaluate(
        "run", "held_out", engine={"name": "vllm", "url": url}
    ).tasks.values()
    assert task.counts["responses"] == 6 and task.counts["unscored"] == 0


def test_a_token_is_drawn_from_those_allowed(url, running, exported):
    running[1].load(weights := weights_in(exported), wake=False)
    request = Request((1, 20), tuple(range(16)), allowed=(7, 30))
    (group,) = RemoteSession(running[1], weights, None)([request], SamplingParams(1))
    assert {response.tokens for response in group} <= {(7,), (30,)}


def test_an_adapter_whose_names_match_no_layer_is_refused(recipe, url):
    train_with(recipe, by_position, "model.lora.rank=4", "train.steps=1", "optimizer.lr=1e-9")
    task = {"name": "own", "data": "train.jsonl", "reward": "exact", "max_new_tokens": 2}
    engine = {"name": "vllm", "url": url}
    burnish.evaluate("run", task, engine=engine)
    tensors = load_file(path := "run/model/adapter_model.safetensors")
    save_file({k.replace(".layers.", ".text.layers."): v for k, v in tensors.items()}, path)
    with pytest.raises(burnish.InputError, match="loads the adapter but ignores it"):
        burnish.evaluate("run", task, engine=engine)


def test_a_suppressed_sync_stops_the_run(recipe, url, monkeypatch):
    async def dropped(*arguments):
        pass

    def reward(completions, **_):
        monkeypatch.setattr(VllmClient, "load", dropped)
        return by_position(completions)

    with pytest.raises(ServiceUnavailable, match="serves stale weights"):
        train_with(recipe, reward, "engine.name=vllm", f"engine.url={url}", "optimizer.lr=1e-9")
    monkeypatch.undo()


def test_untempered_log_probabilities_are_refused(recipe, url):
    with pytest.raises(burnish.InputError, match="--logprobs-mode processed_logprobs"):
        burnish.train(recipe, ["engine.name=vllm", f"engine.url={url}", "sampling.temperature=0.7"])


def test_it_teaches_as_the_same_model_does_locally(recipe, url, exported):
    settings = ["method.name=distill", f"model.name={tiny.save_model('student')}", "train.steps=2"]
    local, served = (
        burnish.train(recipe, [*settings, f"method.teacher={teacher}", f"output={output}"]).metrics
        for output, teacher in (("local", exported), ("served", url))
    )
    for own, other in zip(local, served, strict=True):
        assert other["teacher_divergence"] == pytest.approx(own["teacher_divergence"], abs=10 * GAP)


def own_server(program):
    settings = ["engine.name=vllm", f"engine.command={program}", f"engine.args={json.dumps(ARGS)}"]
    return settings + (["device=cuda", "engine.memory_share=0.3"] if ON_GPU else [])


def test_burnish_starts_a_server_for_an_adapter_with_a_temperature(recipe, program):
    settings = ["model.lora.rank=4", "sampling.temperature=0.7", "engine.sleep=true"]
    settings += [f"precision={PRECISION}"]
    before = psutil.Process().children(recursive=True)

    def listing_ports(completions, **_):
        for server in {*psutil.Process().children(recursive=True)} - {*before}:
            ports.update(
                c.laddr for c in server.net_connections() if c.status == psutil.CONN_LISTEN
            )
        return by_position(completions)

    ports = set()
    result = train_with(
        recipe, listing_ports, *settings, "data.eval=test.jsonl", *own_server(program)
    )
    assert {port.ip for port in ports} <= {"127.0.0.1"}
    assert max(line["sampler_gap"] for line in result.metrics) < GAP
    assert {*psutil.Process().children(recursive=True)} <= {*before}


def test_a_killed_run_with_a_lag_leaves_no_server_and_resumes(recipe, program):
    settings = ["engine.lag=1", "train.save_every=2", "train.steps=12", *own_server(program)]
    process = start("train", recipe, *settings)
    try:
        assert any(line.startswith("step 4/") for line in process.stderr)  # Step 3 is on disk.
        servers = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.communicate()
    _, left = psutil.wait_procs(servers, timeout=30)
    assert len(servers) > 2 and all(p.status() == psutil.STATUS_ZOMBIE for p in left)
    before = lines("run/metrics.jsonl")
    metrics = burnish.train(recipe, settings).metrics
    assert [line["stale_updates"] for line in metrics] == [0] + [1] * 11
    assert metrics[2]["reward"] == before[2]["reward"] and metrics[0]["sampler_gap"] < GAP


def test_a_loop_of_ones_own_samples_on_a_server_that_it_starts(recipe, program):
    model, chat = burnish.load_recipe(recipe).model.name, [{"role": "user", "content": "row 1"}]
    engine = {"name": "vllm", "command": program, "args": ARGS}
    with burnish.Trainer(model, precision=PRECISION, max_length=64) as trainer:
        sampler = trainer.sampler(engine)
        for step in range(3):
            (group,) = sampler.sample([chat], 4, max_new_tokens=6, temperature=0.7, seed=step)
            episodes = [burnish.Episode.from_response(r, advantage=i) for i, r in enumerate(group)]
            found = trainer.forward_backward(episodes[1:], "ppo").target_logprobs
            for response, logprobs in zip(group[1:], found, strict=True):
                assert response.logprobs == pytest.approx(logprobs.tolist(), abs=10 * GAP)
            trainer.optim_step(1e-3)


def test_a_server_that_burnish_starts_returns_the_routing_that_is_replayed(
    program, tmp_path, monkeypatch
):
    """The long prompt is cached for all responses but the first."""

    async def only_label(client, label, folder):
        await client.post("/update_weight_version", new_version=label)

    if not ON_GPU:  # It would not pack the experts again. It has these weights from its start.
        monkeypatch.setattr(VllmClient, "load_model", only_label)
        monkeypatch.setattr("burnish.sampling.remote.checks.EngineSpec._missing_here", lambda _: ())
    sizes = {"head_dim": 64, "num_hidden_layers": 3, "num_local_experts": 8, "mlp_only_layers": [0]}
    model = tiny.save_model(tmp_path / "model", "qwen3_moe", **sizes)
    with burnish.Trainer(model, precision=PRECISION, max_length=400) as trainer:
        remote = trainer.sampler({"name": "vllm", "command": program, "args": ARGS})
        (group,) = remote.sample([LONG_PROMPT], 3, max_new_tokens=6, seed=0)
        episodes = [burnish.Episode.from_response(r, advantage=1.0) for r in group]
        found = trainer.forward_backward(episodes, "ppo").target_logprobs
    for response, logprobs in zip(group, found, strict=True):
        tokens = torch.tensor([[*LONG_PROMPT, *response.tokens[:-1]]])
        scores = tiny.plain(model)(tokens, output_router_logits=True).router_logits
        expected = torch.stack(scores, 1).topk(2).indices.sort().values.numpy()
        assert (np.sort(response.routing) == expected).mean() > (0.9 if ON_GPU else 0.999)
        assert response.logprobs == pytest.approx(logprobs.tolist(), abs=10 * GAP)


def test_rl_with_images_follows_a_vision_tower_that_is_trained(recipe, program):
    """Each step shows the same pictures, so features that the server kept would be stale."""
    model = vision.save_model("idefics", "idefics3", head_dim=64)
    settings = [*on_pictures(model), "train.steps=3", "optimizer.lr=3e-3"]
    metrics = train_with(recipe, by_position, *settings, *own_server(program)).metrics
    assert all(line["sampler_gap"] < 10 * GAP < line["grad_norm"] for line in metrics)


def test_an_adapter_is_evaluated_on_images_as_by_the_local_engine(recipe, program):
    model = vision.save_model("idefics", "idefics3", head_dim=64)
    settings = ["model.lora.rank=4", "model.freeze_vision=true", "optimizer.lr=1e-2"]
    train_with(recipe, by_position, *on_pictures(model), *settings, "train.steps=1")
    task = {"name": "own", "data": "pictures.jsonl", "reward": "exact", "max_new_tokens": 6}
    task |= {"temperature": 0}

    def responses(engine):
        found = burnish.evaluate("run", task, engine=engine, precision=PRECISION).tasks["own"]
        return [line["response"] for line in lines(found.folder / "responses.jsonl")]

    served = responses({"name": "vllm", "command": program, "args": ARGS})
    assert served == responses(None) and len({*served}) == 3
