import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import TorchAoConfig

import burnish
from burnish import InputError
from burnish.batch import build_batch
from burnish.models import load_frozen, nf4, open_trained
from burnish.runs.export import shards
from burnish.runs.export.lazy_weight import LazyWeight
from tests.helpers import reference, tiny
from tests.helpers.training import command, outcome

pytestmark = pytest.mark.slow

PAIR = ([1], list(range(4, 30)))
LORA = ["model.lora={}", "optimizer.lr=1e-2"]


def gap(folder, run="run", **options):
    """The largest difference between plain transformers' log-probabilities and the policy's."""
    ours = load_frozen(open_trained(run), "cpu")(
        build_batch(reference.episodes_of([PAIR]))
    ).logprobs
    return (reference.logprobs(tiny.plain(folder, **options), [PAIR])[0] - ours).abs().max().item()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", []),
        ("llama", LORA),
        ("gpt2", [*LORA, "model.lora.bias=all"]),
        ("gemma2", [*LORA, "model.lora.dora=true", "model.lora.rslora=true"]),
        ("llama", [*LORA, "model.chat_template=chatml"]),
        ("qwen3", [*LORA, "model.chat_template=chatml", "model.quantization=nf4"]),
    ],
    ids=str,
)
def test_a_merged_export_is_the_trained_model(offline, kind, settings):
    burnish.train(offline("sft", kind), settings)
    assert burnish.export("run", "out", merge=True).logit_error < 1e-5
    assert gap("out", attn_implementation="eager") < 1e-4
    assert "quantization_config" not in Path("out/config.json").read_text()


def test_a_small_qlora_delta_survives_the_merge(offline, model_folder):
    burnish.train(offline(), [*LORA, "model.quantization=nf4", "train.steps=1"])
    path = "run/model/adapter_model.safetensors"
    # Rank 8 and scale 2 make each delta 0.001.
    save_file(
        {k: torch.full_like(v, 0.01 if "_A" in k else 0.00625) for k, v in load_file(path).items()},
        path,
    )
    burnish.export("run", "out", merge=True)
    base = tiny.plain(model_folder(), **nf4.loading_kwargs(torch.float32, "cpu", None)).dequantize()
    name = "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(
        load_file("out/model.safetensors")[name],
        base.get_parameter(name) + 0.001,
        atol=1e-6,
        rtol=0,
    )
    assert gap("out") < 1e-4


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_end_of_a_tied_weight_unties_it(offline, model_folder, target):
    burnish.train(offline(), [*LORA, f"model.lora.target_modules={target}"])
    burnish.export("run", "out", merge=True)
    model, original = tiny.plain("out"), tiny.plain(model_folder()).lm_head.weight
    ends = {"lm_head": model.lm_head.weight, "embed_tokens": model.get_input_embeddings().weight}
    assert {name for name, weight in ends.items() if not torch.equal(weight, original)} == {target}
    assert gap("out") < 1e-4


def test_a_bf16_run_exports_exactly_in_half_the_size(offline):
    burnish.train(offline(), ["precision=bf16"])
    assert burnish.export("run/checkpoints/step-4", "out").logit_error < 1e-5
    assert {weight.dtype for weight in load_file("out/model.safetensors").values()} == {
        torch.bfloat16
    }


def test_an_int8_export_reloads(offline, monkeypatch):
    burnish.train(offline(), LORA)
    monkeypatch.setattr(shards, "_SHARD_BYTES", 3 * 10**4)
    assert 0 < burnish.export("run", "out", quantize="int8").logit_error < 0.03
    assert 128 < len(tiny.plain("out").model.layers[0].mlp.up_proj.weight.qdata.unique()) <= 256
    assert gap("out") < 0.2


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_an_int4_export_is_a_quarter_of_the_size(tmp_path, kind):
    wide = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.02}
    wide |= {"moe_intermediate_size": 256} if kind == "qwen3_moe" else {}
    base = tiny.save_model(tmp_path / "base", kind, **wide)
    half = burnish.export(base, tmp_path / "half", dtype="bf16").folder
    result = burnish.export(half, tmp_path / "int4", quantize="int4")
    sizes = [(folder / "model.safetensors").stat().st_size for folder in (result.folder, half)]
    assert 0 < result.logit_error < 0.25 and sizes[0] / sizes[1] < 0.31


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4_text", "deepseek_v3", "mixtral", "gpt_oss"])
def test_transformers_finds_every_weight_of_a_quantized_export(tmp_path, kind, quantize):
    """The export's own check reads the tensors alone, and not the config that describes them."""
    pytest.importorskip("compressed_tensors")
    base = tiny.save_model(tmp_path / "base", kind, initializer_range=0.03)
    result = burnish.export(base, tmp_path / "out", quantize=quantize)
    model, report = open_trained(base).model_class.from_pretrained(
        result.folder, output_loading_info=True, use_kernels=False
    )
    ours, theirs = (m(torch.tensor([PAIR[1]])).logits for m in (model, tiny.plain(base)))
    assert not any(report.values())
    assert (ours - theirs).norm() < (2 * result.logit_error + 0.02) * theirs.norm()


def test_an_int4_export_of_release_0_1_still_loads_and_exports(tmp_path, model_folder):
    from torchao import quantization as ao

    int4 = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    old = str(tmp_path / "old")
    tiny.plain(model_folder(), quantization_config=TorchAoConfig(int4)).save_pretrained(old)
    tiny.tokenizer().save_pretrained(old)
    assert gap(old, run=old) < 1e-4
    assert gap(burnish.export(old, tmp_path / "out").folder, run=old) < 1e-4


def test_weights_that_transformers_keeps_in_fp32_are_not_rounded(tmp_path):
    base = tiny.save_model(tmp_path / "base", "deepseek_v3", initializer_range=0.03)
    folder = burnish.export(base, tmp_path / "out", dtype="bf16").folder
    exported, original = (tiny.plain(path).model.layers[1].mlp for path in (folder, base))
    assert torch.equal(exported.gate.weight, original.gate.weight)
    assert exported.shared_experts.up_proj.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_transformers_reads_an_int4_export_as_burnish_does(offline, kind):
    pytest.importorskip("compressed_tensors")
    burnish.train(offline("sft", kind), LORA)
    burnish.export("run", "out", quantize="int4")
    assert gap("out", run="out") < 1e-4


@pytest.mark.parametrize("options", [{}, {"merge": True}, {"quantize": "int4"}], ids=str)
def test_the_weights_of_one_layer_are_in_memory_at_a_time(offline, tmp_path, monkeypatch, options):
    base = tiny.save_model(tmp_path / "deep", num_hidden_layers=8)
    burnish.train(offline(), [*LORA, f"model.name={base}", "train.steps=1"])
    storages, counts, value = [], [], LazyWeight.value

    def counted(weight):
        storages.append(StorageWeakRef((values := value(weight)).untyped_storage()))
        counts.append(len({storage.cdata for storage in storages if not storage.expired()}))
        return values

    monkeypatch.setattr(LazyWeight, "value", counted)
    burnish.export("run", "out", **options)
    assert len(counts) > 8 * 7 and max(counts) <= 7 + 3  # A layer has seven matrices.


def test_a_head_that_is_stored_apart_from_its_tied_embedding_is_kept(tmp_path):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=False)
    config = Path(base, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert gap(burnish.export(base, tmp_path / "out").folder, run=base) < 1e-4


def test_rounding_that_swamps_the_tuning_is_reported(offline, caplog):
    burnish.train(offline(), ["model.lora={}", "optimizer.lr=1e-6"])
    burnish.export("run", "out", merge=True, dtype="bf16")
    assert "may have lost much of its tuning" in caplog.text


def test_an_export_that_fails_its_check_is_not_kept(offline, monkeypatch):
    burnish.train(offline(), LORA)
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda layer: None)
    with pytest.raises(burnish.BurnishError, match="more than its rounding can explain"):
        burnish.export("run", "out", merge=True)
    assert not list(Path().glob("*out"))


@pytest.mark.parametrize(
    ("method", "merge"), [("sft", False), ("dpo", True), ("reward", False), ("reward", True)]
)
def test_the_card_has_the_runs_figures_and_code_that_runs(offline, method, merge, capsys, tmp_path):
    settings = [
        *LORA,
        "data.eval_ratio=0.2",
        "data.test_ratio=0.2",
        'data.system_prompt="it\'s ```"',
    ]
    metrics = burnish.train(offline(method), settings).metrics
    burnish.export("run", "out", merge=merge)
    card = Path("out/README.md").read_text()
    assert (
        method in yaml.safe_load(card.split("---")[1])["tags"] and str(tmp_path.parent) not in card
    )
    figures = metrics[0]["eval_before_loss"], metrics[-1]["eval_loss"], metrics[-1]["test_loss"]
    assert re.search(r"\| loss " + "".join(rf"\| {x:.4g} \[.*?\] " for x in figures), card)
    exec(re.search(r"````python\n(.*?)````", card, re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip()


def test_users_files_are_never_replaced(offline):
    burnish.train(offline())
    for _ in range(2):
        burnish.export("run", "out")
    Path("out/notes.txt").write_text("mine")
    for to, message in [
        ("out", "holds other files"),
        (".", "the model itself"),
        ("sft.json/x", "is a file"),
    ]:
        with pytest.raises(InputError, match=message):
            burnish.export("run", to)
    refused = command("export", "run", "--to", "new", "--quantize", "int5")
    assert refused.returncode == 2 and "Did you mean" in refused.stderr


def test_an_export_never_replaces_the_base_and_keeps_the_system_prompt(offline):
    burnish.train(offline(), ["data.system_prompt=be brief"])
    burnish.export("run", "out")
    assert open_trained("out").tokens.prompting.system_prompt == "be brief"
    burnish.train(offline(), ["model.name=out", *LORA, "output=second"])
    with pytest.raises(InputError, match="or its base"):
        burnish.export("second", "out")


@pytest.mark.parametrize("setting", ["model.quantization=nf4", "model.lora.target_modules=lm_head"])
def test_all_weights_after_a_merge_resume(offline, setting):
    burnish.train(offline(), [*LORA, setting, "output=first"])
    for output, steps in (("straight", 4), ("run", 2), ("run", 4)):
        burnish.train(offline(), ["model.name=first", f"output={output}", f"train.steps={steps}"])
    assert outcome("run") == outcome("straight")
    assert (
        Path("run/model/config.json").read_text() == Path("straight/model/config.json").read_text()
    )


def test_pushing_to_a_public_repository_must_be_asked_for(offline, hub):
    burnish.train(offline(), ["train.steps=1"])
    hub.repositories["models/me/open"], hub.private["me/open"] = {}, False
    with pytest.raises(InputError, match=r"me/open is public.*--public. The export is in out"):
        burnish.export("run", "out", push="me/open")
    assert not hub.repositories["models/me/open"]
    burnish.export("run", "out", push="me/open", public=True)
    assert "model.safetensors" in hub.repositories["models/me/open"]


def test_a_pushed_adapter_does_not_name_the_path_of_its_base(offline, hub, model_folder):
    burnish.train(offline(), LORA)
    burnish.export("run", "out", push="me/tuned")
    base, pushed = Path(model_folder("llama")), hub.repositories["models/me/tuned"]
    assert not [name for name, content in pushed.items() if bytes(base.parent) in content]
    assert json.loads(pushed["adapter_config.json"])["base_model_name_or_path"] == f"./{base.name}"
    assert str(base) in Path("out/adapter_config.json").read_text()


def test_an_adapter_with_config_overrides_is_pushed_only_merged(offline, hub):
    burnish.train(offline(), [*LORA, "model.config={rope_theta: 50}"])
    with pytest.raises(InputError, match=r"model\.config overrides.*--merge"):
        burnish.export("run", "out", push="me/tuned")
    assert "models/me/tuned" not in hub.repositories


def test_pushing(offline, hub, monkeypatch):
    burnish.train(offline(), LORA)
    burnish.export("run", "adapter", push="me/tuned")
    result = burnish.export("run", "out", merge=True, push="me/tuned")
    assert hub.repositories["models/me/tuned"] == {
        path.name: path.read_bytes() for path in Path("out").iterdir()
    }
    assert hub.private["me/tuned"] and result.url == f"{hub.url}/me/tuned"
    assert json.loads(Path("out/export.json").read_text())["format_version"] == 1
    monkeypatch.setenv("HF_TOKEN", "hf_a_wrong_one")
    with pytest.raises(InputError, match=r"the export is in kept, but could not be sent .*401"):
        burnish.export("run", "kept", push="me/tuned")
    assert Path("kept/adapter_model.safetensors").exists()


def test_a_gguf_export_is_not_taken_for_a_damaged_model(tmp_path):
    (tmp_path / "model-q8_0.gguf").touch()
    with pytest.raises(InputError, match=r"does not read GGUF, .* llama.cpp"):
        burnish.Conversation(str(tmp_path))
