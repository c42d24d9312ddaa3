"""Launching, stopping and losing processes, from the command line."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil
import pytest

import burnish
from burnish.distributed.rank_info import RankInfo, find_rank_info
from burnish.distributed.rendezvous import loopback_store
from burnish.utils.errors import InputError, Interrupted, RankFailure, RankLost
from tests.helpers.forks import fork
from tests.helpers.ranks import assert_all_gone, environments, meeting_place, train_all
from tests.helpers.training import by_position, lines, outcome, start, train_with

pytestmark = pytest.mark.slow

SLOW = """
import os, time
from pathlib import Path

def digits(completions, trainer_state, **_):
    if Path("fork").exists() and Path("hold").exists() and not os.fork():
        os.setsid()
        time.sleep(100)  # It holds the run folder's lock too.
        os._exit(0)
    while trainer_state.global_step == 2 and Path("hold").exists():
        Path("held").touch()
        time.sleep(0.05)
    return [sum(map(str.isdigit, text)) for text in completions]
"""
TWO = ["parallel={processes: 2, timeout: 2, shard: full}", "train.save_every=1"]


def held_in_step_3(*processes):
    Path("held").unlink(missing_ok=True)
    while not Path("held").exists():
        assert all(process.poll() is None for process in processes)
        time.sleep(0.05)


def rank_of(launcher, rank):
    children = psutil.Process(launcher.pid).children(recursive=True)
    return next(child for child in children if child.environ().get("RANK") == str(rank)), children


@pytest.fixture(autouse=True)
def _one_thread_each(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def holding(recipe):
    Path("rewards.py").write_text(SLOW)
    Path("hold").touch()
    return recipe


def test_killed_ranks_are_replaced_and_the_weights_are_those_of_an_unbroken_run(holding):
    launcher = start("train", holding, *TWO)
    held_in_step_3(launcher)
    _, everyone = rank_of(launcher, 0)
    listening = [c for p in everyone for c in p.net_connections() if c.status == "LISTEN"]
    assert listening and {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    time.sleep(3)  # A slow reward outlasts the time-out, and is not taken for death.
    assert all(process.is_running() for process in everyone)
    launcher.kill()
    assert_all_gone(everyone)
    launcher.communicate()

    Path("fork").touch()
    launcher = start("train", holding, *TWO)
    for rank in (1, 0):
        held_in_step_3(launcher)
        time.sleep(0.5)  # The launcher must see the reward's child.
        victim, everyone = rank_of(launcher, rank)
        victim.kill()
        assert_all_gone(everyone)
    Path("hold").unlink()
    printed, error = launcher.communicate(timeout=300)
    assert launcher.returncode == 0 and "Traceback" not in error
    assert error.count("The processes were restarted.") == 2
    assert printed.startswith("The run was restarted after step 2. Rank 1 ")
    first, second = json.loads(Path("run/manifest.json").read_text())["restarts"]
    assert first["step"] == second["step"] == 2 and second["cause"].startswith("Rank 0 ")

    train_all([burnish.load_recipe(holding, [*TWO, "output=whole"])], 2, forked=True)
    assert outcome("run") == outcome("whole")


def test_only_a_loss_is_restarted_and_only_so_often(recipe, monkeypatch):
    def fail(*_):
        raise errors.pop(0)

    monkeypatch.setattr(import_module("burnish.distributed.launch"), "_run_ranks", fail)
    for last in (InputError("no"), Interrupted("no"), KeyError("no"), RankFailure("no")):
        errors = [RankLost("Gone."), last, None]
        with pytest.raises(type(last), match="no"):
            burnish.train(recipe, TWO)
        assert errors == [None]
    errors = [RankLost("Gone.") for _ in range(4)]
    with pytest.raises(RankLost, match=r"Gone. All of parallel.restarts \(1\) .* command resumes"):
        burnish.train(recipe, [*TWO, "parallel.restarts=1"])
    with pytest.raises(RankLost, match=r"^Gone\.$"):
        burnish.launch(print, 2)
    assert len(errors) == 1


def test_restarts_are_not_silently_ignored(recipe):
    warnings = burnish.plan(recipe, ["parallel.restarts=1"]).warnings
    assert any("parallel.restarts" in warning for warning in warnings)
    for key in ("restarts", "timeout"):
        with pytest.raises(InputError, match=rf"parallel\.{key} is for recipes"):
            burnish.Trainer(burnish.load_recipe(recipe).model.name, parallel={key: 1})


def test_the_users_torchrun_resumes_after_a_loss_but_not_after_a_stop(holding):
    """The test plays torchrun, whose store outlives the ranks and whose nodes count differently."""
    store = loopback_store()

    def ranks(*restarts):
        agent = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        return [
            fork("train", holding, *TWO, env=own | agent | {"TORCHELASTIC_RESTART_COUNT": count})
            for own, count in zip(environments(2), restarts, strict=True)
        ]

    leader, other = ranks("0", "0")
    held_in_step_3(leader, other)
    leader.kill()
    assert "Rank 0 (on " in other.communicate()[1] and other.returncode == 1

    leader, other = ranks("1", "0")
    held_in_step_3(leader, other)
    other.send_signal(signal.SIGUSR1)
    assert "were restarted. Rank 0 (on " in leader.communicate()[1] and leader.returncode == 75
    other.communicate()

    Path("hold").unlink()
    leader, other = ranks("2", "1")
    assert "lost no rank, so it is not run again. Interrupted" in leader.communicate()[1]
    assert other.communicate() == ("", "") and (leader.returncode, other.returncode) == (1, 0)
    manifest = json.loads(Path("run/manifest.json").read_text())
    assert manifest["status"] == "interrupted" and len(manifest["restarts"]) == 1


def slurm_tasks(*arguments):
    job = meeting_place() | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    tasks = [{"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    return [fork(*arguments, env=job | task) for task in tasks]


def test_under_slurm_a_signal_to_any_task_stops_all_and_a_frozen_one_is_named(holding):
    leader, other = slurm_tasks("train", holding, *TWO, "train.save_every=50")
    held_in_step_3(leader, other)
    other.send_signal(signal.SIGUSR1)
    assert [task.communicate(timeout=300)[0] for task in (leader, other)] == ["", ""]
    assert (leader.returncode, other.returncode) == (75, 0)
    assert json.loads(Path("run/checkpoints/step-2/state.json").read_text())["step"] == 2

    leader, other = slurm_tasks("train", holding, *TWO)
    try:
        held_in_step_3(leader, other)
        other.send_signal(signal.SIGSTOP)
        assert "Rank 1 (on " in leader.communicate(timeout=300)[1] and leader.returncode == 1
    finally:
        other.kill()
        other.communicate()


def test_of_ranks_that_the_user_started_one_prints_the_result(recipe):
    ranks = [fork("train", recipe, "parallel.processes=2", env=own) for own in environments(2)]
    printed, errors = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert printed == ("The model is in run/model\n", ""), errors
    assert len(lines("run/metrics.jsonl")) == 4


@pytest.fixture
def hosts():
    """Two network namespaces with a cable between them, and no way out."""
    names = [f"burnish-{os.getpid()}-{n}" for n in "12"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    steps = [f"netns add {names[1]}"]
    steps += [f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
    for number, name in enumerate(names, start=1):
        steps += [f"-n {name} address add 10.77.0.{number}/24 dev cable"]
        steps += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_two_hosts_give_what_one_gives(recipe, hosts):
    def on_host(number, *settings):
        job = f"--nnodes 2 --node-rank {number} --master-addr 10.77.0.1 --master-port 29500"
        torchrun = [sys.executable, "-m", "torch.distributed.run", *job.split()]
        command = ["ip", "netns", "exec", hosts[number], *torchrun, "-m", "burnish", *settings]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    settings = ["parallel.processes=2", "method.name=ppo"]
    launchers = [on_host(number, "train", recipe, *settings) for number in (0, 1)]
    printed = [launcher.communicate(timeout=600)[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert printed == ["The model is in run/model\n", ""]
    train_all([burnish.load_recipe(recipe, [*settings, "output=one-host"])], 2, forked=True)
    assert outcome("run") == outcome("one-host")


def test_functions_from_python_reach_the_ranks_and_errors_come_back(recipe):
    def reward(completions, trainer_state, **_):
        return by_position(completions)[trainer_state.global_step :]

    with pytest.raises(burnish.TrainingError, match="one score for each") as caught:
        train_with(recipe, reward, "parallel.processes=2")
    assert "Saved run/checkpoints/step-3" in caught.value.__notes__[0]


def test_a_place_is_found_only_in_a_job_of_the_right_size(monkeypatch):
    slurm = {"PROCID": "9", "LOCALID": "1", "STEP_NUM_TASKS": "16", "STEP_NUM_NODES": "2"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert find_rank_info(1) is None
    with pytest.raises(burnish.InputError, match="set MASTER_ADDR"):
        find_rank_info(16)
    with pytest.raises(burnish.InputError, match=r"Add parallel\.processes=16"):
        find_rank_info(8)
    monkeypatch.setattr(os, "environ", os.environ | {"MASTER_ADDR": "first", "MASTER_PORT": "1"})
    assert find_rank_info(16) == RankInfo(9, 16, 1, 2)


def test_checkpoints_come_by_elapsed_time_too(recipe):
    burnish.train(recipe, ["train.save_minutes=1e-9", "train.keep_checkpoints=all"])
    assert len(list(Path("run/checkpoints").iterdir())) == 4
