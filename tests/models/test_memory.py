"""What `plan` predicts, and what `train` does about it. `make bench-memory` checks its accuracy."""

import json
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

import burnish
from burnish.cli.app import app
from burnish.models import Policy
from burnish.models.runtime import use_expandable_segments
from burnish.models.tiling import FEED_FORWARD_TILE
from burnish.runs.plan.memory import MemoryPlanner
from burnish.runs.plan.plan import open_plan
from burnish.runs.plan.search import choose_layout
from burnish.sampling import LocalEngine, Request, SamplingParams
from burnish.trainer.sizes import CHECKPOINTING, OFFLOADING
from burnish.trainer.worker import Worker
from tests.helpers import reference, tiny
from tests.helpers.adapter_checks import EPISODES, gradients
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.training import by_position, outcome, train_with, write_rows
from tests.helpers.workers import backward, worker_for

pytestmark = pytest.mark.slow

GIB = 2**30
EIGHT_B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def without_weights(config):
    config.save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    write_rows("long.jsonl", [{"text": "a" * 1023}])
    return ["model.name=large", "data.train=long.jsonl", "precision=bf16"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-pure"])
@pytest.mark.parametrize(
    ("kind", "lora"),
    [("llama", None), ("gpt2", {}), ("mxfp4", {"target_parameters": ["down_proj"]})],
)
def test_the_static_parts_are_what_a_worker_holds(offline, model_folder, kind, lora, precision):
    report = burnish.plan(
        offline("sft", kind), [f"model.lora={json.dumps(lora)}", f"precision={precision}"]
    )
    policy, masters = tiny.load(model_folder(kind), precision, lora=lora)
    worker = worker_for(policy, masters)
    held = {
        "weights": [*policy.parameters(), *(b for b in policy.buffers() if b.dtype == torch.uint8)],
        "gradients": worker.gradients.by_name.values(),
        "optimizer": [*masters.values(), *worker.optimizer.moments.values()],
    }
    for part, tensors in held.items():
        assert report.memory[part] == sum(tensor.nbytes for tensor in tensors), part


def test_the_disk_is_predicted(offline):
    settings = ["train.save_every=2", "train.keep_checkpoints=all"]
    burnish.train(offline(), settings)
    used = sum(path.stat().st_size for path in Path("run").rglob("*.safetensors"))
    assert burnish.plan(offline(), settings).disk_bytes == pytest.approx(used, rel=0.02)


def test_gpt_oss_20b_fits_a_24_gb_card_only_while_packed(offline):
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    config.quantization_config = {"quant_method": "mxfp4"}
    offline()
    settings = [
        *without_weights(config),
        "data={train: long.jsonl}",
        "eval={}",
        "device=cuda",
        "train.max_memory=24GB",
    ]
    planned = CliRunner().invoke(app, ["plan", "gpt-oss-20b-reasoning", *settings, "--json"])
    report = json.loads(planned.stdout)
    assert report["fits"] and 13.7e9 < report["memory"]["weights"] < 13.9e9 < report["peak_bytes"]
    assert report["memory"]["gradients"] == 4 * 7_520_256
    expanded = burnish.plan("gpt-oss-20b-reasoning", [*settings, "model.quantization=none"])
    assert expanded.peak_bytes > 41e9 and "model.quantization=mxfp4" in expanded.advice[1]


def test_following_the_advice_makes_a_run_fit(offline):
    settings = [
        *without_weights(transformers.LlamaConfig(**EIGHT_B)),
        "device=cuda",
        "train.max_memory=12GiB",
    ]
    report = burnish.plan(offline(), [*settings, "train.gradient_checkpointing=false"])
    changes = [line.split()[1].rstrip(",") for line in report.advice[1:]]
    assert (
        not report.fits and "model.lora.rank=16" in changes and "model.quantization=nf4" in changes
    )
    followed = burnish.plan(offline(), [*settings, "train.gradient_checkpointing=false", *changes])
    assert followed.fits and f"{followed.peak_bytes / GIB:.2f} GiB" in report.advice[-1]


def on_a_gpu(config, length):
    settings = [*without_weights(config), "device=cuda", "model.lora={}", "train.batch_size=64"]
    write_rows("long.jsonl", [{"text": "a" * (length - 1)}])
    return settings


def savings_of(report):
    names = "tiled_feed_forward", "gradient_checkpointing", "offload_activations"
    return [name.partition("_")[0] for name in names if report.recipe["train"][name]]


def test_less_memory_means_smaller_micro_batches_and_then_recomputing(offline):
    recipe, settings = offline(), on_a_gpu(transformers.LlamaConfig(**EIGHT_B), 1024)
    reports = [burnish.plan(recipe, [*settings, f"train.max_memory={n}GiB"]) for n in (200, 30, 22)]
    assert all(report.fits for report in reports)
    assert [r.recipe["train"]["micro_batch_tokens"] for r in reports] == [4096, 2048, 1024]
    assert list(map(savings_of, reports)) == [[], [], ["tiled"]]


def test_a_long_context_gets_the_cheapest_savings_that_fit(offline, monkeypatch):
    config = transformers.LlamaConfig(**EIGHT_B, max_position_embeddings=2**16)
    recipe, settings = offline(), on_a_gpu(config, 2**16)

    def plan(gib, *others):
        return burnish.plan(recipe, [*settings, f"train.max_memory={gib}GiB", *others])

    reports = [plan(gib) for gib in (400, 200, 60, 45, 33)]
    assert all(report.fits for report in reports)
    assert list(map(savings_of, reports)) == [
        [],
        ["tiled"],
        ["gradient"],
        ["gradient", "offload"],
        ["tiled", "gradient", "offload"],
    ]
    assert [report.memory["host"] for report in reports] == [0, 0, 0, 16 * GIB, 16 * GIB]
    assert "16.00 GiB of CPU memory" in reports[-1].summary()

    monkeypatch.setattr("burnish.runs.plan.machine.host_limit", lambda: 8 * GIB)
    assert savings_of(plan(45)) == ["tiled", "gradient"]
    refused = plan(45, "train.offload_activations=true")
    assert not refused.fits and "need 16.00 GiB of CPU memory" in refused.advice[0]


def test_a_saving_that_is_changed_on_resume_wins_over_the_earlier_choices(offline):
    settings = [*on_a_gpu(transformers.LlamaConfig(**EIGHT_B), 1024), "train.max_memory=80GB"]
    with open_plan(burnish.load_recipe(offline(), settings), {}, only_planning=True) as plan:
        planner = MemoryPlanner.of(plan)
    for changed, kept in (({OFFLOADING: True}, False), ({CHECKPOINTING: False}, True)):
        resumed = replace(planner, asked={**planner.asked, **changed})
        sizes = choose_layout(resumed.keeping({CHECKPOINTING: kept, OFFLOADING: kept})).memory.sizes
        assert sizes[CHECKPOINTING] == sizes[OFFLOADING] == (not kept)


def test_a_small_model_takes_only_the_micro_batch_that_keeps_a_gpu_busy(offline):
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
    config = transformers.Qwen2Config(**sizes, num_attention_heads=12, num_key_value_heads=2)
    recipe, settings = offline(), on_a_gpu(config, 1024)
    report = burnish.plan(recipe, [*settings, "train.max_memory=80GB"])
    assert report.recipe["train"]["micro_batch_tokens"] == 8192 and report.peak_bytes < 25e9


def test_a_run_from_before_a_saving_existed_resumes_without_it(offline, monkeypatch):
    burnish.train(offline(), ["train.steps=2"])
    manifest = json.loads((path := Path("run/manifest.json")).read_text())
    for name in ("tiled_feed_forward", "offload_activations"):
        del manifest["recipe"]["train"][name], manifest["choices"][f"train.{name}"]
    path.write_text(json.dumps(manifest))
    monkeypatch.setattr("burnish.trainer.sizes.USABLE_MEMORY", 0)  # Auto would take every saving.
    monkeypatch.setitem(FEED_FORWARD_TILE, "cpu", 4)
    assert burnish.plan(offline()).recipe["train"]["tiled_feed_forward"]
    burnish.train(offline())
    assert not burnish.load_recipe("run/recipe.yaml").train.tiled_feed_forward


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_has_configured_the_allocator(monkeypatch, variable):
    given, environment = [], {variable: "max_split_size_mb:64"} if variable else {}
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", given.append)
    with patch.dict(os.environ, environment, clear=True):
        use_expandable_segments()
        assert os.environ == environment  # vLLM would inherit it.
    assert given == ([] if variable else ["expandable_segments:True"])


def test_each_zero_stage_divides_one_more_part(offline):
    settings = [*without_weights(transformers.LlamaConfig(**EIGHT_B)), "device=cuda"]
    settings += ["train.batch_size=64", "train.micro_batch_tokens=1024", "train.max_memory=80GiB"]
    whole = burnish.plan(offline(), settings).memory
    settings += ["parallel={strategy: deepspeed, processes: 8}"]
    one, two, three, offloaded, secondary = (
        burnish.plan(offline(), [*settings, *(f"parallel.{change}" for change in changes)])
        for changes in (
            ["stage=1"],
            ["stage=2"],
            ["stage=3"],
            ["adam_offload=true"],
            ["stage=3", "secondary_size=2"],
        )
    )
    assert one.memory["optimizer"] == three.memory["optimizer"] == whole["optimizer"] // 8
    assert two.memory["gradients"] < whole["gradients"] / 2 < one.memory["gradients"]
    assert 3 * three.memory["weights"] < two.memory["weights"] == whole["weights"]
    assert offloaded.memory["optimizer"] == 0
    assert secondary.memory["weights"] == three.memory["weights"] + whole["weights"] // 2
    assert secondary.traffic_bytes < three.traffic_bytes
    assert one.traffic_bytes == 7 / 8 * (2 * whole["gradients"] + whole["weights"])


def test_what_is_offloaded_makes_room_for_the_cache(recipe):
    settings = [*without_weights(transformers.LlamaConfig(**EIGHT_B))[::2], "device=cuda"]
    settings += ["engine.slots=512", "train.batch_size=128", "sampling.max_new_tokens=1000"]
    settings += ["train.gradient_checkpointing=true", "train.micro_batch_tokens=1024"]
    settings += ["train.max_memory=400GiB"]
    kept = burnish.plan(recipe, settings)
    moved = burnish.plan(recipe, [*settings, "parallel.offload_while_sampling=optimizer"])
    parts = moved.memory
    assert parts["offloaded"] == parts["optimizer"] + parts["gradients"] > parts["cache"]
    assert kept.peak_bytes - moved.peak_bytes == parts["cache"] - parts["activations"] > 0


def test_one_process_gives_up_its_state_while_it_samples(recipe, model_folder, monkeypatch):
    workers, held, build = [], [], Worker.__init__
    monkeypatch.setattr(Worker, "__init__", lambda *a: build(*a) or workers.append(a[0]))

    def watching(completions, **_):
        for worker in workers[-1:]:
            tensors = worker.optimizer.parameters, worker._reference, worker.optimizer.moments
            held.append([any(t.untyped_storage().nbytes() for t in d.values()) for d in tensors])
        return by_position(completions)

    def train(output, parts, *others):
        settings = ["train.steps=2", "method.kl.coef=0.1", "precision=bf16", f"output={output}"]
        workers.clear()
        train_with(recipe, watching, *settings, f"parallel.offload_while_sampling={parts}", *others)
        return outcome(output), held[-1]

    expected, present = train("kept", "[]")
    assert present == [True, True, True]
    assert train("moved", "[reference, optimizer]") == (expected, [True, False, False])
    with StandInEngine("vllm", model_folder()) as server:
        engine = f"engine={{name: vllm, url: '{server.url}'}}", "sampling.max_new_tokens=2"
        engine += "showcase.prompts=[hi]", "data.eval=test.jsonl"  # Sampled after a server's turn.
        served, _ = train("served", "[]", *engine)
        assert train("all", "[weights, reference, optimizer]", *engine) == (served, [False] * 3)


def test_a_run_that_cannot_fit_is_refused_before_any_weights_are_read(offline):
    settings = [*without_weights(transformers.LlamaConfig(**EIGHT_B)), "train.max_memory=20GiB"]
    with pytest.raises(
        burnish.InputError, match=r"needs about 1\d\d.* allows 20.00 GiB.\n  Set model.lora"
    ):
        burnish.train(offline(), settings)
    assert not Path("run").exists()


def test_running_out_of_memory_redoes_the_update_in_smaller_pieces(
    model_folder, monkeypatch, caplog
):
    policy, _ = tiny.load(model_folder())
    expected, read, calls = {k: g.clone() for k, g in gradients(policy).items()}, Policy.read, []

    def cramped(self, tree, *arguments):
        calls.append(len(tree))
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return read(self, tree, *arguments)

    monkeypatch.setattr(Policy, "read", cramped)
    worker = worker_for(policy, budget=40)
    backward(worker, EPISODES)
    reference.assert_gradients_close(worker.gradients.by_name, expected)
    assert "micro-batches of 20 tokens" in caplog.text


def test_running_out_of_memory_samples_the_same_with_fewer_slots(model_folder, monkeypatch):
    policy, _ = tiny.load(model_folder())
    sampler, logits = LocalEngine(policy, 8, 64), Policy.logits

    def cramped(self, hidden):
        if len(hidden) > 2:
            raise torch.OutOfMemoryError
        return logits(self, hidden)

    def tokens():
        with sampler.serving(0) as sample:
            return [
                r.tokens for r in sample([Request((1, 5), tuple(range(8)))], SamplingParams(5))[0]
            ]

    expected = tokens()
    monkeypatch.setattr(Policy, "logits", cramped)
    assert tokens() == expected and sampler.slots == 2


def test_a_size_set_back_to_auto_is_chosen_anew_and_a_showcase_may_be_added(offline):
    burnish.train(offline(), ["train.micro_batch_tokens=7"])
    burnish.train(offline(), ["showcase.prompts=[hi]", "sampling.max_new_tokens=2"])
    assert burnish.load_recipe("run/recipe.yaml").train.micro_batch_tokens > 7
    assert json.loads(Path("run/showcase.jsonl").read_text())["prompt"] == "hi"


class Fp32Sizes(TorchDispatchMode):
    """Notes the size of the largest fp32 tensor that any operation makes."""

    largest = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.largest = max(self.largest, result.numel() * (not result.is_meta))
        return result


def test_a_cpu_without_bf16_never_holds_the_whole_head_in_fp32(offline, monkeypatch):
    capabilities = {k: v for k, v in torch.cpu.get_capabilities().items() if "bf16" not in k}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    folder = tiny.save_model("wide", "phi", vocab_size=150_000)
    tiny.plain(folder, dtype=torch.bfloat16).save_pretrained(folder)
    settings = ["model.name=wide", "model.lora={}", "train.steps=1", "train.batch_size=1"]
    with Fp32Sizes() as sizes:
        (half,) = burnish.train(offline(), [*settings, "precision=bf16"]).metrics
    assert 0 < sizes.largest < 150_000 * 64 / 2
    (full,) = burnish.train(offline(), [*settings, "output=full"]).metrics
    assert half["loss"] == pytest.approx(full["loss"], rel=0.01)
    assert half["grad_norm"] == pytest.approx(full["grad_norm"], rel=0.05)


def test_a_mac_is_planned_with_the_memory_that_its_gpu_may_use(offline, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 5 * GIB)
    assert burnish.plan(offline(), ["device=mps"]).limit_bytes == 5 * GIB
