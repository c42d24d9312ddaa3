"""Detect from a file's content which tool's config it is, and in which form."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.config.serialization import parse_yaml, reject_duplicate_keys
from burnish.importers import (
    axolotl,
    easyr1,
    lightrft,
    llama_factory,
    llama_stack,
    nemo,
    precision_study,
    smolfactory,
    trl,
    trl_script,
    verl,
)
from burnish.importers.hf_trainer import Preset
from burnish.importers.parsers import commands
from burnish.importers.parsers.files import read_text
from burnish.importers.parsers.python_module import PythonModule, parse
from burnish.importers.parsers.shell import ShellScript, UnclosedQuote, flag_name
from burnish.importers.result import Imported, ImportNote
from burnish.importers.table import translate
from burnish.importers.unresolved import Unresolved, resolve_env_defaults
from burnish.utils.errors import InputError

TABLES = (
    verl.TABLE,
    smolfactory.TABLE,
    lightrft.TABLE,
    easyr1.TABLE,
    precision_study.STUDY,
    precision_study.ARM,
    precision_study.TASK,
    nemo.TABLE,
    llama_stack.BODY,
    llama_stack.PROVIDER,
)

_PYTHON = re.compile(
    r"^(class \w+.*:|def \w+\(|import \w|from [\w.]+ import |(\w+ *= *)?\w+\(\s*\w+ *=)",
    re.MULTILINE,
)
_HF_LAUNCH = (
    rf"\btrl ({'|'.join(trl.METHODS)})\b|\b(llamafactory.cli|lmf|axolotl(.cli)?)[ .]train\b"
    r"|__model_name_or_path|\b(sft|dpo|kto|grpo|rloo)\.py .*__(config|dataset_name)\b"
    r"|\bsrc/train\.py \S+\.ya?ml"
)
_LAUNCH = re.compile(
    rf"verl\.trainer\.main|actor_rollout_ref\.|__({'|'.join(lightrft.MARKS)})|{_HF_LAUNCH}",
    re.DOTALL,
)
_LLAMA_STACK_MARKS = ("customizer_url", "output_model_dir"), ("lora_adapter_dim", "n_epochs")


def read_config(path: Path, preset: Preset) -> Imported:
    text, origin = read_text(path), str(path)
    failure = None
    for read in (_as_summary, _as_module, _as_mapping, _as_script):
        try:
            if imported := read(text, path, preset):
                return imported
        except _Malformed as error:  # It may yet be well formed in another language.
            failure = failure or InputError(str(error))
        except RecursionError:
            failure = InputError(f"{origin}: it is nested too deeply.")
    raise failure or InputError(
        f"{origin}: not a config of TRL, Unsloth, Axolotl, LLaMA-Factory, verl, SmolFactory, "
        "LightRFT, EasyR1, NeMo Customizer, Llama Stack or a precision study. The manual's page on "
        "migrating lists the forms that are read."
    )


class _Malformed(InputError):
    pass


def _as_summary(text: str, path: Path, preset: Preset) -> Imported | None:
    return None if "def print_config_summary" in text else lightrft.from_summary(text, str(path))


def _as_module(text: str, path: Path, preset: Preset) -> Imported | None:
    if not _PYTHON.search(text):
        return None
    try:
        tree = parse(text)
    except (SyntaxError, ValueError, MemoryError) as error:
        line, why = getattr(error, "lineno", 1) or 1, getattr(error, "msg", "it cannot be parsed")
        raise _Malformed(f"{path}, line {line}: not valid Python: {why}.") from None
    if trl_script.recognizes(tree):
        return _with_notes(*trl_script.convert(tree, path, preset))
    module = PythonModule(tree, path)
    imported = precision_study.convert(module) or _from_classes(module)
    doubt = "Only running it would tell whether it changes the config."
    doubts = [ImportNote(f"line {line}", "lost", doubt) for line in sorted(module.doubts)]
    return imported and _with_notes(imported, module.variables, doubts)


def _from_classes(module: PythonModule) -> Imported | None:
    if fields := module.fields(smolfactory.MARKS) or module.fields(lightrft.MARKS):
        return _from_mapping(fields, module.path)
    if actor := module.fields(easyr1.ACTOR_MARKS):
        reference = module.fields(easyr1.REF_MARKS, without=easyr1.ACTOR_MARKS)
        return easyr1.from_classes(actor, reference or {}, str(module.path))
    client, training = (module.fields(marks) or {} for marks in _LLAMA_STACK_MARKS)
    return _from_mapping(resolve_env_defaults(client | training), module.path)


def _as_mapping(text: str, path: Path, preset: Preset) -> Imported | None:
    try:
        config = _mapping_in(text, path)
    except InputError as error:
        if path.suffix == ".py":  # Python without a config is not a mistake in YAML.
            return None
        raise _Malformed(str(error)) from None
    if not isinstance(config, dict):
        return None
    if "nbformat" in config:
        return _as_module(trl_script.notebook_code(config), path, preset)
    for tool in (axolotl, llama_factory, verl):
        if tool.recognizes(config):
            return tool.convert(config, path, preset)
    if "model_name_or_path" not in config and (imported := _from_mapping(config, path)):
        return imported
    return trl.convert(config, path, preset) if trl.recognizes(config) else None


def _mapping_in(text: str, path: Path) -> Any:
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text, object_pairs_hook=reject_duplicate_keys)
        except json.JSONDecodeError as error:
            with suppress(ValueError, SyntaxError, TypeError):
                if re.match(r"\s*\{\s*'", text):  # Python prints a dictionary this way.
                    return ast.literal_eval(text.strip())
            if re.match(r'\s*\{\s*"', text):
                raise InputError(f"{path}: not valid JSON: {error}.") from None
        except ValueError as error:
            raise InputError(f"{path}: not valid JSON: {error}.") from None
    return parse_yaml(text, str(path))


def _from_mapping(config: Mapping[str, Any], path: Path) -> Imported | None:
    if isinstance(config.get("method"), Mapping) or "arms" in config:
        raise InputError(f"{path}: it is Burnish's own already. Try: burnish plan {path}")
    for tool in (llama_stack, nemo):
        if tool.recognizes(config):
            return tool.convert(config, str(path))
    if len(config.keys() & {*smolfactory.MARKS}) > 1:
        return translate(smolfactory.TABLE, config, str(path))
    if config.keys() & {*lightrft.MARKS}:
        return lightrft.from_dump(config, str(path))
    return easyr1.convert(config, str(path)) if easyr1.recognizes(config) else None


def _as_script(text: str, path: Path, preset: Preset) -> Imported | None:
    if not _LAUNCH.search(text.replace("-", "_")):
        return None
    try:
        script = ShellScript.read(text)
    except UnclosedQuote as error:
        if re.search(r"\s--\w|actor_rollout_ref\.\S+=", text):
            raise InputError(f"{path}, line {error}: a quote is never closed.") from None
        return None
    run = [
        words for words in commands.joined(script.commands) if words[0] not in ("echo", "printf")
    ]
    # Beside an RL run, a command with transformers' flags is a server or an evaluation.
    launches = [*filter(_launches_rl, run)] or [*filter(_launches_hf, run)]
    if len(launches) > 1:
        raise InputError(f"{path}: it starts {len(launches)} trainings. Keep only one of them.")
    if not launches:
        return None
    imported, strays = _from_command(launches[0], path, preset)
    doubt = "Only running it would give this argument, so it is left out."
    doubts = [ImportNote(f"line {stray.line}", "lost", doubt) for stray in strays]
    return _with_notes(imported, script.variables, doubts)


def _launches_rl(words: list[Any]) -> bool:
    return "verl.trainer.main" in words or _is_lightrft(words) or _is_verl(commands.as_line(words))


def _launches_hf(words: list[Any]) -> bool:
    return bool(re.search(_HF_LAUNCH, commands.as_line(words)))


def _is_lightrft(words: list[Any]) -> bool:
    flags = {flag_name(word) for word in words}
    return bool(flags & {*lightrft.MARKS}) and "model_name_or_path" not in flags


def _is_verl(line: str) -> bool:
    return bool(re.search(r"actor_rollout_ref\.\S+=|verl\.trainer\.main_ppo", line))


def _from_command(
    words: list[Any], path: Path, preset: Preset
) -> tuple[Imported, list[Unresolved]]:
    """Return the import, and the arguments that could not be read."""
    line = commands.as_line(words)
    if "verl.trainer.main" in words:
        return easyr1.convert(commands.omegaconf(words, path), str(path)), []
    if _is_lightrft(words):
        return lightrft.from_flags(words, str(path)), []
    if _is_verl(line):
        config, strays = commands.hydra(words, path)
        return verl.convert(config, path, preset), strays
    config, strays = commands.hf_flags(words, path)
    for tool in (axolotl, llama_factory):
        if tool.recognizes(config):
            return tool.convert(config, path, preset), strays
    program = re.search(r"\btrl \w+|[^\s/]+\.py\b", line)
    return trl.convert(config, path, preset, program[0] if program else ""), strays


def _with_notes(
    imported: Imported, variables: Iterable[str], more: Iterable[ImportNote] = ()
) -> Imported:
    mentioned = set(re.findall(r"\w+", f"{imported.settings} {imported.notes}"))
    text = "Taken from the environment. It counts as not set, so any default in the file applies."
    unset = [ImportNote(f"${name}", "differs", text) for name in sorted({*variables} - mentioned)]
    return replace(imported, notes=(*imported.notes, *more, *unset))
