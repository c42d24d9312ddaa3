"""Servers and ranks that Burnish starts. A server only relays to a stand-in, to start quickly."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml

import burnish
from burnish.distributed import heartbeat
from burnish.distributed.cluster import join_cluster
from burnish.distributed.launch import launch
from burnish.distributed.rank_info import RankInfo
from burnish.models import choose_hardware
from burnish.sampling.remote.checks import EngineSpec
from burnish.sampling.remote.launch import device_variables
from burnish.utils import user_code, watchdog
from burnish.utils.errors import RankFailure, ServiceUnavailable
from burnish.utils.serialization import decode, encode
from tests.helpers.engine_relay import RELAY, all_ended, eventually, started
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.training import by_position, train_with

pytestmark = pytest.mark.slow


@pytest.fixture
def program(recipe):
    path = Path("my server").resolve()
    path.write_text(f"#!{sys.executable} -S\n{RELAY}")
    path.chmod(0o755)
    return path


def relaying_to(server, program):
    own = [f"engine.name={server.kind}", f"engine.command={program}", "engine.timeout=3"]
    return [*own, f"engine.args=[--to, {server.server_port}]"]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_replicas_start_privately_and_stop_with_the_run(
    recipe, program, model_folder, monkeypatch, kind
):
    monkeypatch.setenv("RANK", "0")
    settings = ["engine.replicas=2", "engine.tensor_parallel=2", "train.steps=1"]
    with StandInEngine(kind, model_folder()) as server:
        (line,) = burnish.train(recipe, [*settings, *relaying_to(server, program)]).metrics
    first, second = started()
    options, variables = first["options"], first["variables"]
    place = "--uds" if kind == "vllm" else "--port"
    assert line["sampler_gap"] < 1e-5 and options[place] != second["options"][place]
    assert variables[f"{kind.upper()}_HOST_IP"] == "127.0.0.1"
    if kind == "sglang":
        assert options["--host"] == "127.0.0.1"
        assert variables["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] == "0"
    assert options["--tensor-parallel-size" if kind == "vllm" else "--tp-size"] == "2"
    assert variables["DO_NOT_TRACK"] == "1" and "RANK" not in variables
    eventually(all_ended)


def test_a_server_that_is_killed_ends_the_run_which_then_resumes(recipe, program, model_folder):
    def killing(completions, **_):
        if len(started()) == 1:
            psutil.Process(started()[0]["pids"][0]).kill()
        return by_position(completions)

    with StandInEngine("vllm", model_folder()) as server:
        settings = ["model.lora.rank=4", "train.steps=2", *relaying_to(server, program)]
        with pytest.raises(ServiceUnavailable, match=r"was killed, .*\. See run/engine-0\.log"):
            train_with(recipe, killing, *settings)
        eventually(all_ended)
        assert Path("run/checkpoints/step-1").is_dir()
        assert len(train_with(recipe, killing, *settings).metrics) == 2
    assert started()[1]["options"]["serve"] == model_folder()


def test_other_users_cannot_reach_a_started_vllm(recipe, program, model_folder):
    """Its key would leave /collective_rpc open, so it must have no port at all."""

    def inspecting(completions, **_):
        (server,) = started()
        connections = psutil.Process(server["pids"][0]).net_connections()
        assert all(own.status != psutil.CONN_LISTEN for own in connections)
        modes.append(Path(server["options"]["--uds"]).parent.stat().st_mode & 0o777)
        return by_position(completions)

    modes = []
    with StandInEngine("vllm", model_folder()) as server:
        train_with(recipe, inspecting, "train.steps=1", *relaying_to(server, program))
    assert modes == [0o700] and not Path(started()[0]["options"]["--uds"]).parent.exists()


def test_a_started_sglang_has_a_key_that_only_the_run_knows(recipe, program, model_folder):
    def taking_the_key(route, body):
        config = Path(started()[0]["options"]["--config"])
        assert config.parent.stat().st_mode & 0o777 == 0o700
        server.key = yaml.safe_load(config.read_text())["api-key"]

    with StandInEngine("sglang", model_folder()) as server:
        server.before = taking_the_key
        burnish.train(recipe, ["train.steps=1", *relaying_to(server, program)])
    (own,) = started()
    assert own["variables"]["SGLANG_ADMIN_API_KEY"] == server.key and len(server.key) >= 32
    files = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert not any(server.key.encode() in text for text in [*files, str(own["options"]).encode()])


def test_a_servers_log_has_no_secrets(recipe, program, model_folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "open-sesame")
    with StandInEngine("sglang", model_folder()) as server:
        burnish.train(recipe, ["train.steps=1", *relaying_to(server, program)])
    assert Path("run/engine-0.log").read_text().startswith("settings: ${env.HF_TOKEN} ***\n")


def test_a_server_and_its_guard_outlast_slurms_warning(recipe, program, model_folder):
    def warning(completions, **_):
        server = psutil.Process(started()[0]["pids"][0])
        for process in (server.parent(), server):
            process.send_signal(signal.SIGUSR1)
        return by_position(completions)

    with StandInEngine("vllm", model_folder()) as server:
        result = train_with(recipe, warning, "train.steps=2", *relaying_to(server, program))
    assert len(result.metrics) == 2 and len(started()) == 1


@pytest.mark.parametrize(("free", "fraction"), [(35, 32 / 35), (80, 0.4), (30, None)])
def test_sglang_gets_its_share_of_the_whole_gpu(
    recipe, program, model_folder, monkeypatch, free, fraction
):
    """Its own setting is a share of what is free. The run is on the CPU, with made-up GPUs."""
    monkeypatch.setattr("burnish.sampling.remote.launch.memory_share", lambda *_: 0.4)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda gpu: ([80, free][gpu], 80))
    with StandInEngine("sglang", model_folder()) as server:
        settings = ["train.steps=1", "engine.tensor_parallel=2", *relaying_to(server, program)]
        if fraction:
            burnish.train(recipe, settings)
            given = started()[0]["options"]["--mem-fraction-static"]
            assert float(given) == pytest.approx(fraction)
        else:
            with pytest.raises(
                burnish.InputError, match=r"0\.4 of its GPU, but only 0\.38 is free"
            ):
                burnish.train(recipe, settings)


def test_a_server_that_cannot_start_is_quoted(recipe, program):
    settings = ["engine.name=vllm", f"engine.command={program}", "engine.args=--fail"]
    with pytest.raises(ServiceUnavailable, match=r"status 1 \(ValueError: no room for the cache\)"):
        burnish.train(recipe, [*settings, "engine.timeout=1"])


def test_a_server_and_its_workers_end_when_their_owner_is_killed(program):
    owning = "import os, subprocess as s, sys; g, *c = sys.argv[1:]; "
    owning += "s.run([sys.executable, g, str(os.getpid()), *c], start_new_session=True)"
    server = [program, "--host", "127.0.0.1", "--port", "0"]
    owner = subprocess.Popen([sys.executable, "-S", "-c", owning, watchdog.__file__, *server])
    try:
        eventually(lambda: os.path.exists("started.jsonl") and started())
        assert not all_ended()
    finally:
        owner.kill()
        owner.wait()
    eventually(all_ended)


def test_gpus_are_numbered_as_for_training_and_shared_ones_sleep(recipe, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    settings = ["device=cuda", "engine.name=vllm", "engine.replicas=2", "engine.tensor_parallel=2"]
    shared = burnish.load_recipe(recipe, settings)
    apart = burnish.load_recipe(recipe, [*settings, "engine.devices=[1, 2, 3, 4]"])
    two_hosts = burnish.load_recipe(apart, ["parallel.processes=2"])
    gpu = choose_hardware("cuda", assume_gpu=True)
    specs = (EngineSpec(r.engine, None, gpu, None, 1, 1, 1) for r in (shared, apart, two_hosts))
    asleep = [spec.sleeps for spec in specs]
    assert asleep == [True, False, False]
    assert device_variables(shared.engine, 0) == {"CUDA_VISIBLE_DEVICES": "3,4"}
    assert device_variables(apart.engine, 1) == {"CUDA_VISIBLE_DEVICES": "6,7"}


def test_the_agent_outlasts_sigusr1_and_servers_inherit_only_the_users_path(monkeypatch):
    def main():
        os.kill(os.getppid(), signal.SIGUSR1)  # Slurm sends it to every process of a job.
        time.sleep(1)
        return os.environ["PYTHONPATH"]

    monkeypatch.setenv("PYTHONPATH", "plugins")
    assert launch(main, 2, device="cpu") == "plugins"


def test_every_rank_of_a_host_with_too_few_gpus_refuses_before_it_waits(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    joining = join_cluster(RankInfo(0, 8, 0, 1), "auto", 60, print)
    with pytest.raises(burnish.InputError, match=r"8 processes .* only 4 GPUs"), joining:
        pass


def test_a_port_that_is_taken_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", port := str(taken.getsockname()[1]))
        joining = join_cluster(RankInfo(0, 2, 0, 1), "cpu", 60, print)
        with pytest.raises(RankFailure, match=f"127.0.0.1:{port}"), joining:
            pass


@pytest.fixture
def watches(monkeypatch):
    """Of three ranks in this process, and the verdicts that they reach."""
    store, verdicts = torch.distributed.HashStore(), []
    monkeypatch.setattr(heartbeat, "_TIMEOUT_AFTER_DISCONNECT", 1.5)

    def report(verdict):
        verdicts.append(verdict)
        threading.Event().wait()  # The process would end next.

    def start(rank):
        return heartbeat.Heartbeat(store, RankInfo(rank, 3, rank, 1), 60, report)

    with ThreadPoolExecutor(3) as pool:
        ranks = list(pool.map(start, range(3)))
    yield ranks, verdicts
    for own in ranks:
        own.close()


def test_a_break_that_only_a_bystander_sees_names_the_dead_rank(watches):
    (_, dead, bystander), verdicts = watches
    dead.close()
    threading.Thread(
        target=bystander.abort_after_disconnect, args=["Rank 2 failed."], daemon=True
    ).start()
    eventually(lambda: verdicts)
    assert str(verdicts[0]).startswith("Rank 1 (on ")


def test_a_job_that_was_suspended_blames_nobody(watches, monkeypatch):
    (_, late, _), verdicts = watches
    late.close()
    time.sleep(0.6)
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600, sleep=time.sleep)
    monkeypatch.setattr(heartbeat, "time", later)
    time.sleep(1)
    assert not verdicts


def test_a_call_reaches_twins_and_a_users_neighbouring_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "neighbour.py").write_text("def twice(n): return 2 * n")
    (tmp_path / "loss.py").write_text("from neighbour import twice\ndef loss(n): return twice(n)")
    own, theirs = object(), object()
    message = encode((user_code.load(f"{tmp_path}/loss.py:loss", "loss").function, own), {3: own})
    sys.path.remove(str(tmp_path))
    del sys.modules["neighbour"]
    loss, twin = decode(message, {3: theirs})
    assert loss(2) == 4 and twin is theirs
