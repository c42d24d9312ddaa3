"""GGUF exports, as far as they can be checked without llama.cpp."""

import json
import shlex
from itertools import pairwise
from pathlib import Path

import gguf
import pytest
import torch
import transformers

import burnish
from burnish import InputError
from burnish.models import open_trained
from burnish.runs.export.gguf import export as gguf_export
from burnish.runs.export.gguf import llama_cpp
from burnish.runs.export.serving import vllm_options
from tests.helpers import tiny
from tests.helpers.gguf_models import FAMILIES, TEXT, logprobs, save_family
from tests.helpers.scripted_models import scripted_model

pytestmark = pytest.mark.slow


def setting(folder, key):
    (path,) = Path(folder).glob("*.gguf")
    return gguf.GGUFReader(path).get_field(key).contents()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_read_back_from_its_file(tmp_path, family):
    result = burnish.export(save_family(tmp_path / "base", family), tmp_path / "out", gguf="f16")
    assert 0 < result.logit_error < (0.05 if "moe" in family else 0.01)  # Rounding may reroute.
    files = {path.name for path in result.folder.iterdir()}
    assert files == {"model-f16.gguf", "Modelfile", "README.md", "export.json"}


@pytest.mark.parametrize(
    ("kind", "limit"), [("f16", 0.01), ("bf16", 0.05), ("q8_0", 0.1), ("q4_0", 2)]
)
def test_transformers_reads_the_merged_model_from_the_file(offline, tmp_path, kind, limit):
    base = save_family(tmp_path / "base", "mistral")
    burnish.train(offline(), [f"model.name={base}", "model.lora={}", "optimizer.lr=1e-2"])
    burnish.export("run", "out", gguf=kind)
    ids = transformers.AutoTokenizer.from_pretrained(base).encode(TEXT)
    theirs = logprobs(tiny.plain("out", gguf_file=f"model-{kind}.gguf", dtype=torch.float32), ids)
    assert 0 < (theirs - logprobs(tiny.plain("run/model"), ids)).abs().max() < limit
    assert (theirs - logprobs(tiny.plain(base), ids)).abs().max() > 2
    tensors = gguf.GGUFReader(f"out/model-{kind}.gguf").tensors
    assert {t.tensor_type.name.lower() for t in tensors if "ffn_up" in t.name} == {kind}


def test_the_file_has_the_trained_template_and_stops_and_the_modelfile_the_prompt(
    offline, tmp_path
):
    base = save_family(tmp_path / "base", "gemma3")
    prompt = 'Say "hi".\nFROM x {{ y }}'
    settings = [f"model.name={base}", "model.chat_template=chatml", "model.lora={}"]
    burnish.train(offline(), [*settings, f"data.system_prompt={json.dumps(prompt)}"])
    burnish.export("run", "out", gguf="Q8_0")
    template = Path("run/model/chat_template.jinja").read_text()
    assert setting("out", "tokenizer.chat_template") == template
    tokens = setting("out", "tokenizer.ggml.tokens")
    stops = [tokens[setting("out", f"tokenizer.ggml.{name}_token_id")] for name in ("eos", "eot")]
    assert stops == ["<eos>", "<|im_end|>"]
    modelfile = Path("out/Modelfile").read_text()
    assert modelfile.startswith("FROM ./model-q8_0.gguf\n")
    assert f'SYSTEM """{prompt}"""\n' in modelfile and 'PARAMETER stop "<|im_end|>"' in modelfile
    card = Path("out/README.md").read_text()
    assert "llama-server --model model-q8_0.gguf" in card and prompt in card


def test_a_system_prompt_cannot_end_its_quotes(offline, tmp_path, caplog):
    base = save_family(tmp_path / "base", "qwen2")
    prompt = json.dumps('a"""\nADAPTER ./x')
    burnish.train(offline(), [f"model.name={base}", f"data.system_prompt={prompt}"])
    burnish.export("run", "out", gguf="f16")
    assert "ADAPTER" not in Path("out/Modelfile").read_text() and "cannot hold" in caplog.text


def test_a_file_with_another_template_is_not_kept(tmp_path, monkeypatch):
    described = gguf_export.tokenizer_settings
    wrong = {"chat_template": "{{ messages[0].content }}"}
    monkeypatch.setattr(gguf_export, "tokenizer_settings", lambda spec: described(spec) | wrong)
    with pytest.raises(burnish.BurnishError, match="writes another prompt"):
        burnish.export(save_family(tmp_path / "base", "qwen2"), tmp_path / "out", gguf="f16")
    assert not list(tmp_path.glob("*out*"))


def test_a_sliding_window_that_llama_cpp_lacks_ends_the_context(tmp_path, caplog):
    base = save_family(tmp_path / "base", "mistral", sliding_window=100)
    burnish.export(base, tmp_path / "out", gguf="f16")
    assert setting(tmp_path / "out", "llama.context_length") == 100 and "window" in caplog.text


def test_what_cannot_be_written_is_refused_by_name(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(llama_cpp.shutil, "which", lambda name: None)
    llama, dynamic = model_folder(), {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    for folder, options, message in [
        (model_folder("gpt2"), {}, r"a gpt2 model.*--merge.*convert_hf_to_gguf.py"),
        (llama, {}, "tokenizer is of the kind WordLevel"),
        (save_family(tmp_path / "a", "qwen2", hidden_act="relu"), {}, "hidden_act=relu"),
        (save_family(tmp_path / "b", "llama3", rope_parameters=dynamic), {}, "dynamic rotary"),
        (llama, {"gguf": "q4_k_m"}, "needs llama-quantize"),
        (llama, {"gguf": "q8"}, "q8_0"),
        (llama, {"quantize": "int4"}, "quantize: the GGUF type"),
        (llama, {"dtype": "bf16"}, "dtype: the GGUF type"),
    ]:
        with pytest.raises(InputError, match=message):
            burnish.export(folder, tmp_path / "out", **{"gguf": "f16"} | options)


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        ("smollm2", None, None),
        ("qwen2_5", "hermes", None),
        ("qwen3", "hermes", "qwen3"),
        ("qwen3_instruct_2507", "hermes", None),
        ("qwen3_thinking_2507", "hermes", "qwen3"),
        ("qwen3_5_think", "qwen3_coder", "qwen3"),
        ("nemotron_3_nano", "qwen3_coder", "qwen3"),
        ("glm4moe", "glm45", "glm45"),
        ("glm4_7", "glm47", "glm47"),
        ("llama3_1", "llama3_json", None),
        ("mistral_medium_3_5", "mistral", None),
        ("gemma4", "gemma4", "gemma4"),
        ("lfm2_2_5_v4", "lfm2", None),
        ("olmo3_instruct", "olmo3", None),
        ("deepseek_r1_distill", None, "deepseek_r1"),
        ("deepseekv3_v2", "deepseek_v3", None),
        ("deepseekv4_1_flash", "deepseek_v41", "deepseek_v41"),
        ("gptoss", "openai", "openai_gptoss"),
    ],
)
def test_vllm_is_given_the_parsers_of_the_template(tmp_path, template, tools, reasoning):
    scripted_model(tmp_path, template)
    options = vllm_options(open_trained(str(tmp_path)), as_adapter=False)
    values = dict(pairwise(options))
    assert (values.get("--tool-call-parser"), values.get("--reasoning-parser")) == (
        tools,
        reasoning,
    )


def test_the_cards_commands_quote_their_names(offline, tmp_path):
    base = save_family(tmp_path / "base", "qwen3")
    arguments = "data.template_args={enable_thinking: false}"
    burnish.train(offline(), [f"model.name={base}", "model.lora={rank: 12}", arguments])
    burnish.export("run", "a $b")
    lines = Path("a $b/README.md").read_text().splitlines()
    serve, convert = (
        next(shlex.split(line) for line in lines if line.startswith(start))
        for start in ("vllm ", "burnish ")
    )
    assert serve[3:8] == ["--enable-lora", "--lora-modules", "tuned=a $b", "--max-lora-rank", "16"]
    assert json.loads(serve[-1]) == {"enable_thinking": False}
    burnish.export(convert[2], convert[4], gguf=convert[6])
    assert "llama-server --model 'a $b-gguf/model-q8_0.gguf' --jinja" in lines
    assert "set enable_thinking = False" in setting("a $b-gguf", "tokenizer.chat_template")
