"""What TRL, Axolotl and LLaMA-Factory share: transformers' TrainingArguments, PEFT and datasets."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

from burnish.config.fields import (
    BelowOne,
    Count,
    Fraction,
    Natural,
    NonNegative,
    OneOrMore,
    Positive,
)
from burnish.config.methods import METHODS
from burnish.importers import common
from burnish.importers.common import unsupported
from burnish.importers.result import Ignored, Invalid, Unsupported
from burnish.importers.table import Condition, Entry, Group, ImportTable, RecipeBuilder, choose

Preset = Mapping[str, Any]
"""The user's `method.name` and `parallel.processes`, which a config may leave to its command."""

LIMIT_EACH = "The limit on rows applies to each file, rather than to all of them together."
OWN_TEMPLATE = "Burnish uses the model's own chat template, or ChatML if it has none."
LORA = Condition(lambda draft: draft.get("model.lora") is not None, "There is no adapter.")
SFT = Condition(lambda draft: draft.get("method.name") == "sft", "Only SFT reads it.")
EVALUATES = Condition(
    lambda draft: draft.get("data.eval") or draft.get("data.eval_ratio"), "No rows are held out."
)
_WARMS_UP = Condition(
    lambda draft: draft["lr_scheduler_type"] != "constant",
    "transformers' constant schedule has no warmup.",
)
_FLOOR = Condition(
    lambda draft: draft["lr_scheduler_type"].endswith("min_lr"), "This schedule has no floor."
)
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".gz", ".txt")
_SCHEDULES = {name: name for name in ("linear", "cosine", "constant")}
_SCHEDULES |= {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}
_OPTIMIZERS = {"adamw_torch": "adamw", "adamw_8bit": "adamw8bit", "muon": "muon", "sgd": "sgd"}
# Burnish's readers know a chat's keys and roles by these names.
CHAT_WORDS = (
    *("role", "from", "content", "value", "user", "human", "assistant", "gpt", "system"),
    *("tool", "observation", "function_call", "thinking", "reasoning_content"),
)
TRAIN_ON = {True: "everything", False: "assistant"}


def sources(field: str, spec: Mapping[str, Any], draft: RecipeBuilder) -> list[dict[str, Any]]:
    """Return the sources for the arguments of `datasets.load_dataset`."""
    path, files = spec.get("path"), spec.get("data_files")
    if not isinstance(path, str):
        raise Invalid("each dataset needs a path.")
    split = str(spec.get("split") or "train")
    rest = {key: spec[key] for key in ("limit", "weight", "columns") if spec.get(key)}
    if first := re.fullmatch(r"\w+\[(?:0%?)?:([1-9]\d*%?)\]", split.replace(" ", "")):
        rest["limit"] = int(first[1]) if first[1].isdecimal() else first[1]
    elif re.search(r"[\[+]", split):
        text = f"Burnish reads all of one split, or its first rows, and not {split:.60}."
        draft.note(field, text, "lost")
    split = re.split(r"[\[+]", split)[0]
    if spec.get("data_dir"):
        draft.note(field, f"Burnish reads all of {path}, not one folder of it.", "lost")
    if files := files.get(split) if isinstance(files, Mapping) else files:
        is_local = path in _BUILDERS or path.startswith((".", "/", "~")) or path.count("/") != 1
        hub = f"https://huggingface.co/datasets/{path}/resolve/{spec.get('revision') or 'main'}/"
        names = [*map(str, files if isinstance(files, list) else [files])]
        if names[1:] and "limit" in rest:
            draft.note(field, LIMIT_EACH)
        return [{"path": name if is_local else hub + name, **rest} for name in names]
    if path in _BUILDERS:
        raise Unsupported(f"It names no file for the split {split}.")
    if PurePosixPath(path).suffix in _SUFFIXES:
        return [{"path": path, **rest}]
    is_usual = split == "train" and not re.search("eval|test", field)
    where = {"config": spec.get("name"), "revision": spec.get("revision")}
    where["split"] = None if is_usual else split
    return [{"path": path, **{key: value for key, value in where.items() if value}, **rest}]


def as_setting(mix: list[dict[str, Any]]) -> Any:
    """Return sources in their shortest form."""
    if len(mix) == 1:
        mix[0].pop("weight", None)
    short = [source if len(source) > 1 else source["path"] for source in mix]
    return short[0] if len(short) == 1 else short or None


def held_out_share(size: float, draft: RecipeBuilder) -> float | None:
    """Only a share below 1 is carried over."""
    if size >= 1:
        raise Unsupported("Burnish holds out a share of the rows: set data.eval_ratio.")
    return None if draft.get("data.eval") else size


def _targets(given: list[str], draft: RecipeBuilder) -> list[str]:
    """Without it, PEFT's `q_proj` and `v_proj` are adapted. A regex becomes `all-linear`."""
    if any(re.search(r"[*|(\[\\^$]", name) for name in given):
        text = "Burnish takes no regex, and adapts all linear layers until you name them."
        draft.note("lora_target_modules", text, "lost")
        if any("language_model" in name for name in given):
            draft.set("model.freeze_vision", True)
        return ["all-linear"]
    names = [part.strip() for name in given for part in name.split(",")]
    return ["all-linear" if name == "all" else name for name in names]


def _four_bits(on: bool, draft: RecipeBuilder) -> str | None:
    """True is `nf4`."""
    if on and not LORA.holds(draft):
        raise Unsupported("Only a model with an adapter can be quantized.")
    return common.NF4[on]


MODEL = [
    Entry("model_name_or_path", str, "model.name", alias="model_name"),
    Entry("model_revision", str, "model.revision", common.column("main")),
    Entry("trust_remote_code", bool, "model.trust_remote_code", common.trust("trust_remote_code")),
    Entry("router_aux_loss_coef", NonNegative, "model.router_loss"),
    *common.within(
        "",
        Entry("lora_r", Count, "model.lora.rank"),
        Entry("lora_alpha", Positive, "model.lora.alpha"),
        Entry("lora_dropout", BelowOne, "model.lora.dropout"),
        Entry("lora_target_modules", OneOrMore[str], "model.lora.target_modules", _targets),
        Entry("lora_target_parameters", OneOrMore[str], "model.lora.target_parameters"),
        Entry("use_rslora", bool, "model.lora.rslora"),
        Entry("use_dora", bool, "model.lora.dora"),
        when=LORA,
    ),
    Entry("load_in_4bit", bool, "model.quantization", _four_bits),
    unsupported("bnb_4bit_quant_type", str, "Burnish quantizes to nf4.", default="nf4"),
]


def _processes(count: int, draft: RecipeBuilder) -> int:
    """These are flags of accelerate and torchrun."""
    if (draft["nnodes"] or 1) > 1:
        draft.note("nnodes", common.MULTI_NODE)
    return count * (draft["nnodes"] or 1)


def _batch(_: int, draft: RecipeBuilder) -> int:
    """It is the rows per device, times the accumulation, times the processes."""
    per_device = draft["per_device_train_batch_size"] * draft["gradient_accumulation_steps"]
    return per_device * (draft.get("parallel.processes") or 1)


def _optimizer(name: str, draft: RecipeBuilder) -> str:
    """It is any form of AdamW, muon or sgd. AdamW in 8 or 4 bits is `adamw8bit`."""
    if re.fullmatch(r"(paged_)?adamw(_(torch|hf|bnb|apex|fused|xla|npu|\d+bit))*", name):
        if name.endswith("4bit"):
            draft.note("optim", "Burnish keeps the moments in 8 bits.")
        return "adamw8bit" if name.endswith(("8bit", "4bit")) else "adamw"
    return choose(_OPTIMIZERS, name)


def _schedule(name: str, draft: RecipeBuilder) -> str:
    """A schedule that Burnish lacks becomes `cosine`, and is reported."""
    if name not in _SCHEDULES:
        draft.note("lr_scheduler_type", f"Burnish has no {name:.40}, and uses cosine.", "lost")
    return _SCHEDULES.get(name, "cosine")


def _floor(rate: float, draft: RecipeBuilder) -> float | None:
    """It is divided by `learning_rate`."""
    return rate / draft["learning_rate"] if draft["learning_rate"] else None


def _warmup(steps: float, draft: RecipeBuilder) -> dict[str, float]:
    """Below 1, it is a ratio."""
    if "warmup_ratio" in draft.given and not draft.given.get("warmup_steps"):
        return {}
    return {"optimizer.warmup_steps": int(steps)} if steps >= 1 else {_RATIO: steps}


def _precision(_: Any, draft: RecipeBuilder) -> str | None:
    """Both keep fp32 master weights. With `bf16` off and no `fp16`, it is `fp32`."""
    if draft["bf16"] is True or draft["fp16"]:
        return "bf16" if draft["bf16"] is True else "fp16"
    return "fp32" if draft["bf16"] is False else None


def _every(steps: float, draft: RecipeBuilder) -> int:
    """A share of the run needs `max_steps`."""
    if steps < 1 and not draft.get("train.steps"):
        raise Unsupported("Burnish takes a number of steps here, not a share of the run.")
    return max(1, round(steps * (draft.get("train.steps") if steps < 1 else 1)))


def _best(on: bool, draft: RecipeBuilder) -> str | None:
    """The metric must be the loss."""
    is_loss = draft["metric_for_best_model"] in (None, "loss", "eval_loss")
    if on and (not is_loss or METHODS[draft.get("method.name")].row_kind == "prompts"):
        raise Unsupported("Name one of Burnish's held-out metrics as eval.best.")
    return "eval_loss" if on else None


_RATIO = "optimizer.warmup_ratio"
_ORDERS = {"random": True, "sequential": False, "group_by_length": True}
TRAINING = [
    Entry("num_processes", Count, "parallel.processes", _processes, alias="nproc_per_node"),
    Entry("nnodes", Count, "parallel.processes", common.indirect),
    Entry("per_device_train_batch_size", Count, "train.batch_size", _batch, default=8),
    Entry("gradient_accumulation_steps", Count, "train.batch_size", _batch, default=1),
    Entry("num_train_epochs", Positive, "train.epochs", default=3),
    Entry("max_steps", int, "train.steps", common.if_positive),
    Entry("seed", Natural, "train.seed", default=42),
    Entry("train_sampling_strategy", str, "data.shuffle", _ORDERS),
    Entry("optim", str, "optimizer.name", _optimizer),
    Entry("learning_rate", NonNegative, "optimizer.lr", default=5e-5),
    Entry("weight_decay", NonNegative, "optimizer.weight_decay"),
    *common.pair("optimizer.betas", BelowOne, adam_beta1=0.9, adam_beta2=0.999),
    Entry("adam_epsilon", Positive, "optimizer.eps"),
    Entry(
        "max_grad_norm",
        NonNegative,
        ("optimizer.max_grad_norm",),
        lambda norm, draft: {"optimizer.max_grad_norm": norm or None},
    ),
    Entry("lr_scheduler_type", str, "optimizer.schedule", _schedule, default="linear"),
    Entry("lr_scheduler_kwargs.min_lr_rate", Fraction, "optimizer.min_lr_ratio", when=_FLOOR),
    Entry("lr_scheduler_kwargs.min_lr", NonNegative, "optimizer.min_lr_ratio", _floor, when=_FLOOR),
    Entry("warmup_ratio", Fraction, _RATIO, when=_WARMS_UP),
    Entry("warmup_steps", NonNegative, ("optimizer.warmup_steps", _RATIO), _warmup, when=_WARMS_UP),
    Entry("bf16", bool | Literal["auto"], "precision", _precision),
    Entry("fp16", bool, "precision", _precision),
    Entry("tf32", bool | Literal["auto"], "train.tf32", lambda on, draft: on is True),
    Entry("full_determinism", bool, "train.deterministic"),
    Entry("use_cpu", bool, "device", {True: "cpu", False: None}),
    Entry("eval_steps", Positive, "eval.every", _every, when=EVALUATES),
    Entry(
        "eval_strategy",
        bool | Literal["no", "steps", "epoch"],
        "eval.every_epochs",
        lambda strategy, draft: 1 if strategy == "epoch" else None,
        when=EVALUATES,
        alias="evaluation_strategy",
    ),
    Entry("load_best_model_at_end", bool, "eval.best", _best, when=EVALUATES),
    Entry("metric_for_best_model", str, "eval.best", common.indirect, when=EVALUATES),
    Entry("save_steps", Positive, "train.save_every", _every),
    Entry("save_total_limit", int, "train.keep_checkpoints", common.or_all),
    Entry("output_dir", str, "output"),
    common.trackers("report_to", "", "wandb", "tensorboard", "trackio"),
    Entry("run_name", str, "tracking.name", when=common.TRACKED),
]


def _length(limit: int | None, draft: RecipeBuilder) -> int | None:
    if limit and not SFT.holds(draft) and draft.get("data.truncate") is None:
        draft.note("max_length", "Burnish drops and counts a longer row, instead of cutting it.")
    return limit


def _packing(on: bool | None, draft: RecipeBuilder) -> None:
    """Burnish always packs, but its batch size counts rows, not packed sequences."""
    if not on:
        raise Ignored("Burnish packs without changing the batch.")
    draft.note(
        "packing",
        "There the batch size counts packed sequences, and here it counts rows. For as many tokens "
        "in a step, multiply train.batch_size by train.max_length over the mean length of a row.",
    )


def _no_dropout(off: bool, draft: RecipeBuilder) -> None:
    """It turns the adapter's dropout off too."""
    if off and draft.get("model.lora.dropout"):
        draft.set("model.lora.dropout", 0.0)
        if "lora_dropout" in draft.given:
            draft.note("lora_dropout", "This method's trainer turns dropout off.", "needless")


LENGTH = Entry(
    "max_length", Count | None, "train.max_length", _length, default=1024, alias="max_seq_length"
)
PACKING = Entry("packing", bool, "train.batch_size", _packing)
NO_DROPOUT = Entry("disable_dropout", bool, "model.lora.dropout", _no_dropout, default=True)

GROUPS = [
    Group("Burnish uploads no model. Upload the folder of `burnish export`.", "push_to_hub"),
    Group("The weights stay unquantized, unless you set model.quantization=nf4.", "load_in_8bit"),
    Group(
        "Beside the adapter, Burnish trains only the rows of model.lora.train_tokens.",
        "*modules_to_save additional_target",
    ),
    Group(
        "Burnish resumes only its own runs. To start from a checkpoint, give it as model.name.",
        "resume_from_checkpoint",
    ),
    Group(
        common.ABSENT,
        "neftune_noise_alpha label_smoothing_factor optim_args dataloader_drop_last loraplus_* "
        "*rank_pattern *alpha_pattern *layers_to_transform *exclude_modules embedding_l* "
        "center_rewards_coefficient *ld_alpha *use_weighting *sync_ref_model *min_p data_seed",
    ),
    Group(
        common.SPEED,
        "*_checkpointing* *offload* *compile* *liger* *attn_implementation *dtype dataloader_* "
        "ddp* fsdp* deepspeed* accelerat* *log_* logging_* *_num_proc save_* eval_* *eval_batch* "
        "do_train do_eval hub_* *token overwrite_* remove_unused_columns group_by_length pad_to_* "
        "*padding_free precompute_ref_* *vllm* ds3_* *_full_eval *streaming disable_tqdm "
        "device_map cache_dir low_cpu_mem_usage torch_empty_* include_* greater_is_better env "
        "*bnb_* *num_completions_to_print local_rank config_file multi_gpu mixed_precision "
        "num_machines machine_rank main_process_* master_* node_rank rdzv_* standalone",
        "needless",
    ),
]


def finish(draft: RecipeBuilder) -> None:
    if LORA.holds(draft) and not draft.get("model.lora.target_modules"):
        draft.set("model.lora.target_modules", ["q_proj", "v_proj"])
        text = "Not given, so it is PEFT's default for Llama, Qwen, Mistral and Gemma."
        draft.note("lora_target_modules", text)
    if draft.get("model.lora.target_parameters") and draft.get("model.lora.dropout"):
        draft.set("model.lora.dropout", 0.0)
        draft.note("lora_dropout", "An adapter on experts has no dropout.", "lost")
    if SFT.holds(draft):
        draft.set("model.own_dropout", True)
    else:
        draft.settings.get("data", {}).pop("truncate", None)
    common.keep_weights_whole("optim", draft)
    if not draft.get("parallel.processes"):
        text = "It is counted for one GPU. For N of them, add parallel.processes=N to this command."
        draft.note("per_device_train_batch_size", text)
    common.need_model_and_data(draft)


def continue_adapter(field: str, draft: RecipeBuilder) -> None:
    """Start from the adapter that the field names. It knows its own base model and settings."""
    if not (folder := draft[field]):
        return
    if "," in folder or not LORA.holds(draft):
        draft.note(field, "Merge it with `burnish export`, and give that as model.name.", "lost")
        return
    draft.set("model.name", folder)
    draft.set("model.lora", {})
    draft.settings["model"].pop("revision", None)
    draft.note(field, "It is continued with its own settings, and is also the reference model.")


TABLE = ImportTable(
    "Shared by TRL, Axolotl and LLaMA-Factory",
    "These are the fields of transformers' `TrainingArguments` and of TRL's `ModelConfig`. Warmup "
    "starts one update ahead of transformers', whose first learning rate is 0. A model's own "
    "`router_aux_loss_coef` is not applied unless the config gives it. If a chat's length limit "
    "falls in a user's turn, Burnish cuts after the reply before it.",
    [*MODEL, *TRAINING, LENGTH, PACKING],
    groups=GROUPS,
)
