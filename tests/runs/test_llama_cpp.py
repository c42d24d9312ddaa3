"""Against the real llama.cpp, which `make test-llama-cpp` names in BURNISH_TEST_LLAMA_CPP."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import torch
import transformers

import burnish
from tests.helpers import tiny
from tests.helpers.gguf_models import FAMILIES, TEXT, logprobs, save_family
from tests.helpers.training import write_rows

pytestmark = pytest.mark.llama_cpp

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": TEXT + " \U0001f686"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Get the weather.", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    if not (folder := os.environ.get("BURNISH_TEST_LLAMA_CPP")):
        pytest.fail("Run these with `make test-llama-cpp`.", pytrace=False)
    monkeypatch.setenv("PATH", os.environ["PATH"] + os.pathsep + folder)


@contextmanager
def serving(folder):
    """Yield a function that posts to a llama-server on loopback."""
    (model,) = Path(folder).glob("*.gguf")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "--model", model, "--jinja", "--offline", "--ctx-size", "512"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--parallel", "1"]
    # By default it also rounds its cache and its attention to f16, which is not the file's doing.
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with (
        subprocess.Popen(command) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + 120
            while True:
                assert server.poll() is None and time.monotonic() < deadline
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.05)
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            server.kill()


def same_ids(post, folder, chat=CHAT, **arguments):
    """Check the ids of a chat, as llama.cpp renders and tokenizes it, and return them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, **arguments)["input_ids"]
    prompt = post("/apply-template", messages=chat)["prompt"]
    assert post("/tokenize", content=prompt, add_special=True)["tokens"] == ids
    return ids


def largest_gap(post, model, ids):
    """Compare the ten likeliest tokens after some prefixes."""
    expected, gaps = logprobs(model, ids), []
    for length in (3, len(ids) // 2, len(ids)):
        options = {"n_predict": 1, "n_probs": 10, "temperature": 0, "cache_prompt": False}
        options["grammar"] = 'root ::= "a"'  # A part of a character would hold the report back.
        (step,) = post("/completion", prompt=ids[:length], **options)["completion_probabilities"]
        gaps += [abs(t["logprob"] - expected[length - 1, t["id"]]) for t in step["top_logprobs"]]
    assert len(gaps) == 30
    print(f"The largest gap is {max(gaps):.4f}")
    return max(gaps)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_ids_and_log_probabilities_of_transformers(
    offline, tmp_path, family, caplog
):
    base = save_family(tmp_path / "base", family)
    settings = [f"model.name={base}", "model.lora={}", "train.steps=1"]
    arguments = {"enable_thinking": False} if family.startswith(("qwen3", "gemma4")) else {}
    arguments |= {"date_string": "1 May 2025"} if family == "llama3" else {}
    burnish.train(offline(), [*settings, f"data.template_args={json.dumps(arguments)}"])
    burnish.export("run", "merged", merge=True)
    burnish.export("run", "out", gguf="f16")
    assert "otherwise than training" not in caplog.text
    with serving("out") as post:
        ids = same_ids(post, "merged", **arguments)
        assert largest_gap(post, tiny.plain("merged"), ids) < 0.02


@pytest.mark.parametrize("kind", ["bf16", "q8_0", "q4_0", "q4_k_m"])
def test_the_other_types_run(tmp_path, kind):
    wide = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.02}
    base = save_family(tmp_path / "base", "qwen3", **wide)
    result = burnish.export(base, tmp_path / "out", gguf=kind)
    assert [path.name for path in result.folder.glob("*.gguf")] == [f"model-{kind}.gguf"]
    with serving(result.folder) as post:
        gap = largest_gap(post, tiny.plain(base), same_ids(post, base))
    assert gap < (0.3 if kind.startswith("q4") else 0.03)


def test_a_tuned_model_stops_by_itself_and_calls_tools(tmp_path, monkeypatch):
    def question(city):
        return [{"role": "user", "content": f"Weather in {city}?"}]

    def call(city):
        function = {"name": "weather", "arguments": {"city": city}}
        return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}

    monkeypatch.chdir(tmp_path)
    cities = ["Rome", "Oslo", "Lima", "Cairo", "Tokyo", "Madrid"]
    rows = [{"messages": [*question(city), call(city)], "tools": TOOLS} for city in cities]
    thanks = [{"role": "user", "content": "Thanks!"}, {"role": "assistant", "content": "Any time."}]
    recipe = {
        "model": {"name": SMOLLM, "chat_template": "chatml", "lora": {}},
        "method": {"name": "sft"},
        "data": {"train": write_rows("chats.jsonl", rows + 2 * [{"messages": thanks}])},
        "train": {"steps": 16, "batch_size": 4},
        "optimizer": {"lr": 2e-3},
        **{"device": "cpu", "precision": "fp32", "output": "run"},
    }
    Path("recipe.json").write_text(json.dumps(recipe))
    burnish.train("recipe.json")
    burnish.export("run", "out", gguf="f16")
    with serving("out") as post:
        ids = same_ids(post, "run/model", [{"role": "user", "content": TEXT}])
        assert largest_gap(post, tiny.plain("run/model", dtype=torch.float32), ids) < 0.02
        options = {"temperature": 0, "max_tokens": 64}
        (said,) = post("/v1/chat/completions", messages=thanks[:1], **options)["choices"]
        assert (said["finish_reason"], said["message"]["content"]) == ("stop", "Any time.")
        options |= {"messages": question("Paris"), "tools": TOOLS}
        (called,) = post("/v1/chat/completions", **options)["choices"]
    (function,) = (each["function"] for each in called["message"]["tool_calls"])
    assert (called["finish_reason"], function["name"]) == ("tool_calls", "weather")
    assert json.loads(function["arguments"]) == {"city": "Paris"}
