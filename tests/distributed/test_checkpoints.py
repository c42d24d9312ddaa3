"""Checkpoints that all ranks write in the background, and that resume on any number of them."""

import errno
import json
import os
import shutil
import signal
import time
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import burnish
from burnish.distributed.launch import launch
from burnish.models import saved_weights
from burnish.models.files.writer import TensorWriter
from burnish.storage.checkpoints import read_state
from burnish.utils.errors import report_write_errors
from tests.helpers import tiny
from tests.helpers.forks import Forked
from tests.helpers.parallel_cases import assert_like_one_process, recipe_of
from tests.helpers.ranks import _train_all, environments, moments_in, train_all
from tests.helpers.training import REWARDS, lines, outcome, write_rows

pytestmark = pytest.mark.slow

# The case, the layout of four ranks that takes its first step, and that of two for its second.
CHAINS = {
    "full": ("ppo", "shard: full", "shard: full"),
    "none": ("sft", "shard: none", "shard: optimizer"),
    "hybrid": ("sft", "shard: hybrid, group: 2", "shard: full"),
}
EXPERTS = ["model.name=qwen3_moe", "precision=bf16", "train.steps=3", "train.keep_steps=[1]"]
ONLY_NAMED = "train.save_every=100"


def on(processes, layout, case, output, *others):
    return recipe_of(case, output, f"parallel={{processes: {processes}, {layout}}}", *others)


on_four = partial(on, 4, "shard: full", "sft")


def cut_small_models():
    saved_weights._SMALLEST_FILE = 1


@contextmanager
def on_the_last_rank(before_writing):
    def sync(writer, original=TensorWriter.sync):
        if dist.get_rank() == dist.get_world_size() - 1:
            before_writing()
        return original(writer)

    with patch.object(TensorWriter, "sync", sync):
        yield


def staging_as_on_cuda():
    return patch("burnish.trainer.checkpoint._staging_room", return_value=10**9)


def wait_to_be_released():
    deadline = time.monotonic() + 300
    while not Path("released").exists() and time.monotonic() < deadline:
        time.sleep(0.02)


def fill_the_disk():
    with report_write_errors(Path("its file")):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def release_in_the_third_step(event):
    if event.step == 3:
        Path("released").write_text(" ".join(os.listdir("held/checkpoints")))


def kill_the_last_rank_in_the_third_step(pid, event):
    if event.step == 3:
        os.kill(pid, signal.SIGKILL)


def with_four_ranks(cluster):
    cluster.run(cut_small_models)
    for name, (case, layout, _) in CHAINS.items():
        burnish.train(on(4, layout, case, name, "train.steps=1"))
    burnish.train(on_four("experts", *EXPERTS, "train.steps=1"))
    shutil.copytree("experts", "resumed")
    burnish.train(on_four("resumed", *EXPERTS))
    with (
        cluster.entering(staging_as_on_cuda),
        cluster.entering(on_the_last_rank, wait_to_be_released),
    ):
        burnish.train(on_four("held", *EXPERTS, ONLY_NAMED), callbacks=[release_in_the_third_step])
    os.rename("released", "while-held")

    for output in ("full-disk", "killed"):
        shutil.copytree("hybrid", output)
    further = "train.steps=4", "train.save_every=2", "train.keep_checkpoints=1"
    with cluster.entering(on_the_last_rank, fill_the_disk):
        try:
            burnish.train(on_four("full-disk", *further))
        except burnish.TrainingError as error:
            Path("full-disk.error").write_text(str(error))
    kill = partial(kill_the_last_rank_in_the_third_step, cluster.run(pids, cluster)[-1])
    with cluster.entering(on_the_last_rank, wait_to_be_released):
        burnish.train(on_four("killed", *further), callbacks=[kill])


def pids(cluster):
    return cluster.gather(os.getpid())


@pytest.fixture(scope="module", autouse=True)
def errors(tmp_path_factory):
    """What the four ranks printed, in a launch that ends as one of them is killed."""
    with chdir(tmp_path_factory.mktemp("checkpoints")):
        for kind in ("llama", "qwen3_moe"):
            Path(kind).mkdir()
            tiny.save_model(Path(kind), kind)
        rows = [{"prompt": f"row {n}", "chosen": "yes" * n, "rejected": "no"} for n in range(1, 20)]
        write_rows("pairs.jsonl", rows)
        write_rows("prompts.jsonl", [{"prompt": row["prompt"]} for row in rows])
        Path("rewards.py").write_text(REWARDS)
        start = partial(launch, partial(_train_all, [], [with_four_ranks]), 4, device="cpu")
        ranks = [Forked(start, env=env) for env in environments(4)]
        printed = "".join(rank.communicate()[1] for rank in ranks)
        assert ranks[-1].returncode == -signal.SIGKILL, printed
        yield printed


@pytest.fixture(scope="module")
def resumed_on_two():
    recipes = [
        on(2, layout, case, shutil.copytree(name, f"{name}-on-two"))
        for name, (case, _, layout) in CHAINS.items()
    ]
    recipes += [
        on(2, "shard: full", "sft", shutil.copytree("killed", "after-kill"), "train.steps=4")
    ]
    train_all(recipes, 2, forked=True)


@pytest.mark.parametrize("name", CHAINS)
def test_what_four_ranks_wrote_resumes_on_two_and_on_one(resumed_on_two, name):
    case = CHAINS[name][0]
    files = read_state(Path(name, "checkpoints/step-1"))["files"]
    assert {f"optimizer.{rank}.safetensors" for rank in range(4)} <= files.keys()
    assert "model.safetensors.index.json" in files
    burnish.train(recipe_of(case, shutil.copytree(name, f"{name}-on-one")))
    for output in (f"{name}-on-two", f"{name}-on-one"):
        assert_like_one_process(case, output)


@pytest.mark.parametrize("name", ["none", "hybrid"])
def test_the_ranks_write_each_moment_once_and_in_even_parts(name):
    files = [*Path(name, "checkpoints/step-1").glob("optimizer.*")]
    counts = [
        sum(t.numel() for p in files if p.name[10] == str(rank) for t in load_file(p).values())
        for rank in range(4)
    ]
    assert sum(counts) == 2 * tiny.plain("llama").num_parameters()
    assert max(counts) < 1.2 * min(counts)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["none", "hybrid"])
def test_torchs_own_reader_gives_one_processs_moments(name):
    burnish.train(recipe_of("sft", "one-sft"))
    expected = moments_in("one-sft/checkpoints/step-1", "one-sft/checkpoints/step-1")
    found = {key: torch.empty_like(moment) for key, moment in expected.items()}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(f"{name}/checkpoints/step-1"))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-7)


def test_a_checkpoint_in_many_files_is_a_model_like_any_other():
    checkpoint = "experts/checkpoints/step-1"
    assert len([*Path(checkpoint, "masters").glob("model-*.safetensors")]) == 4
    result, weights, masters = (
        tiny.plain(path, dtype="auto").state_dict()
        for path in ("experts/model", checkpoint, f"{checkpoint}/masters")
    )
    torch.testing.assert_close(weights, result, rtol=0, atol=0)
    assert all(torch.equal(masters[name].bfloat16(), weight) for name, weight in result.items())
    assert {master.dtype for master in masters.values()} == {torch.float32}
    assert burnish.diff("qwen3_moe", "experts", masters=True).total.update_norm > 0
    assert burnish.export(checkpoint, "exported").logit_error < 1e-5
    trainer = burnish.Trainer("qwen3_moe", precision="bf16")
    trainer.load_state(checkpoint)
    for name, master in trainer.worker.optimizer.masters.items():
        assert torch.equal(master, masters[name.removeprefix("model.")])


def test_training_goes_on_during_a_write_that_holds_its_own_steps_values():
    assert Path("while-held").read_text() == ".unfinished-step-1"
    held, waited = (read_state(Path(run, "checkpoints/step-1")) for run in ("held", "experts"))
    assert held["files"] == waited["files"]


def test_a_resume_on_the_same_ranks_is_exact():
    assert outcome("resumed") == outcome("held")


def test_one_ranks_failed_write_ends_the_run_and_prunes_nothing():
    message = Path("full-disk.error").read_text()
    assert message.startswith("Rank 3: Could not write") and "Free some disk space" in message
    assert os.listdir("full-disk/checkpoints") == ["step-1"]
    assert json.loads(Path("full-disk/manifest.json").read_text())["status"] == "failed"


def test_a_kill_during_a_write_loses_no_checkpoint_that_counted(errors, resumed_on_two):
    assert "Rank 3" in errors or "rank 3" in errors
    assert len(lines("killed/metrics.jsonl")) == 3
    assert [name for name in os.listdir("killed/checkpoints") if name[0] != "."] == ["step-1"]
    burnish.train(recipe_of("sft", "unbroken", "train.steps=4"))
    ours, theirs = (load_file(f"{r}/model/model.safetensors") for r in ("after-kill", "unbroken"))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert sorted(os.listdir("after-kill/checkpoints")) == ["step-3", "step-4"]
