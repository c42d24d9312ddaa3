"""Tiled feed-forward blocks and offloaded activations save memory and change no gradient."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import burnish
from burnish.models import tiling
from burnish.trainer import Trainer
from tests.helpers import reference, tiny
from tests.helpers.compiling import compiling_cpu
from tests.helpers.gradient_checks import compare_with_reference
from tests.helpers.ranks import train_all
from tests.helpers.training import write_rows
from tests.helpers.workers import backward, worker_for

pytestmark = pytest.mark.slow

EPISODES = reference.episodes_of(reference.random_pairs())
EPISODES = [episode.with_values(weight=0.01) for episode in EPISODES]
TILED = {"tiled_feed_forward": True}
OFFLOADED = {"checkpointing": True, "offload_activations": True}
DROPOUT = {"dropout": {"hidden": 0.2, "feed_forward": 0.2}, "lora": {"rank": 4, "dropout": 0.2}}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setitem(tiling.FEED_FORWARD_TILE, "cpu", 11)


def gradient(folder, savings, router_loss=0.0, **settings):
    worker = worker_for(*tiny.load(folder, **settings), budget=40, **savings)
    backward(worker, EPISODES, router_loss=router_loss)
    return worker.gradients.by_name


@pytest.mark.parametrize("savings", [TILED, TILED | OFFLOADED], ids=["tiled", "all"])
@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", {"rank": 4}), ("gemma2", None), ("gpt2", None), ("lfm2", None)]
)
def test_gradients_equal_float64(model_folder, kind, lora, savings):
    policy, masters = tiny.load(model_folder(kind), lora=lora)
    compare_with_reference(model_folder(kind), policy, masters, (40,), **savings)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("gpt_oss", None), ("qwen3_moe", None), ("mxfp4", {"target_parameters": ["down_proj"]})],
)
def test_experts_and_their_routers_learn_the_same(model_folder, kind, lora):
    found, expected = (
        gradient(model_folder(kind), savings, 1.0, lora=lora) for savings in (TILED | OFFLOADED, {})
    )
    reference.assert_gradients_close(found, expected)


def test_offloading_changes_no_bit_with_dropout(model_folder):
    found, expected = (
        gradient(model_folder(), s, **DROPOUT) for s in (OFFLOADED, {"checkpointing": True})
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_tile_is_recomputed_with_the_masks_that_it_drew(model_folder, monkeypatch):
    found = gradient(model_folder(), TILED | OFFLOADED, **DROPOUT)
    monkeypatch.setattr(tiling, "checkpoint", lambda forward, *inputs, **_: forward(*inputs))
    reference.assert_gradients_close(found, gradient(model_folder(), TILED, **DROPOUT))


class LivePeak(TorchDispatchMode):
    """Notes the most bytes that the tensors made in the block hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        is_new = not any(value.alias_info for value in operation._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and not result.is_sparse:
            storage = result.untyped_storage()
            self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
            self.live[StorageWeakRef(storage)] = storage.nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_gpus_prediction_is_near_the_peak_of_live_tensors(
    offline, monkeypatch, checkpointing, tiled
):
    """A GPU holds the same tensors. `make bench-memory` measures a CPU's, with its heap's holes."""
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(tiling.FEED_FORWARD_TILE, device, 64)
    recipe, folder = offline(), tiny.save_model("wide", intermediate_size=512, num_hidden_layers=8)
    write_rows("long.jsonl", [{"text": "a" * 510}])
    settings = [
        f"train.tiled_feed_forward={tiled}",
        f"train.gradient_checkpointing={checkpointing}",
    ]
    settings += ["model.name=wide", "data.train=long.jsonl", "train.batch_size=1"]
    predicted = burnish.plan(recipe, [*settings, "device=cuda", "train.max_memory=80GB"]).memory
    policy, _ = tiny.load(folder)
    if not policy.hardware.matmul.native:
        pytest.skip("needs the CPU's fused layers, which save what a GPU's do")
    worker = worker_for(policy, checkpointing=checkpointing, tiled_feed_forward=tiled)
    with LivePeak() as tensors:
        backward(worker, [burnish.Episode([5] * 512)])
    assert 1 < predicted["activations"] / tensors.peak < 1.35


class LazyStream:
    """A side stream whose copies happen as late as they may: when another stream waits for it."""

    def __init__(self):
        self.queued = []

    def wait_stream(self, other):
        while other.queued:
            target, source = other.queued.pop(0)
            target.copy_(source)


class Deferring(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is torch.ops.aten.copy_.default and not self.stream.queued
        self.stream.queued.append(arguments[:2])
        return arguments[0].fill_(torch.nan)


def test_inputs_leave_the_device_and_return_a_layer_ahead(tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path, num_hidden_layers=5)
    expected = gradient(folder, {})
    monkeypatch.setattr(torch.cpu, "Stream", LazyStream)
    monkeypatch.setattr(torch.cpu, "current_stream", LazyStream)
    monkeypatch.setattr(torch.cpu, "stream", Deferring)
    worker = worker_for(*tiny.load(folder), budget=40, **OFFLOADED)
    inputs, held, copying = [], [], []

    def note_input(layer, arguments):
        inputs.append(StorageWeakRef(arguments[0].untyped_storage()))

    def note_work(attention, arguments):
        held.append(sum(not storage.expired() for storage in inputs))
        copying.append(bool(worker._activations._side.queued))

    for layer in worker.policy.layers:
        layer.register_forward_pre_hook(note_input)
        layer.self_attn.register_forward_pre_hook(note_work)
    backward(worker, EPISODES)
    reference.assert_gradients_close(worker.gradients.by_name, expected)
    assert max(held) == 2  # The model itself holds the first, which is the embeddings.
    assert len(copying) > 10 and copying == ([True] * 9 + [False]) * (len(copying) // 10)


def compare_sharded(folder, cluster):
    """Only a GPU may ask for offloading, so it is put into the settled config."""
    plain = Trainer(folder, parallel={"shard": "full"}, precision="fp32", micro_batch_tokens=40)
    config = replace(plain.config, gradient_checkpointing=True, offload_activations=True, **TILED)
    saving = Trainer.from_config(config, cluster)
    for _ in range(2):
        for trainer in (plain, saving):
            trainer.forward_backward(EPISODES)
        expected = plain.optim_step(1e-3).grad_norm
        assert saving.optim_step(1e-3).grad_norm == pytest.approx(expected, rel=1e-4)


def test_two_processes_with_sharded_weights(model_folder):
    train_all([], 2, [partial(compare_sharded, model_folder())], forked=True)


def test_what_cannot_act_is_refused(model_folder, offline):
    with pytest.raises(burnish.InputError, match="offload_activations: the cpu has no memory"):
        Trainer(model_folder(), device="cpu", offload_activations=True)
    with pytest.raises(burnish.InputError, match="tiled_feed_forward: this model has no"):
        burnish.plan(offline("sft", "bloom"), ["train.tiled_feed_forward=true"])
    with pytest.raises(burnish.InputError, match="needs gradient_checkpointing"):
        burnish.plan(
            offline(), ["train={offload_activations: true, gradient_checkpointing: false}"]
        )


def test_a_gpus_fused_layers_are_tiled_and_offloaded_too(model_folder):
    with torch.compiler.set_stance("force_eager"):
        policy, masters = tiny.load(model_folder(), hardware=compiling_cpu(), lora={"rank": 4})
        layer, rows = policy.layers[0], []
        assert "forward" in vars(layer)
        layer.mlp.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
        compare_with_reference(model_folder(), policy, masters, **TILED | OFFLOADED)
    assert len(rows) == 2 and rows[0] > tiling.FEED_FORWARD_TILE["cpu"]
