"""Weights that reach the stand-ins with no file: by NCCL, CUDA IPC and HTTP."""

import itertools
import json
import os
import shutil
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

import burnish
from benchmarks.gpu_report import weight_sync
from benchmarks.gpu_report.markdown import render
from burnish.config.engine import EngineConfig
from burnish.sampling import Request, SamplingParams
from burnish.sampling.remote import buckets
from burnish.sampling.remote.checks import EngineSpec
from burnish.utils.errors import ServiceUnavailable
from tests.helpers import fake_cuda, tiny, vision
from tests.helpers.engine_relay import RELAY, all_ended, eventually, started
from tests.helpers.engine_runs import GENERATE, LORA, assert_same_training, on, shorten_responses
from tests.helpers.fake_engines import Refusal, StandInEngine
from tests.helpers.ranks import train_all
from tests.helpers.training import by_position, lines, train_with

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++"),
]

FROM_DISK = {"/collective_rpc", "/update_weights_from_disk", "/load_lora_adapter"}
BUCKETS = {"/update_weights", "/update_weights_from_distributed", "/update_weights_from_tensor"}
TWO_STEPS = "train.steps=2"
REFUSED_ON_A_CPU = "burnish.sampling.remote.checks.expert_weights"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return fake_cuda.build_nccl(tmp_path_factory.mktemp("nccl"))


@pytest.fixture
def recipe(recipe, library, monkeypatch):
    fake_cuda.pretend(monkeypatch, library)
    yield shorten_responses(recipe)
    assert not senders()


@pytest.fixture
def servers(recipe, model_folder):
    """Starts a stand-in for each list of GPUs."""

    def start(kind, *placements, backend="nccl", folder=None):
        folder = folder or model_folder()
        found = [stack.enter_context(StandInEngine(kind, folder)) for _ in placements]
        for server, gpus in zip(found, placements, strict=True):
            server.gpus, server.backend = gpus, backend
        return found

    with ExitStack() as stack:
        yield start


@pytest.fixture
def launched(recipe, monkeypatch):
    """Gives the settings with which Burnish starts a relay to each server, as if on its GPUs."""
    (program := Path("server").resolve()).write_text(f"#!{sys.executable} -S\n{RELAY}")
    program.chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("burnish.sampling.remote.launch.memory_share", lambda *_: 0.4)
    monkeypatch.setattr("burnish.sampling.remote.launch._fraction_of_free_memory", lambda *_: 0.4)
    monkeypatch.setattr(REFUSED_ON_A_CPU, lambda _: [])

    def settings(*servers):
        targets = [f"--to-gpu-{s.gpus[0]}, {s.server_port}" for s in servers]
        return [
            *(f"engine.name={servers[0].kind}", f"engine.command={program}"),
            *(f"engine.args=[{', '.join(targets)}]", f"engine.replicas={len(servers)}"),
            f"engine.tensor_parallel={len(servers[0].gpus)}",
            f"engine.devices={[gpu for server in servers for gpu in server.gpus]}",
        ]

    return settings


def senders():
    children = psutil.Process().children(recursive=True)
    alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "nccl_sender" in " ".join(child.cmdline())]


def at_call(server, routes, number, act):
    counter = itertools.count(1)
    server.before = lambda route, body: route in routes and next(counter) == number and act()


def refuse(status=400):
    raise Refusal(status, "no room")


def is_as_it_started(server):
    own, held = tiny.plain(server.folder).state_dict(), server.model.state_dict()
    is_idle = server.label == "default" and server.receiver.tensors is None
    return (
        is_idle
        and not server.receiver.paused
        and all(map(torch.equal, own.values(), held.values()))
    )


def watching(server, seen):
    """Note the weights on disk and the sender's sockets, whenever a bucket comes."""

    def look(route, body):
        if route in BUCKETS:
            seen.update(Path("run").glob("serving/*/*.safetensors"))
            for sender in senders():
                seen.update(own.laddr.ip for own in sender.net_connections())

    server.before = look


@pytest.mark.parametrize(
    ("kind", "route"), [("vllm", "auto"), ("sglang", "nccl"), ("sglang", "http")]
)
def test_running_servers_train_as_the_local_engine_does(recipe, servers, kind, route):
    burnish.train(recipe, [TWO_STEPS, "output=local"])
    replicas, seen = servers(kind, [0, 1], [0]), set()
    watching(replicas[0], seen)
    burnish.train(recipe, [TWO_STEPS, f"engine.sync={route}", *on(*replicas)])
    assert all(line["sampler_gap"] < 1e-4 for line in assert_same_training("run", "local"))
    assert seen <= {"127.0.0.1", "::ffff:127.0.0.1"}
    for server in replicas:
        # The one load from disk is of its own weights, as the run ends.
        assert sum(route in FROM_DISK for route in server.routes) == 1 and is_as_it_started(server)
        assert server.receiver.buckets > 3 * 3 and not getattr(server.receiver, "groups", None)
        assert sum(route.startswith("/init_") for route in server.routes) == (route != "http")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_servers_that_sleep_on_the_trainers_gpus_read_its_memory(recipe, servers, launched, kind):
    replicas = servers(kind, [2, 0], [1, 3], backend="ipc")
    settings = [TWO_STEPS, "engine.sync=ipc", "engine.sleep=true", *launched(*replicas)]
    metrics = train_with(recipe, by_position, *settings).metrics
    assert max(line["sampler_gap"] for line in metrics) < 1e-4 < metrics[0]["grad_norm"]
    assert not any(FROM_DISK & {*server.routes} for server in replicas)
    assert not list(Path().glob("gpu-*"))  # Every handle was opened, so torch can free its memory.
    options, variables = started()[0]["options"], started()[0]["variables"]
    assert options["--load-format"] == "dummy"
    if kind == "vllm":
        assert json.loads(options["--weight-transfer-config"]) == {"backend": "ipc"}
        assert variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] == "1"
        assert variables["VLLM_RPC_BASE_PATH"] == str(Path(options["--uds"]).parent)


@pytest.mark.parametrize(
    ("kind", "route", "family"),
    [
        ("vllm", "ipc", "qwen3_moe"),
        ("vllm", "ipc", "idefics3"),
        ("vllm", "ipc", "qwen3_5_moe"),
        ("sglang", "http", "qwen3_moe"),
        ("sglang", "ipc", "deepseek_v3"),
    ],
)
def test_every_tensor_arrives_as_a_checkpoint_holds_it(
    servers, launched, kind, route, family, monkeypatch
):
    """Experts are stacked in training and apart in files, and SGLang needs some tensors paired."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 12_000)  # Such a pair has 20,480 bytes.
    folder = (tiny if family in tiny.MIXTURES | tiny.RECENT else vision).save_model("own", family)
    (server,) = servers(kind, [0], backend="ipc", folder=folder)
    launched(server)
    received, take = {}, server.take
    server.take = lambda tensors: (received.update(tensors), take(tensors))[1]
    engine = {"name": kind, "command": "./server", "args": ["--to", server.server_port]}
    with burnish.Trainer(folder, device="cpu", precision="fp32", max_length=24) as trainer:
        trainer.sampler(engine | {"sync": route}).sample([[5, 6]], max_new_tokens=1)
    stored = load_file("own/model.safetensors")
    assert sorted(received) == sorted(stored)
    assert all(torch.equal(received[name], tensor) for name, tensor in stored.items())


def test_the_gpu_report_passes_a_route_and_fails_a_server_that_falls_behind(servers, launched):
    (server,) = servers("sglang", [0])
    launched(server)
    engine = {"name": "sglang", "command": "./server", "args": ["--to", server.server_port]}
    measure = partial(weight_sync.measure, server.folder, "cpu", "fp32", engine | {"sync": "ipc"})
    result = measure(lora=False)
    assert result["gap"] < 1e-4 < 1e-2 < result["moved"]
    header = {"size": "tiny", "rows": "", "versions": {}}
    assert "| ipc | Passed |" in render(header | {"sync": {"ipc": result}})
    at_call(server, ["/begin_weight_update"], 3, lambda: setattr(server, "take", lambda _: None))
    with pytest.raises(burnish.BurnishError, match="nats a token from the trainer"):
        measure(lora=False)


def _pretend_on_this_rank():
    fake_cuda.pretend(pytest.MonkeyPatch())


def _train_with_ranks(recipe, settings, cluster):
    cluster.run(_pretend_on_this_rank)
    remote = "burnish.sampling.remote.launch"
    pytest.MonkeyPatch().setattr(f"{remote}.memory_share", lambda *_: 0.4)
    for route in ("ipc", "disk"):
        burnish.train(recipe, [*settings, f"engine.sync={route}", f"output={route}"])


def test_each_rank_shares_the_gathered_weights_on_its_own_gpu(recipe, servers, launched):
    burnish.train(recipe, [TWO_STEPS, "output=local"])
    (server,) = servers("vllm", [0, 1, 2, 3], backend="ipc")
    settings = [TWO_STEPS, "parallel.processes=2", "parallel.shard=full", *launched(server)]
    train_all([], 2, [partial(_train_with_ranks, recipe, settings)], forked=True)
    for route in ("ipc", "disk"):
        assert all(line["sampler_gap"] < 1e-4 for line in assert_same_training(route, "local"))
    ranks = enumerate([0, 1, 0, 0])
    assert server.receiver.sources == {f"gpu-{gpu}-rank-{rank}" for gpu, rank in ranks}


def _without_ipc(data, gpu):
    raise RuntimeError("CUDA error: operation not supported")


def _lose_ipc_on_the_second_rank():
    if os.environ["RANK"] == "1":
        buckets.share = _without_ipc


def _train_experts(recipe, settings, cluster):
    cluster.run(_pretend_on_this_rank)
    pytest.MonkeyPatch().setattr("burnish.sampling.remote.launch.memory_share", lambda *_: 0.4)
    pytest.MonkeyPatch().setattr(REFUSED_ON_A_CPU, lambda _: [])
    burnish.train(recipe, [*settings, "engine.sync=ipc", "output=ipc"])
    cluster.run(_lose_ipc_on_the_second_rank)
    with pytest.raises(ServiceUnavailable, match="rank 1 cannot share its GPU's memory"):
        burnish.train(recipe, [*settings, "engine.sync=ipc", "output=unshared"])


def test_split_experts_arrive_whole_and_all_ranks_hear_if_one_cannot_share(
    recipe, servers, launched
):
    folder = tiny.save_model("experts", "qwen3_moe", num_local_experts=4)
    model = [TWO_STEPS, f"model.name={folder}", "model.router_replay=false"]
    burnish.train(recipe, [*model, "output=local"])
    (server,) = servers("vllm", [0, 1], backend="ipc", folder=folder)
    settings = [*model, "parallel.processes=2", "parallel.shard=full", "parallel.expert=2"]
    train_all([], 2, [partial(_train_experts, recipe, settings + launched(server))], forked=True)
    assert all(line["sampler_gap"] < 1e-4 for line in assert_same_training("ipc", "local"))


def test_sglang_is_sent_an_adapter_in_the_request_unless_it_refuses(recipe, servers, caplog):
    (server,) = servers("sglang", [0, 1])
    metrics = train_with(recipe, by_position, TWO_STEPS, LORA, *on(server)).metrics
    assert metrics[1]["sampler_gap"] < 1e-5 and not FROM_DISK & {*server.routes}
    server.refuses = lambda body: "config_dict" in body and 404
    train_with(recipe, by_position, "train.steps=1", LORA, "output=older", *on(server))
    assert "go by disk, since http failed" in caplog.text and not server.adapters


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no backend", "--weight-transfer-config"),
        ("no NCCL", r"(RuntimeError: ncclGetUniqueId: invalid usage). See run/weight-sync.log"),
        ("no IPC", "cannot share its GPU's memory (CUDA error: operation not supported)"),
        ("a bad handle", "ended with status 1 (RuntimeError: "),
        ("never joins", "gave no result in 1 seconds (engine.timeout)"),
        ("never receives", "was still waiting after 1 s (engine.timeout)"),
    ],
)
def test_auto_goes_by_disk_if_nccl_fails_or_hangs(
    recipe, servers, fault, cause, monkeypatch, caplog
):
    (server,), ended = servers("vllm", [0]), threading.Event()
    if fault == "no backend":
        server.backend = None
    elif fault == "no NCCL":
        monkeypatch.setenv("FAKE_NCCL_FAILS", "1")
    elif fault == "no IPC":
        monkeypatch.setattr(buckets, "share", _without_ipc)
    elif fault == "a bad handle":
        monkeypatch.setattr(buckets, "share", lambda *_: buckets.Handle("", torch.empty, (-1,)))
    elif fault == "never joins":
        at_call(server, ["/init_weight_transfer_engine"], 1, lambda: ended.wait(60) and refuse())
    else:
        server.ignored.add("/update_weights")
    timeout = f"engine.timeout={1 if 'never' in fault else 60}"
    metrics = train_with(recipe, by_position, TWO_STEPS, timeout, *on(server)).metrics
    ended.set()
    assert caplog.text.count("go by disk, since nccl failed") == 1 and cause in caplog.text
    if fault == "a bad handle":  # The real NCCL would have kept it waiting.
        assert "/update_weights" not in server.routes
    assert metrics[1]["sampler_gap"] < 1e-4 and is_as_it_started(server)


@pytest.mark.parametrize("fault", ["ignores weights", "computes another model"])
def test_servers_that_fail_the_check_are_started_again_for_the_disk(
    recipe, servers, launched, fault, monkeypatch, caplog
):
    def spoiled(tensors):
        take({name: tensor.flip(0) for name, tensor in tensors.items()})

    monkeypatch.setattr(EngineSpec, "shares_gpus", True)
    (server,) = servers("vllm", [0], backend="ipc")
    take, settings = server.take, [TWO_STEPS, "engine.sleep=false", *launched(server)]
    server.take = spoiled if fault.startswith("computes") else lambda tensors: None
    assert train_with(recipe, by_position, *settings).metrics[1]["sampler_gap"] < 1e-4
    assert "since ipc failed" in caplog.text and fault in caplog.text
    first, second = started()
    assert "--load-format" in first["options"] and "--load-format" not in second["options"]
    assert "VLLM_ALLOW_INSECURE_SERIALIZATION" not in second["variables"]
    with pytest.raises(ServiceUnavailable, match=fault):  # A route that was named is not given up.
        burnish.train(recipe, [*settings, "engine.sync=ipc", "output=named"])
    eventually(all_ended)


def test_a_suppressed_transfer_stops_the_run_even_at_a_tiny_rate(recipe, servers):
    (server,) = servers("sglang", [0])
    at_call(server, ["/begin_weight_update"], 3, lambda: server.ignored.update(BUCKETS))
    with pytest.raises(ServiceUnavailable, match="serves stale weights: it was sent version 1"):
        train_with(recipe, by_position, "engine.sync=http", "optimizer.lr=1e-9", *on(server))
    assert len(lines("run/metrics.jsonl")) == 1 and is_as_it_started(server)


def test_a_failed_bucket_is_sent_once_more_and_a_killed_transfer_is_closed(recipe, servers, caplog):
    (server,) = servers("sglang", [0])
    server.label, server.receiver.tensors = "burnish-killed-partial", {}

    def failing_one_bucket():
        at_call(server, BUCKETS, 2, refuse)

    at_call(server, ["/begin_weight_update"], 3, failing_one_bucket)
    result = train_with(recipe, by_position, TWO_STEPS, "engine.sync=http", *on(server))
    assert (
        result.metrics[1]["sampler_gap"] < 1e-4
        and 'no room". Sending the weights once more' in caplog.text
    )


def test_a_server_that_is_slow_to_give_up_a_transfer_is_not_left_paused(recipe, servers):
    def stalling():
        with server.lock:
            time.sleep(2.5)
        refuse()

    (server,) = servers("vllm", [0])
    at_call(server, BUCKETS, 2, stalling)
    result = train_with(recipe, by_position, "train.steps=1", "engine.timeout=1", *on(server))
    assert result.metrics[0]["sampler_gap"] < 1e-4 and is_as_it_started(server)


@pytest.mark.parametrize(("kind", "route"), [("vllm", "nccl"), ("sglang", "http")])
def test_a_run_does_not_wait_to_restore_a_server_that_is_stuck(
    recipe, servers, kind, route, caplog
):
    def stuck():
        with server.lock:
            ended.wait(60)
        refuse()

    (server,), ended = servers(kind, [0]), threading.Event()
    at_call(server, BUCKETS, 2, stuck)
    with pytest.raises(ServiceUnavailable, match="did not take the weights"):
        burnish.train(recipe, [f"engine.sync={route}", "engine.timeout=1", *on(server)])
    ended.set()
    assert f"engine: restart the {kind} server" in caplog.text


def test_a_replica_that_restarts_joins_again_and_gets_the_weights(recipe, servers, caplog):
    """First it restarts in the middle of a rollout, and then between two."""

    def restarting(completions, **_):
        if next(steps) == 2:
            second.restart()
        return by_position(completions)

    (first, second), steps = servers("vllm", [0], [0]), itertools.count(1)
    at_call(second, ["/resume"], 3, lambda: at_call(second, GENERATE, 2, second.restart))
    metrics = train_with(recipe, restarting, "train.steps=3", *on(first, second)).metrics
    assert max(line["sampler_gap"] for line in metrics) < 1e-4
    assert caplog.text.count("Sending the weights again") == 1 and "once more" not in caplog.text


@pytest.mark.parametrize("ahead", ["engine.lag=1", "engine.max_staleness=1"])
def test_a_replica_that_restarts_during_an_update_gets_the_newer_weights(
    recipe, servers, ahead, caplog
):
    (server,) = servers("sglang", [0])
    at_call(server, ["/end_weight_update"], 4, lambda: at_call(server, GENERATE, 1, server.restart))
    metrics = train_with(recipe, by_position, ahead, "engine.sync=http", *on(server)).metrics
    assert len(metrics) == 4 and caplog.text.count("Sending the weights again") == 1
    assert {line["stale_updates"] for line in metrics} <= {0, 1}
    assert all(line["sampler_gap"] < 1e-4 for line in metrics if not line["stale_updates"])


def test_responses_have_the_version_that_a_restarted_replica_was_sent(servers):
    first, second = servers("sglang", [0], [0])
    engine = {"name": "sglang", "url": [first.url, second.url], "sync": "http"}
    params, request = SamplingParams(3), Request((5, 6), seeds=(0, 1))
    episode = burnish.Episode(tokens=[5, 6, 7], weights=[0, 1, 1])
    with burnish.Trainer(first.folder, device="cpu", precision="fp32", max_length=24) as trainer:
        with trainer.sampler(engine).serving(params) as sample:
            trainer.forward_backward([episode], loss="cross_entropy")
            trainer.optim_step(lr=1e-2)
            second.restart()
            (responses,) = sample([request], params)
        trainer.save_model("updated")
    assert [response.weight_version for response in responses] == [0, 1]
    for response, folder in zip(responses, [first.folder, "updated"], strict=True):
        logits = tiny.plain(folder)(torch.tensor([[5, 6, *response.tokens]])).logits[0, 1:-1]
        expected = logits.log_softmax(-1)[range(len(logits)), [*response.tokens]]
        assert response.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("before", "after"), [("http", "http"), ("disk", "http")])
def test_a_rollout_that_was_cut_off_is_sampled_with_the_checkpoints_weights(
    recipe, servers, before, after
):
    def from_the_third_rollout_on(body):
        return "input_ids" in body and "-v1-" in server.label and 400

    (server,) = servers("sglang", [0])
    server.refuses = from_the_third_rollout_on
    settings = ["engine.lag=1", *on(server)]
    with pytest.raises(ServiceUnavailable, match="status 400"):
        train_with(recipe, by_position, *settings, f"engine.sync={before}")
    assert Path("run/checkpoints/step-2/pending/weights").exists() == (before == "disk")
    server.refuses = lambda body: None
    metrics = train_with(recipe, by_position, *settings, f"engine.sync={after}").metrics
    assert [line["stale_updates"] for line in metrics] == [0, 1, 0, 1]
    assert metrics[2]["sampler_gap"] < 1e-4


@pytest.mark.parametrize(
    ("engine", "device", "lora", "route"),
    [
        ({}, "cuda", None, "ipc"),
        ({"devices": [1, 2], "tensor_parallel": 2}, "cuda", None, "ipc"),
        ({"devices": [2]}, "cuda", None, "nccl"),
        ({"url": "http://node:1"}, "cuda", None, "nccl"),
        ({"name": "sglang", "url": "http://node:1"}, "cuda", None, "disk"),
        ({"name": "sglang", "devices": [2]}, "cuda", None, "nccl"),
        ({"url": "http://node:1", "sleep": True}, "cuda", None, "disk"),
        ({"weights_folder": "/dev/shm"}, "cuda", None, "disk"),
        ({"args": ["--load_format=safetensors"]}, "cuda", None, "disk"),
        ({}, "cpu", None, "disk"),
        ({"url": "http://node:1"}, "cuda", "adapter", "disk"),
        ({"name": "sglang", "url": "http://node:1"}, "cpu", "adapter", "http"),
        ({"name": "sglang"}, "cuda", "adapter", "disk"),
    ],
)
def test_auto_goes_by_the_hardware_and_the_placement(engine, device, lora, route):
    model = SimpleNamespace(settings=SimpleNamespace(lora=lora))
    hardware = SimpleNamespace(device=torch.device(device))
    config = EngineConfig(**{"name": "vllm"} | engine)
    assert EngineSpec(config, model, hardware, Path(), 8, 8, per_node=2).sync == route


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["engine.sync=http"], "vllm takes weights only by disk or nccl or ipc"),
        (["engine.sync=ipc", LORA], "vllm takes an adapter only by disk"),
        (["engine.sync=ipc", "engine.url=http://127.0.0.1:1"], "servers that Burnish starts"),
        (["engine.sync=nccl", "engine.weights_folder=shared"], "is for sync: disk"),
        (["engine.sync=nccl", "engine.args=[--load-format, pt]"], "decides --load-format"),
        (["engine.sync=nccl", "device=cuda", "train.max_memory=16GB"], "rank 0's own GPU"),
        (["engine.sync=nccl", "engine.name=local"], "sync needs a server"),
    ],
)
def test_plan_refuses_a_route_that_cannot_work(recipe, settings, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.plan(recipe, ["engine.name=vllm", *settings])


def test_a_cpu_and_an_evaluation_have_no_such_routes(recipe, monkeypatch):
    monkeypatch.setattr(EngineSpec, "_has_gpu_routes", False)
    with pytest.raises(burnish.InputError, match="nccl needs training to be on CUDA"):
        burnish.plan(recipe, ["engine.name=vllm", "engine.sync=nccl"])
    with pytest.raises(burnish.InputError, match=r"engine\.sync is for training"):
        burnish.evaluate("run", "gsm8k", engine={"name": "vllm", "sync": "disk"})
