"""A Python script or notebook that trains with TRL or Unsloth, read as a config of TRL."""

import ast
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.config.fields import as_list
from burnish.importers import hf_trainer, trl
from burnish.importers.hf_trainer import Preset
from burnish.importers.parsers.calls import Call, Script, callee, calls_in, dotted_name
from burnish.importers.result import Imported, ImportNote
from burnish.importers.table import translate
from burnish.importers.unresolved import Unresolved, find_unresolved, resolve_env_defaults
from burnish.utils.errors import InputError

_METHOD = "(SFT|DPO|KTO|ORPO|CPO|Reward|GRPO|RLOO)"
_TRAINER, _CONFIG = f"{_METHOD}Trainer", f"{_METHOD}Config|TrainingArguments"
_MODEL = r"(Fast\w*Model|\w+For(CausalLM|SequenceCl\w+|ImageText\w+|Cond\w+))\.from_pretrained"
_ADAPTER = r"LoraConfig|Fast\w*Model\.get_peft_model"
_MASKS = "train_on_responses_only|DataCollatorForCompletionOnlyLM"
_OTHERS = r"BitsAndBytesConfig|load_dataset|train_test_split|get_chat_template"
_WATCHED = "|".join((_TRAINER, _CONFIG, _MODEL, _ADAPTER, _MASKS, _OTHERS))

# The calls' parameters, under the names that TRL's command line has for them.
_RENAMES = {
    _CONFIG: {"0": "output_dir"},
    _MODEL: {"0": "model_name_or_path", "revision": "model_revision"},
    _ADAPTER: {"r": "lora_r", "target_modules": "lora_target_modules"},
    "load_dataset": {"0": "path", "1": "name"},
}
_RENAMES[_ADAPTER]["target_parameters"] = "lora_target_parameters"
_RENAMES[_MODEL] |= dict.fromkeys(
    ("model_name", "pretrained_model_name_or_path"), "model_name_or_path"
)
# These pass other calls' results along, or only tune speed.
_PASSED = (
    *("0", "1", "model", "args", "tokenizer", "processing_class", "ref_model", "peft_config"),
    *("train_dataset", "eval_dataset", "quantization_config", "random_state", "use_cache"),
    *("fast_inference", "gpu_memory_utilization", "max_lora_rank", "num_labels", "inference_mode"),
)
PEFT = {"lora_r": 8, "lora_alpha": 8, "lora_dropout": 0.0}
UNSLOTH_ADAPTER = {"lora_r": 16, "lora_alpha": 16, "lora_target_modules": ["all-linear"]}
UNSLOTH = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "optim": "adamw_8bit",
    "learning_rate": 5e-5,
    "weight_decay": 0.001,
    "warmup_steps": 0.1,
    "seed": 3407,
    "num_generations": 8,
}


def recognizes(tree: ast.Module) -> bool:
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    called = {*map(callee, calls_in(tree, rf"\w+Trainer|{_METHOD}Config"))} - defined
    is_known = any(re.search(rf"\b{_METHOD}(Trainer|Config)$", name) for name in called)
    return is_known or bool(called and _imports(tree, "trl|unsloth"))


def notebook_code(notebook: Mapping[str, Any]) -> str:
    """Return the code cells as one script, without IPython's own commands."""
    cells = (cell for cell in as_list(notebook.get("cells")) if isinstance(cell, dict))
    code = (
        "".join(map(str, as_list(c.get("source")))) for c in cells if c.get("cell_type") == "code"
    )
    script = "\n".join(cell for cell in code if not cell.lstrip().startswith("%%"))
    return re.sub(r"(?m)^([ \t]*)[!%][\w.](?:.*\\\n)*.*", r"\1pass", script)


def convert(
    tree: ast.Module, path: Path, preset: Preset
) -> tuple[Imported, set[str], list[ImportNote]]:
    """Return the import, the environment variables that the script reads, and further notes."""
    if not calls_in(tree, f"{_METHOD}(Trainer|Config)"):
        raise InputError(
            f"{path}: Burnish reads only these trainers: {_METHOD[1:-1]}.".replace("|", ", ")
        )
    script = Script(tree, path, _WATCHED)
    script.enter(_TRAINER if calls_in(tree, _TRAINER) else _CONFIG)
    trainers = script.calls(_TRAINER)
    if len(trainers) > 1:
        raise InputError(f"{path}: it starts {len(trainers)} trainings. Keep only one of them.")
    passed = trainers[0].fields if trainers else {}
    reader = _Reader(script, passed)
    arguments = reader.find(_CONFIG, "args")
    named = re.search(_METHOD, " ".join(call.name for call in (*trainers, arguments) if call))
    if not named or (not arguments and passed.get("args") is not None):
        raise InputError(
            f"{path}: only running it would give its trainer's arguments. If they come from the "
            "command line or a YAML file, import that."
        )
    method = named[0].lower().replace("cpo", "simpo")
    defaults: dict[str, Any] = dict(PEFT)
    is_plain = arguments is not None and arguments.name.endswith("TrainingArguments")
    if is_plain:
        defaults["learning_rate"] = 5e-5
    config = reader.read(arguments, _CONFIG) | reader.read(next(iter(trainers), None))
    if "reward_funcs" in passed:
        functions = [dotted_name(function, tree) for function in as_list(passed["reward_funcs"])]
        config["reward_funcs"] = script.plain(functions)
    if any(find_unresolved([config.get("bf16"), config.get("fp16")])):  # It asks the device.
        config |= {"bf16": None, "fp16": None}
    if script.calls(_MASKS):
        config |= {"assistant_only_loss": True, "data_collator": None}
    model = reader.model(defaults)
    limit = model.pop("max_seq_length", None)
    config = model | reader.data() | config
    if is_unsloth := _imports(tree, "unsloth"):
        defaults |= {} if is_plain else UNSLOTH
        _apply_unsloth(method, config, defaults, limit, preset.get("parallel.processes", 1))
    table = trl.table(method, *trl.SCRIPT_ONLY).with_defaults(defaults)
    table = replace(table, tool="Unsloth") if is_unsloth else table
    imported = translate(table, config, str(path), {**preset, "method.name": method})
    return imported, script.variables, reader.notes


def _imports(tree: ast.Module, modules: str) -> bool:
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    return any(re.match(rf"\w+ ({modules})\b", ast.unparse(node)) for node in imports)


class _Reader:
    """Follows the trainer's arguments to the calls that made them."""

    def __init__(self, script: Script, passed: Mapping[str, Any]) -> None:
        self._script, self._passed = script, passed
        doubt = "Only running it would tell whether this call is made, so it is left out."
        self.notes = [
            ImportNote(f"line {node.lineno}, {callee(node)}", "lost", doubt)
            for node in script.skipped
        ]
        if script.calls("get_chat_template"):
            self.notes.append(ImportNote("get_chat_template", "differs", hf_trainer.OWN_TEMPLATE))

    def find(self, pattern: str, argument: str) -> Call | None:
        """Return the call whose result is the argument, or else the first of its kind."""
        passed, made = self._passed.get(argument), self._script.calls(pattern)
        is_linked = isinstance(passed, Call) and any(passed.cls is call.cls for call in made)
        return passed if is_linked else next(iter(made), None)

    def read(self, call: Call | None, kind: str = "") -> dict[str, Any]:
        fields = {
            _RENAMES.get(kind, {}).get(k, k): v for k, v in (call.fields if call else {}).items()
        }
        if call and (hidden := fields.pop("**", None)):
            self.notes.append(ImportNote(f"** in {call.name}", "lost", f"{hidden} It is left out."))
        return {key: self._script.plain(v) for key, v in fields.items() if key not in _PASSED}

    def model(self, defaults: dict[str, Any]) -> dict[str, Any]:
        loader, adapter = self.find(_MODEL, "model"), self.find(_ADAPTER, "peft_config")
        config = self.read(loader, _MODEL)
        name = self._passed.get("model", self._passed.get("0"))
        if not loader and name is not None:
            config["model_name_or_path"] = self._script.plain(name)
        config |= self.read(self.find("BitsAndBytesConfig", "quantization_config"))
        if loader and loader.name.startswith("Fast"):
            others = [config.pop(key, None) for key in ("full_finetuning", "load_in_16bit")]
            config["load_in_4bit"] = not any([*others, config.get("load_in_8bit")]) and config.get(
                "load_in_4bit", True
            )
            config.setdefault("max_seq_length", 2048)
        if adapter and self._passed.get("peft_config", adapter) is not None:
            defaults |= UNSLOTH_ADAPTER if adapter.name.startswith("Fast") else {}
            config = self.read(adapter, _ADAPTER) | config | {"use_peft": True}
            for part in ("language_layers", "attention_modules", "mlp_modules"):
                if config.get(f"finetune_{part}") is True:
                    del config[f"finetune_{part}"]
        elif isinstance(unknown := self._passed.get("peft_config"), Unresolved):
            config["use_peft"] = unknown
        return config

    def data(self) -> dict[str, Any]:
        config: dict[str, Any] = {}
        rows, held_out = self._passed.get("train_dataset"), self._passed.get("eval_dataset")
        if loaded := self.find("load_dataset", "train_dataset"):
            config["datasets"] = [self.read(loaded, "load_dataset")]
        if loaded and rows is not None and rows is not loaded:
            text = "The script changes the rows first. Burnish reads them as they are stored."
            self.notes.append(ImportNote("train_dataset", "differs", text))
        if isinstance(held_out, Call) and held_out.name.endswith("load_dataset"):
            config["eval_dataset"] = [self.read(held_out, "load_dataset")]
        elif held_out is not None and (split := self.find("train_test_split", "")):
            size = split.fields.get("test_size", split.fields.get("0", 0.25))
            config["test_split_size"] = self._script.plain(size)
        elif held_out is not None:
            config["eval_dataset"] = self._script.plain(held_out)
        return config


def _apply_unsloth(
    method: str, config: dict[str, Any], defaults: dict[str, Any], limit: Any, processes: int
) -> None:
    """Make the changes that Unsloth makes to TRL's arguments."""
    given = resolve_env_defaults(config)
    limit = resolve_env_defaults(limit)
    if method not in ("grpo", "rloo") and isinstance(limit, int):
        own = given.get("max_seq_length") or given.get("max_length")
        own = own or (limit if method == "sft" else 1024)
        config.pop("max_seq_length", None)
        config["max_length"] = min(own, limit) if isinstance(own, int) else own
    if method != "grpo":
        return
    loss = given.get("loss_type")
    defaults["beta"] = None if loss in (None, "dapo", "dr_grpo") else 0.001
    if loss == "dapo":
        defaults |= {"mask_truncated_completions": True, "epsilon_high": 0.28}
    if loss == "dr_grpo":
        config["scale_rewards"] = given.get("scale_rewards", False) is None
    names = "per_device_train_batch_size", "gradient_accumulation_steps", "num_generations"
    rows, steps, size = sizes = [given.get(name, UNSLOTH[name]) for name in names]
    is_split = given.get("steps_per_generation") or given.get("generation_batch_size")
    if not is_split and all(isinstance(n, int) and n > 0 for n in sizes):
        config[names[0]] = size if rows * steps * processes % size else rows
