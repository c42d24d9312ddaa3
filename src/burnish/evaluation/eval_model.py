"""The model to evaluate: where it comes from, and how it is prompted and run."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast, get_args

import xxhash

from burnish.config import Recipe, load_recipe
from burnish.config.env_vars import expand_env_vars
from burnish.config.model import DropoutConfig, ModelConfig
from burnish.config.schema import Precision
from burnish.data import Encoder, pinned_sources
from burnish.evaluation.held_out_rows import HeldOutRows
from burnish.evaluation.splits import RunSplits
from burnish.models import Hardware, ModelSpec, choose_hardware, open_model, open_trained
from burnish.models.files.location import Location
from burnish.models.hf_config import working_length
from burnish.models.load import frozen_hardware
from burnish.models.tokenizer import PromptDefaults
from burnish.storage import RunDir, check_starting_point
from burnish.storage.summary import BEST_STEP, find_run
from burnish.utils.checksums import hash_file
from burnish.utils.errors import InputError, did_you_mean

EVALUATIONS_FOLDER = "evaluations"

_MODEL_FILES = ("*.safetensors", "*.bin", "*config.json", "*.py")


@dataclass(frozen=True)
class EvalModel:
    name: str
    source: ModelSpec
    hardware: Hardware
    run: RunDir | None
    """The run whose rows held_out uses."""
    step: int | None
    """How many steps of their run the weights have had."""
    folder: Path
    """Where its evaluations go by default."""
    source_run: RunDir | None
    """The run that made its weights, unless it stands as another run's base."""

    @property
    def is_of_run(self) -> bool:
        return self.run is not None and self.folder.is_relative_to(self.run.path)

    @property
    def context(self) -> int:
        return working_length(self.source.config)

    @property
    def precision(self) -> str:
        """The precision of sampling, in which master weights play no part."""
        return self.hardware.precision.removesuffix("-pure")

    @cached_property
    def weights(self) -> str:
        """A fingerprint of every byte, since training may move only a few weights."""
        source = self.source
        settings = source.settings.model_dump_json(include={"config", "processor", "quantization"})
        digests = [_digest(location) for location in (source.adapter, source.base) if location]
        settings += "+experts" * (source.settings.quantization == "nf4" and source.nf4_experts)
        return xxhash.xxh3_128_hexdigest(repr([digests, settings, source.vocabulary]).encode())


def open_eval_model(
    model: str | Path, run: str | Path | None, device: str, precision: str, trust_remote_code: bool
) -> EvalModel:
    name, path = str(model), Path(model).expanduser()
    check_starting_point(path)
    source_run = find_run(path) if path.is_dir() else None
    run_dir = find_run(Path(run).expanduser()) if run else source_run
    if run and run_dir is None:
        raise InputError(f"run: {run} is not a run's folder. Give one that holds a manifest.json.")
    step: int | None
    if run_dir and _is_base(name, run_dir):
        source = _open_base(run_dir, trust_remote_code)
        step, folder = 0, run_dir.path / EVALUATIONS_FOLDER / "base"
    else:
        source = open_trained(name, trust_remote_code=trust_remote_code)
        step, folder = _step_and_folder(path, source_run)
    if source.value_head:
        raise InputError(f"{name} is a reward model, so it cannot write text.")
    if precision == "auto" and (trained := run_dir if step == 0 else source_run):
        precision = trained.manifest["recipe"]["precision"]
    hardware = _hardware(source, device, precision)
    source = replace(source, trained_dtype=hardware.dtype)
    source_run = None if step == 0 else source_run
    return EvalModel(name, source, hardware, run_dir, step, folder, source_run)


def open_baseline(
    model: str | Path, target: EvalModel, device: str, trust_remote_code: bool
) -> EvalModel:
    """Open a model to compare with, in the target's precision. `base` is that of its run."""
    run = target.run
    if model == "base" and run and not Path(model).exists():
        model = run.manifest["recipe"]["model"]["name"]
    path = run.path if run else None
    return open_eval_model(model, path, device, target.precision, trust_remote_code)


def recipe_of(run: RunDir) -> Recipe:
    """Return the run's recipe without its training-only parts, which may name unset secrets."""
    stored = run.manifest["recipe"]
    needed = ("model", "method", "data", "reward", "environment", "agent", "train", "output")
    settings = {key: stored[key] for key in needed if key in stored}
    if "reward" in stored:
        settings["sampling"] = stored["sampling"]
    return load_recipe(settings)


def held_out_of(run: RunDir, target: EvalModel) -> HeldOutRows:
    """Return the run's copy. Without one, its data is read again, and must be unchanged."""
    if kept := HeldOutRows.read(run.path):
        return kept
    with pinned_sources(run.manifest.get("revisions")):
        recipe, source = recipe_of(run), target.source
        if not (target.source_run and target.source_run.path == run.path):
            source = _open_base(run, source.settings.trust_remote_code)
        encoder = Encoder.of(source.as_in_run(run.manifest["choices"]), recipe.data.system_prompt)
        final_token = run.manifest["choices"].get("final_token")
        splits = RunSplits.load(recipe, replace(encoder, final_token=final_token), run.manifest)
        if not splits.matches_run(run):
            raise InputError(
                f"task held_out: {run.path} kept no copy of its rows, and those of data.train "
                "have changed since it began, or are now read differently, so it is not known "
                "which it held out. Restore them, or write a task with rows that it did not "
                "train on."
            )
        return splits.held_out(test_first=bool(run.manifest["recipe"]["eval"].get("best")))


def _is_base(name: str, run: RunDir) -> bool:
    base = run.manifest["recipe"]["model"]["name"]
    return Path(name).expanduser().resolve() == Path(base).expanduser().resolve()


def _open_base(run: RunDir, trust_remote_code: bool) -> ModelSpec:
    """Open the model as the run began it, with the same template, prompting and quantization."""
    stored = run.manifest["recipe"]
    trained = ModelConfig.model_validate(expand_env_vars(stored["model"], "model"))
    prompting = PromptDefaults(
        expand_env_vars(stored["data"].get("system_prompt"), "data.system_prompt"),
        expand_env_vars(stored["data"].get("template_args", {}), "data.template_args"),
    )
    changes = {"dropout": DropoutConfig(), "router_loss": 0.0}
    settings = trained.model_copy(update=changes | {"trust_remote_code": trust_remote_code})
    revision, recorded = (run.manifest["model"][key] for key in ("revision", "fingerprint"))
    source = open_model(settings, revision, None, prompting, recorded=recorded)
    if source.fingerprint() != recorded:
        raise InputError(
            f"{trained.name} has changed since {run.path} began, so it is not that run's base. "
            "Restore it, or evaluate it without the run."
        )
    source = replace(source, nf4_experts=run.manifest["choices"].get("nf4_experts", False))
    if source.adapter or source.tokens.new or source.settings.quantization != "none":
        return source
    return replace(source, settings=source.settings.model_copy(update={"lora": None}))


def _step_and_folder(path: Path, run: RunDir | None) -> tuple[int | None, Path]:
    if run is None:
        return None, Path(EVALUATIONS_FOLDER, path.resolve().name)
    if found := re.fullmatch(r"step-(\d+)", path.resolve().name):
        return int(found[1]), run.path / EVALUATIONS_FOLDER / found[0]
    step = None
    with suppress(IndexError):
        last = list(run.metrics)[-1]
        step = last.get(BEST_STEP, last["step"])
    return step, run.path / EVALUATIONS_FOLDER / "final"


def _hardware(source: ModelSpec, device: str, precision: str) -> Hardware:
    if precision == "auto":
        return frozen_hardware(source, device)
    if precision not in (known := get_args(Precision)):
        raise InputError(f"precision: there is no {precision!r}. {did_you_mean(precision, known)}")
    return choose_hardware(device, cast(Precision, precision))


def _digest(location: Location) -> str:
    if location.commit:
        return location.commit
    digest = xxhash.xxh3_128()
    for path in sorted(path for kind in _MODEL_FILES for path in Path(location.name).glob(kind)):
        hash_file(digest, path)
    return digest.hexdigest()
