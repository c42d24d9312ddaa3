"""A reader follows each guide in an empty folder, with a tiny model under the real one's name."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import datasets
import pytest
from typer.testing import CliRunner

import burnish
from burnish.cli.app import app
from tests.helpers import job_servers, manual, texts, tiny
from tests.helpers.training import lines

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL_URL = "http://127.0.0.1:8000"
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Unlike the other tiny models, it can spell any text."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), texts.encoder("chatml").tokenizer
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "vocab_size": len(tokenizer)}
    tiny.save_model(folder, **ids)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _empty_folder(stand_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stand_in, MODEL)
    rows = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(4)]
    hub = {"openai/gsm8k": {"test": datasets.Dataset.from_list(rows)}}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: hub[name])


class Reader:
    """Types a page's commands. Burnish's run in this process, and the others in a shell."""

    def __init__(self, monkeypatch, servers):
        self._monkeypatch, self._servers, self._url = monkeypatch, servers, USUAL_URL
        monkeypatch.setattr(burnish, "serve", self._serve, raising=False)

    def follow(self, page):
        """What each line of the page printed."""
        write_files(page)
        shown = (line for b in manual.blocks(page) if not b.needs_more for line in b.lines)
        # The README's `make` is what runs these tests.
        return {line: self._run(line) for line in shown if not line.startswith("make ")}

    def _run(self, line):
        line = os.path.expandvars(line.replace(USUAL_URL, self._url))
        arguments, words = manual.burnish_arguments(line), manual.words(line)
        if arguments is None:
            return subprocess.check_output(line, shell=True, text=True)
        typed = words[1] + "\n" if words[0] == "echo" else None
        result = CliRunner().invoke(app, shortened(arguments), typed, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.stderr}"
        if ">" in words:
            Path(words[-1]).write_text(result.stdout)
        if words[0].endswith("=$"):
            self._monkeypatch.setenv(words[0].removesuffix("=$"), result.stdout.strip())
        return result.output

    def _serve(self, folder, models, **settings):
        """In the background and on a free port, with threads in place of its workers."""
        started = job_servers.local(
            folder, None, listen=True, train=True, models=models, **settings
        )
        self._url = self._servers.enter_context(started).url
        self._monkeypatch.setenv("NVIDIA_CUSTOMIZER_URL", self._url)


@pytest.fixture
def follow(monkeypatch):
    with ExitStack() as servers:
        yield Reader(monkeypatch, servers).follow


def shortened(arguments):
    """The only changes to a command, which make it quick."""
    if arguments[0] == "train":
        holds_out = burnish.load_recipe(arguments[1], arguments[2:]).data.has("eval")
        return [*arguments, "train.steps=2", *["eval.limit=4"] * holds_out]
    if arguments[0] == "study":  # Each run, and step 0, would be a process.
        one_run = ["arms={usual: null}", "seeds=1", "checkpoints=[]"]
        return [*arguments, *one_run, "recipe.train.steps=2", "recipe.eval.limit=4"]
    if arguments[0] == "chat":
        return [*arguments, "--max-new-tokens", "1", "--temperature", "0"]
    return arguments


def write_files(*pages):
    for block in (block for page in pages for block in manual.blocks(page) if block.file):
        Path(block.file).write_text(block.text)


def run_python(page):
    names = {"burnish": burnish}
    for block in (block for block in manual.blocks(page) if block.language == "python"):
        exec(block.text, names)
    return names


def reply_in(printed):
    return json.loads(next(text for line, text in printed.items() if line.startswith("curl")))


@needs_curl
def test_the_readme(follow):
    write_files("docs/guides/fine-tune.md", "docs/guides/rewards.md")
    printed = follow("README.md")
    assert "difference" in printed["burnish eval runs/grpo --task held_out --against base"]
    assert reply_in(printed)["model"] == "shop"


def test_python_and_plugins(follow):
    assert len(run_python("docs/recipes.md")["result"].metrics) == 2
    assert run_python("docs/graders.md")["rows"][0]["correct"]
    follow("docs/rl.md")
    assert "mine.py:plain_gradient" in Path("runs/quickstart/recipe.yaml").read_text()


def test_the_python_api():
    assert run_python("README.md")["trainer"].weight_version == 1
    names = run_python("docs/python-api.md")
    assert names["resumed"].weight_version == 3 and len(names["result"].metrics) == 2


def test_fine_tuning(follow):
    printed = follow("docs/guides/fine-tune.md")
    assert "⟦" in printed["burnish plan sft.yaml"]
    assert {"README.md", "model.safetensors"} <= {path.name for path in Path("my-model").iterdir()}
    chat = next(text for line, text in printed.items() if "burnish chat" in line)
    assert "\nWarning: The reply was cut off" in chat
    assert run_python("docs/export.md")["piece"]


def test_reinforcement_learning(follow):
    follow("docs/guides/rl.md")
    assert Path("runs/sums/report.html").exists()
    assert lines("runs/rloo/metrics.jsonl")[0]["kl_coef"] == 0.01
    assert "teacher_divergence" in lines("runs/student/metrics.jsonl")[0]


def test_rewards_and_environments(follow):
    follow("docs/guides/rewards.md")
    assert {"reward_math", "reward_brevity"} <= {*lines("runs/brief/metrics.jsonl")[0]}
    assert lines("runs/guess/metrics.jsonl")[0]["environment_failures"] == 0


def test_training_an_agent(follow, monkeypatch):
    ignored = shutil.ignore_patterns("data", "runs")
    shutil.copytree(manual.ROOT / "examples/sql_agent", ".", ignore=ignored, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    printed = follow("docs/guides/agent.md")
    assert "difference" in printed["burnish eval runs/rl --task held_out --against base"]
    step = next(line for line in lines("runs/rl/metrics.jsonl") if line["step"] == 1)
    assert step["agent_failures"] == 0 and step["turns"] >= 1 and "reward_exact" in step


def test_scaling_out(follow):
    follow("docs/guides/scale-out.md")
    assert Path("runs/quickstart/checkpoints/step-2/optimizer.1.safetensors").exists()


def test_evaluating_and_studying(follow):
    printed = follow("docs/guides/evaluate.md")
    assert "pass@4" in printed["burnish eval runs/quickstart --task capitals.yaml"]
    assert Path("studies/rates/report.html").exists()


@needs_curl
def test_serving(follow):
    printed = follow("docs/guides/serve.md")
    assert reply_in(printed)["choices"][0]["message"]["role"] == "assistant"
    assert "grpo" in printed["burnish jobs list"]
    assert Path("shop-adapter/adapter_model.safetensors").exists()
