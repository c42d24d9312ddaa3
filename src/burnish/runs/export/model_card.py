"""A model card that states only what the run recorded."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from burnish.config.serialization import dump_yaml
from burnish.runs.export.convert import ExportInfo
from burnish.storage.run_dir import RunDir
from burnish.storage.summary import HeldOutScores, find_run, held_out_scores


def write_model_card(
    folder: Path, origin: Path, info: ExportInfo, name: str, is_pushed: bool
) -> None:
    run = find_run(origin)
    lines = list(run.metrics) if run else []
    sections = [
        f"---\n{dump_yaml(_metadata(run, info))}---",
        f"# {_escaped(name.rpartition('/')[2])}",
        f"Exported by Burnish ({info.form}). Reloaded, its logits on a probe text differ from "
        f"the trained model's by {info.logit_error:.2%} of their spread.",
    ]
    if info.gguf_file:
        sections += [_gguf_usage(name, info.gguf_file, is_pushed, run)]
    else:
        sections += [_usage(name, info, run), *_serving(name, info, is_pushed)]
    if run and lines:
        step = origin.resolve().name.removeprefix("step-")
        is_checkpoint = origin.resolve().parent.name == "checkpoints" and step.isdigit()
        scores = held_out_scores(lines, int(step) if is_checkpoint else None)
        sections += [_results(scores), _training(run.manifest, lines[: scores.step])]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _metadata(run: RunDir | None, info: ExportInfo) -> dict[str, Any]:
    writes = "image-text-to-text" if info.reads_images else "text-generation"
    metadata: dict[str, Any] = {
        "library_name": "peft" if info.is_adapter else "transformers",
        "pipeline_tag": "text-classification" if info.is_reward_model else writes,
        "tags": ["burnish", *([run.manifest["recipe"]["method"]["name"]] if run else [])],
    }
    if info.gguf_file:
        metadata |= {"library_name": "gguf", "tags": [*metadata["tags"], "gguf"]}
    started_from = run.manifest["model"] if run else {}
    if base := info.base or (started_from.get("revision") and started_from["name"]):
        metadata["base_model"] = base
    if run and (datasets := run.manifest["data"]["train"].get("hub_datasets")):
        metadata["datasets"] = datasets
    return metadata


def _usage(name: str, info: ExportInfo, run: RunDir | None) -> str:
    if info.reads_images and info.is_reward_model:
        return (
            "## Use\n\ntransformers has no scoring class for this family. Give this folder to "
            "Burnish as a reward or a critic."
        )
    task = "SequenceClassification" if info.is_reward_model else "CausalLM"
    kind = f"AutoPeftModelFor{task}" if info.is_adapter else f"AutoModelFor{task}"
    if info.reads_images:
        kind = "AutoPeftModel" if info.is_adapter else "AutoModelForImageTextToText"
    options = ", num_labels=1" if info.is_reward_model else ""
    data = run.manifest["recipe"]["data"] if run else {}
    code = [
        f"from {'peft' if info.is_adapter else 'transformers'} import {kind}",
        "from transformers import AutoTokenizer, GenerationConfig",
        "",
        f"name = {name!r}",
        f"model = {kind}.from_pretrained(name{options})",
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        *_inputs(info, data),
    ]
    if info.is_reward_model:
        code += ["print(model(**inputs).logits.item())"]
    else:
        code += [
            "stop_ids = GenerationConfig.from_pretrained(name).eos_token_id",
            "output = model.generate(**inputs, max_new_tokens=64, eos_token_id=stop_ids)",
            "print(tokenizer.decode(output[0]))",
        ]
    needs = "transformers needs the package `compressed-tensors` to load it.\n\n"
    needs = needs if info.form.endswith("int4") else ""
    return f"## Use\n\n{needs}" + _fenced("python", "\n".join(code) + "\n")


def _gguf_usage(name: str, file: str, is_pushed: bool, run: RunDir | None) -> str:
    tag = re.sub(r"[^a-z0-9_.-]+", "-", name.rpartition("/")[2].lower()).strip("-.") or "tuned"
    download = [["hf", "download", name, "--local-dir", "."]] if is_pushed else []
    sections = [
        "## Use",
        "Run these in the export's folder. With llama.cpp:",
        _commands(*download, ["llama-server", "--model", file, "--jinja"]),
        "With Ollama:",
        _commands(["ollama", "create", tag, "--file", "Modelfile"], ["ollama", "run", tag]),
    ]
    if system := run and run.manifest["recipe"]["data"].get("system_prompt"):
        sections += ["It was trained with this system prompt, so send it to llama.cpp too:"]
        sections += [_fenced("text", f"{system}\n")]
    return "\n\n".join(sections)


def _serving(name: str, info: ExportInfo, is_pushed: bool) -> Iterator[str]:
    if info.is_reward_model:
        return
    serve = ["vllm", "serve", name]
    yield "## Serve"
    if info.is_adapter:
        serve[2:] = [info.base or "BASE_MODEL", "--enable-lora", "--lora-modules", f"tuned={name}"]
        yield "With vLLM, as the model `tuned`. It uses the base model's chat template."
    else:
        yield "With vLLM:"
    yield _commands([*serve, *info.vllm_options])
    if info.has_gguf_family:
        download = [["hf", "download", name, "--local-dir", name]] if is_pushed else []
        convert = ["burnish", "export", name, "--to", f"{name}-gguf", "--gguf", "q8_0"]
        again = " (exporting the run itself would round its weights only once)"
        yield f"With llama.cpp{again if info.form.endswith(('int8', 'int4')) else ''}:"
        file = f"{name}-gguf/model-q8_0.gguf"
        yield _commands(*download, convert, ["llama-server", "--model", file, "--jinja"])


def _commands(*commands: list[str]) -> str:
    return _fenced("sh", "".join(f"{shlex.join(command)}\n" for command in commands))


def _inputs(info: ExportInfo, data: Mapping[str, Any]) -> Iterator[str]:
    if not info.has_template:
        yield 'inputs = tokenizer("What is 2 + 3?", return_tensors="pt")'
        return
    turns = {"system": data.get("system_prompt"), "user": "What is 2 + 3?"}
    turns |= {"assistant": "5"} if info.is_reward_model else {}
    arguments = {"add_generation_prompt": not info.is_reward_model, **data.get("template_args", {})}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text]
    yield f"messages = {messages!r}"
    listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    yield f'inputs = tokenizer.apply_chat_template(messages, {listed}, return_tensors="pt")'


def _results(scores: HeldOutScores) -> str:
    columns = {"Before training": scores.before, f"At step {scores.step}": scores.after}
    columns["Test split"] = scores.test
    columns = {title: metrics for title, metrics in columns.items() if metrics}
    names = dict.fromkeys(key for part in columns.values() for key in part if f"{key}_low" in part)
    if not names:
        return "## Results\n\nThe run had no held-out data, so there are no scores."
    rows = [["Held-out", *columns], ["---"] * (len(columns) + 1)]
    rows += [[name, *(_score(part, name) for part in columns.values())] for name in names]
    rows += [["rows", *(str(p.get("rows", p.get("problems"))) for p in columns.values())]]
    note = "Brackets hold 95% intervals. These are the trained model's figures, before the export."
    return f"## Results\n\n{_table(rows)}\n\n{note}"


def _score(metrics: Mapping[str, Any], name: str) -> str:
    value, low, high = (metrics.get(name + suffix) for suffix in ("", "_low", "_high"))
    if value is None:
        return ""
    return f"{value:.4g}" if low is None or high is None else f"{value:.4g} [{low:.4g}, {high:.4g}]"


def _training(manifest: Mapping[str, Any], lines: list[dict[str, Any]]) -> str:
    recipe, hardware = manifest["recipe"], manifest["hardware"]
    losses = [line["loss"] for line in lines if line["loss"] is not None]
    base, is_on_hub = recipe["model"]["name"], manifest["model"]["revision"]
    facts = {
        "Started from": base if is_on_hub else f"a local model, {Path(base).name}",
        "Method": recipe["method"]["name"],
        "Training rows": f"{manifest['data']['train']['rows']:,}",
        "Steps": f"{len(lines):,}",
        "Trained tokens": f"{sum(line['tokens'] for line in lines):,}",
        "Training loss": f"{losses[0]:.4g} at first, {losses[-1]:.4g} at last" if losses else "",
        "Time in steps": f"{sum(line['seconds'] for line in lines):,.0f} s",
        "Hardware": f"{hardware['name']} ({hardware['device']}, {recipe['precision']})",
        "Versions": ", ".join(f"{name} {number}" for name, number in manifest["versions"].items()),
    }
    rows = [["Fact", "Value"], ["---", "---"], *([k, _escaped(v)] for k, v in facts.items())]
    # The other sections hold paths, which mean nothing to others and may be private.
    sections = ("method", "sampling", "train", "optimizer")
    settings = {key: recipe[key] for key in sections if key in recipe}
    settings |= {"model": {"lora": recipe["model"]["lora"]}} if recipe["model"]["lora"] else {}
    return f"## Training\n\n{_table(rows)}\n\n{_fenced('yaml', dump_yaml(settings))}"


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _fenced(language: str, text: str) -> str:
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}{language}\n{text}{fence}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|]", r"\\\g<0>", text).replace("\n", " ")
