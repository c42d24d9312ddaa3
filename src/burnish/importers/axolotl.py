"""Axolotl's YAML, with the defaults of Axolotl 0.21. It passes most fields on to TRL."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.config.fields import Count, Fraction, Natural, NonNegative, as_list
from burnish.importers import common, hf_trainer, trl
from burnish.importers.hf_trainer import EVALUATES, LORA, OWN_TEMPLATE, SFT, Preset
from burnish.importers.result import Ignored, Imported, Invalid, Unsupported
from burnish.importers.table import Entry, Group, ImportTable, RecipeBuilder, choose, translate

_MARKS = {"datasets", "pretraining_dataset", "sequence_len", "micro_batch_size", "adapter"}
_METHODS = {name: name for name in ("dpo", "kto", "orpo", "simpo", "grpo")} | {"ipo": "dpo"}
_COLUMNS = {
    **{f"field_{name}": name for name in ("messages", "tools", "system", "input", "prompt")},
    **{f"field_{name}": name for name in ("chosen", "rejected", "label")},
    **{"field_instruction": "prompt", "field_output": "answer", "field_completion": "answer"},
    **{"field": "text", "text_column": "text"},
}
_LOADING = ("path", "name", "split", "revision", "data_files", "ds_type", "type")
_NAMES = (
    *("message_property_mappings", "roles", "message_field_role", "message_field_content"),
    *("field_thinking", "template_thinking_key"),
)
_AS_IN_BURNISH = {
    "roles_to_train": ["assistant"],
    "train_on_eos": "turn",
    "train_on_eot": "turn",
    "chat_template": "tokenizer_default",
}
_SPEED_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "swanlab", "expert_parallel")


def recognizes(config: Mapping[str, Any]) -> bool:
    return "base_model" in config and bool(config.keys() & _MARKS)


def convert(config: Mapping[str, Any], path: Path, preset: Preset) -> Imported:
    method = "reward" if config.get("reward_model") else _METHODS.get(str(config.get("rl")), "sft")
    defaults = {"loss_type": ["ipo"]} if config.get("rl") == "ipo" else {}
    whole = table(method).with_defaults(defaults)
    return translate(whole, config, str(path), {**preset, "method.name": method})


def _datasets(field: str, to: str) -> Entry:
    def convert(specs: Any, draft: RecipeBuilder) -> Any:
        """Each `field_*` is a column. Rows are formatted by the chat template, whatever `type`."""
        mix = []
        for spec in ({"path": spec} if isinstance(spec, str) else spec for spec in as_list(specs)):
            kind = spec.get("type") or "pretrain"
            options = {**spec, **kind} if isinstance(kind, dict) else spec
            columns = {_COLUMNS[k]: name for k, name in options.items() if k in _COLUMNS and name}
            for key, value in options.items():
                if value and key not in (*_COLUMNS, *_LOADING) and not _is_usual(key, value):
                    draft.note(f"{field}.{key}", common.ABSENT, "lost")
            if kind in ("completion", "pretrain") and SFT.holds(draft):
                draft.set("data.truncate", "token")
                draft.note(field, "A long text is cut at the limit, not split into several rows.")
            elif "chat_template" not in str(kind):
                text = f"Its prompt format is not used. {OWN_TEMPLATE}"
                draft.note(f"{field}.type", text)
            columns = {role: name for role, name in columns.items() if name != role}
            loading = {key: spec.get(key) for key in _LOADING}
            mix += hf_trainer.sources(field, loading | {"columns": columns}, draft)
        return hf_trainer.as_setting(mix)

    return Entry(field, str | list[dict[str, Any]], to, convert)


def _is_usual(key: str, value: Any) -> bool:
    """Return whether Burnish does as this key of a dataset says without being told."""
    words = [*value.values()] if isinstance(value, dict) else [value]
    is_known = all(word in hf_trainer.CHAT_WORDS for item in words for word in as_list(item))
    return is_known if key in _NAMES else _AS_IN_BURNISH.get(key) == value


def _adapter(kind: str, draft: RecipeBuilder) -> dict[str, Any]:
    """It is lora or qlora."""
    settings = {"lora": {}, "qlora": {"model.quantization": "nf4"}}
    return {"model.lora": {}} | choose(settings, kind)


def _all_linear(on: bool, draft: RecipeBuilder) -> list[str] | None:
    named = draft.get("model.lora.target_modules") or ()
    return ["all-linear", *(n for n in named if n in ("lm_head", "embed_tokens"))] if on else None


def _template(name: str, draft: RecipeBuilder) -> str | None:
    """Only chatml is carried over."""
    if name != "chatml" and not name.startswith(("tokenizer_default", "jinja")):
        draft.note("chat_template", OWN_TEMPLATE)
    return "chatml" if name == "chatml" else None


def _special_tokens(tokens: dict[str, Any], draft: RecipeBuilder) -> None:
    if tokens.keys() - {"pad_token"}:
        raise Unsupported(
            "Burnish keeps the tokenizer's tokens, and finds the end of a turn itself."
        )


def _plugins(names: list[str], draft: RecipeBuilder) -> None:
    if others := [name for name in names if not any(f".{p}." in name for p in _SPEED_PLUGINS)]:
        raise Unsupported(f"Burnish trains without {', '.join(others)}.")


def _truncate(strategy: str, draft: RecipeBuilder) -> str:
    """`truncate` is `token`. Otherwise a long chat is dropped."""
    if strategy == "truncate" and not SFT.holds(draft):
        raise Unsupported("Burnish drops and counts a longer pair.")
    return "token" if strategy == "truncate" else "never"


def _per_epoch(count: int, draft: RecipeBuilder) -> float | None:
    """It is the reciprocal."""
    return 1 / count if count else None


def _total_batch(rows: int, draft: RecipeBuilder) -> int:
    if "gradient_accumulation_steps" in draft.given:
        raise Ignored("`gradient_accumulation_steps` decides.")
    return rows * (draft.get("parallel.processes") or 1)


def _shared_batch(size: int, draft: RecipeBuilder) -> int | None:
    """So many GPUs share their rows, so the batch is divided by it."""
    if size == 1 or not (processes := draft.get("parallel.processes")):
        return None
    if processes % (draft["tensor_parallel_size"] * draft["context_parallel_size"]):
        raise Invalid(f"it does not divide the {processes} processes.")
    return draft.get("train.batch_size") // size


def _finish(draft: RecipeBuilder) -> None:
    if draft.get("optimizer.warmup_ratio") and not draft.given.keys() & {
        "warmup_ratio",
        "warmup_steps",
    }:
        draft.note("warmup_ratio", "Not given, so it is 0.03. Axolotl caps that at 100 steps.")
    trl.finish(draft)
    hf_trainer.continue_adapter("lora_model_dir", draft)


FIRST = [
    Entry("rl", str, "method.name", _METHODS),
    Entry("reward_model", bool, "method.name", {True: "reward", False: None}),
    Entry("excess_length_strategy", str, "data.truncate", _truncate, default="drop"),
    _datasets("datasets", "data.train"),
    _datasets("pretraining_dataset", "data.train"),
    _datasets("test_datasets", "data.eval"),
    Entry("val_set_size", NonNegative, "data.eval_ratio", hf_trainer.held_out_share),
    Entry("adapter", str, ("model.lora", "model.quantization"), _adapter),
]
LAST = [
    Entry("batch_size", Count, "train.batch_size", _total_batch),
    Entry("tensor_parallel_size", Count, "train.batch_size", _shared_batch, default=1),
    Entry("context_parallel_size", Count, "train.batch_size", _shared_batch, default=1),
    Entry("lora_target_linear", bool, "model.lora.target_modules", _all_linear, when=LORA),
    Entry("lora_model_dir", str, "model.name", common.indirect, doc="That adapter is continued."),
    Entry("tokenizer_config", str, "model.tokenizer"),
    Entry("freeze_mm_modules", bool, "model.freeze_vision"),
    Entry("train_on_inputs", bool, "method.train_on", hf_trainer.TRAIN_ON, when=SFT),
    Entry("chat_template", str, "model.chat_template", _template),
    Entry("default_system_message", str, "data.system_prompt"),
    Entry("cosine_min_lr_ratio", Fraction, "optimizer.min_lr_ratio", when=common.COSINE),
    Entry("evals_per_epoch", Natural, "eval.every_epochs", _per_epoch, when=EVALUATES),
    Entry("use_tensorboard", bool, "tracking.to", {True: ["tensorboard"], False: None}),
    Entry(
        "wandb_project",
        str,
        ("tracking.to", "tracking.project"),
        lambda name, draft: {
            "tracking.to": [*(draft.get("tracking.to") or ()), "wandb"],
            "tracking.project": name,
        },
    ),
    Entry("wandb_name", str, "tracking.name", when=common.TRACKED),
    Entry("special_tokens", dict[str, Any], (), _special_tokens, doc="Burnish needs no pad token."),
    Entry("plugins", list[str], (), _plugins, doc=common.SPEED),
]
RENAMES = {
    "base_model": "model_name_or_path",
    "revision_of_model": "model_revision",
    "sequence_len": "max_length",
    "sample_packing": "packing",
    "micro_batch_size": "per_device_train_batch_size",
    "num_epochs": "num_train_epochs",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
    "chat_template_jinja": "chat_template_path",
    "peft_use_rslora": "use_rslora",
    "peft_use_dora": "use_dora",
    "orpo_alpha": "beta",
    "rl_beta": "beta",
    **{f"dpo_{name}": name for name in ("loss_type", "loss_weights", "label_smoothing")},
    **{f"kto_{name}": name for name in ("desirable_weight", "undesirable_weight")},
}
DEFAULTS = {
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "max_length": 512,
    "lr_scheduler_type": "cosine",
    "warmup_ratio": 0.03,
}
GROUPS = [
    Group(
        common.ABSENT,
        "tokens added_tokens_overrides unfrozen_parameters qat relora lisa_n_layers peft use_dft "
        "use_eaft lr_groups cosine_constant_lr_ratio dataset_exact_deduplication reinit_weights "
        "curriculum_sampling early_stopping_patience hub_model_id gptq fp8 model_config "
        "process_reward_model liger_use_token_scaling s2_attention",
    ),
    Group(
        common.SPEED,
        "*_attention *_attn_* flash_* *_kernel *_kernels *sample_packing* dataset_prepared_path "
        "dataset_processes skip_prepare_dataset tokenizer_use_* strict saves_per_epoch "
        "model_type tokenizer_type processor_type *swanlab* quantize_moe_experts use_ray ray_* "
        "loss_watchdog_* wandb_* use_wandb *_parallel_size dp_*_size cut_cross_entropy *tiled_mlp "
        "use_s*moe experts_implementation batch_flattening eot_tokens auto_resume_* *_memory* "
        "experimental_skip_move_to_device hf_use_auth_token num_labels llama4_linearized_experts",
        "needless",
    ),
]
_NO_LENGTH = common.ignored("max_length", "Axolotl's GRPO does not read it.")
_TEMPLATE_ARGS = Entry("chat_template_kwargs", dict[str, Any], "data.template_args")
_ABOUT = (
    "Burnish reads a YAML config, or a script with one `axolotl train`. With `rl`, the fields of "
    "[TRL's trainer](#trl) apply too, and GRPO's are under `trl`. Rows are formatted by the chat "
    "template, so a prompt format such as Alpaca's is not reproduced."
)


def table(method: str) -> ImportTable:
    own = [] if method == "sft" else trl.METHODS[method]
    length = _NO_LENGTH if method == "grpo" else hf_trainer.LENGTH
    extra = [length, hf_trainer.PACKING, trl.TEMPLATE, _TEMPLATE_ARGS]
    extra = [entry for entry in extra if all(entry.name != other.name for other in own)]
    entries = [*FIRST, *hf_trainer.MODEL, *hf_trainer.TRAINING, *LAST, *extra, *own]
    renames = {f"trl.{entry.name}": entry.name for entry in own if entry.name != "max_length"}
    whole = ImportTable("Axolotl", _ABOUT, entries, _finish, groups=[*GROUPS, *trl.GROUPS])
    defaults = DEFAULTS | ({"loss_type": "simpo"} if method == "simpo" else {})
    return replace(whole, renames=renames | RENAMES).with_defaults(defaults)
