"""Every route of weight sync against the real vLLM on a CPU. `make gpu-report` has them on GPUs.

Its NCCL and IPC transfers run with their calls into CUDA replaced, and all else as it is.
"""

import itertools
import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

import burnish
from burnish.sampling.remote.logprobs import connect
from burnish.sampling.remote.pool import ReplicaPool
from burnish.sampling.remote.process import ServerProcess
from burnish.sampling.remote.replica import Replica, ReplicaLimits
from burnish.sampling.remote.vllm import VllmClient
from burnish.utils.errors import ServiceUnavailable
from tests.helpers import fake_cuda, tiny, vision
from tests.helpers.real_vllm import (
    ARGS,
    GAP,
    LONG_PROMPT,
    ON_GPU,
    OnAPort,
    on_pictures,
    plain_logprobs,
)
from tests.helpers.training import by_position, train_with

pytestmark = [pytest.mark.engines, pytest.mark.skipif(ON_GPU, reason="It is for the CPU build.")]

WITHOUT_CUDA = [*ARGS, "--worker-extension-cls", "vllm_without_cuda.Extension"]
MOVING = ["train.steps=3", "optimizer.lr=3e-3"]  # A stale weight would then show.


@pytest.fixture(scope="module")
def command(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("no-cuda")
    for name in ("fake_cuda.py", "vllm_without_cuda.py"):
        shutil.copy(Path(fake_cuda.__file__).with_name(name), folder)
    with pytest.MonkeyPatch.context() as patch:
        fake_cuda.pretend(patch, fake_cuda.build_nccl(folder))
        patch.setenv("PYTHONPATH", str(folder))
        yield program


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """Its embeddings are tied, so its files hold no head."""
    folder = tmp_path_factory.mktemp("tied")
    model = tiny.save_model(folder, head_dim=64, tie_word_embeddings=True)
    return lambda: model


@pytest.fixture(scope="module")
def url(command, model_folder):
    """A server as a user would start it for NCCL."""
    words = [command, "serve", model_folder(), "--dtype", "float32", *WITHOUT_CUDA]
    words += ["--weight-transfer-config", '{"backend": "nccl"}']
    process = ServerProcess(OnAPort, words, {}, Path(model_folder()).with_suffix(".log"))
    try:
        replica = Replica(VllmClient, process, ReplicaLimits(slots=16, timeout=60, max_wait=900))
        with closing(ReplicaPool([replica])) as pool:
            pool.connect()
        yield process.address.url
    finally:
        process.ask_to_stop()
        process.wait()


def assert_follows(metrics):
    fresh = [line for line in metrics if not line.get("stale_updates")]
    assert all(line["sampler_gap"] < 10 * GAP < line["grad_norm"] for line in fresh)


def assert_as_it_started(url, folder):
    with closing(connect(url)) as server:
        served = server.logprobs(LONG_PROMPT, 1)
    assert served == pytest.approx(plain_logprobs(folder, LONG_PROMPT, 1), abs=GAP)
    assert httpx.get(f"{url}/weight_info").json()["weight_version"] == "default"


@pytest.mark.parametrize(
    "setting", ["engine.sync=nccl", "engine.sync=disk", "engine.lag=1", "engine.max_staleness=1"]
)
def test_a_running_server_follows_the_trainer(recipe, url, model_folder, setting, caplog):
    settings = [*MOVING, "engine.name=vllm", f"engine.url={url}", setting]
    assert_follows(train_with(recipe, by_position, *settings).metrics)
    assert f"get the weights by {'disk' if 'disk' in setting else 'nccl'}" in caplog.text
    assert_as_it_started(url, model_folder())


@pytest.mark.parametrize("route", ["auto", "nccl"])
def test_a_server_recovers_from_a_broadcast_that_breaks_off(
    recipe, url, model_folder, route, monkeypatch, caplog
):
    async def cutting_the_third_short(client, bucket, group, label):
        if next(sent) == 3:  # The server then waits for more bytes than are sent.
            bucket = replace(bucket, entries=bucket.entries * 2)
        await receive(client, bucket, group, label)

    receive, sent = VllmClient.receive, itertools.count(1)
    monkeypatch.setattr(VllmClient, "receive", cutting_the_third_short)
    settings = [*MOVING, "engine.name=vllm", f"engine.url={url}", "engine.timeout=5"]
    if route == "auto":
        assert_follows(train_with(recipe, by_position, *settings).metrics)
        assert "go by disk, since nccl failed" in caplog.text
    else:
        with pytest.raises(ServiceUnavailable, match=r"did not take the weights|ncclBroadcast"):
            burnish.train(recipe, [*settings, "engine.sync=nccl"])
    assert_as_it_started(url, model_folder())


@pytest.mark.parametrize("route", ["nccl", "ipc"])
def test_two_ranks_that_start_without_weights_get_them_all(recipe, command, route):
    settings = [f"engine.command={command}", f"engine.args={json.dumps(WITHOUT_CUDA)}"]
    settings += [
        "engine.name=vllm",
        f"engine.sync={route}",
        "engine.sleep=true",
        "engine.tensor_parallel=2",
        *MOVING,
    ]
    assert_follows(train_with(recipe, by_position, *settings).metrics)
    assert "dummy" in Path("run/engine-0.log").read_text()


def test_a_server_that_has_no_nccl_is_started_again_for_the_disk(recipe, command, caplog):
    """Nothing is replaced in this one. The frozen tower's files move from folder to folder."""
    model = vision.save_model("idefics", "idefics3", head_dim=64)
    settings = ["engine.name=vllm", f"engine.command={command}", f"engine.args={json.dumps(ARGS)}"]
    settings += [*on_pictures(model), "model.freeze_vision=true", *MOVING]
    assert_follows(train_with(recipe, by_position, *settings).metrics)
    assert "go by disk, since nccl failed" in caplog.text


def test_a_vision_tower_that_starts_without_weights_follows_the_trainer(recipe, command):
    model = vision.save_model("idefics", "idefics3", head_dim=64)
    settings = [f"engine.command={command}", f"engine.args={json.dumps(WITHOUT_CUDA)}"]
    settings += ["engine.name=vllm", "engine.sync=ipc", *on_pictures(model), *MOVING]
    assert_follows(train_with(recipe, by_position, *settings, "model.freeze_vision=false").metrics)
