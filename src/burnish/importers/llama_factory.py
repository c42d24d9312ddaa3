"""LLaMA-Factory's YAML and dataset_info.json, with the defaults of LLaMA-Factory 0.9.5."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from burnish.config.fields import Count, Fraction, NonNegative, Positive
from burnish.importers import common, hf_trainer
from burnish.importers.hf_trainer import LORA, SFT, Preset
from burnish.importers.parsers.files import find, read_text
from burnish.importers.result import Imported, Invalid, Unsupported
from burnish.importers.table import (
    Condition,
    Entry,
    Group,
    ImportTable,
    RecipeBuilder,
    choose,
    translate,
)
from burnish.importers.unresolved import resolve_env_defaults

_INFO = "dataset_info.json"
_MARKS = {"stage", "finetuning_type", "cutoff_len", "template", "dataset_dir", "lora_target"}
_STAGES = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_COLUMNS = {name: name for name in ("prompt", "messages", "system", "tools", "images")}
_COLUMNS |= {"chosen": "chosen", "rejected": "rejected", "kto_tag": "label"}
_COLUMNS |= {"query": "input", "response": "answer"}
_FOUND_ANYWAY = {"prompt": "instruction", "query": "input", "response": "output"}
_FOUND_ANYWAY |= {"history": "history"}


def recognizes(config: Mapping[str, Any]) -> bool:
    return "model_name_or_path" in config and bool(config.keys() & _MARKS)


def convert(config: Mapping[str, Any], path: Path, preset: Preset) -> Imported:
    folder = resolve_env_defaults(config.get("dataset_dir")) or "data"
    if found := find(f"{folder}/{_INFO}", path):
        config = {**config, "dataset_dir": str(found.parent)}
    return translate(TABLE, config, str(path), preset)


def _definitions(folder: str) -> dict[str, dict[str, Any]] | None:
    if not (path := Path(folder, _INFO)).is_file():
        return None
    try:
        return TypeAdapter(dict[str, dict[str, Any]]).validate_python(json.loads(read_text(path)))
    except ValidationError:
        raise Invalid(f"{path} must map each name to a definition.") from None
    except ValueError as error:
        raise Invalid(f"{path} is not valid JSON: {error}.") from None


def _source(name: str, info: dict[str, Any], draft: RecipeBuilder) -> dict[str, Any]:
    """Return a definition as the arguments of `load_dataset`, with its columns."""
    file = info.get("file_name") and str(Path(draft["dataset_dir"], str(info["file_name"])))
    if not (path := info.get("hf_hub_url") or file):
        raise Invalid(f"{name} has neither a file_name nor an hf_hub_url.")
    given, tags = info.get("columns") or {}, info.get("tags") or {}
    if not isinstance(given, dict) or not isinstance(tags, dict):
        raise Invalid(f"the columns and tags of {name} must be mappings.")
    given = {role: column for role, column in given.items() if column}
    if given.items() <= _FOUND_ANYWAY.items() and draft["stage"] != "pt":
        given = {}
    roles = {"prompt": "text"} if draft["stage"] == "pt" else _COLUMNS
    unread = [role for role in given if role not in roles and given[role] != "history"]
    unread += [tag for tag, word in tags.items() if word not in hf_trainer.CHAT_WORDS]
    for key in unread + ["num_samples"] * bool(info.get("num_samples")):
        draft.note(f"{name}.{key}", common.ABSENT, "lost")
    columns = {roles[role]: column for role, column in given.items() if role in roles}
    where = {"name": info.get("subset"), "split": info.get("split"), "data_dir": info.get("folder")}
    return {"path": path, "columns": columns, **where}


def _datasets(field: str, to: str) -> Entry:
    def convert(given: str | list[str], draft: RecipeBuilder) -> Any:
        """Each name is looked up in `dataset_info.json`, for its source and its columns."""
        names = [name.strip() for name in (given.split(",") if isinstance(given, str) else given)]
        if draft["dataset_dir"] == "ONLINE":
            specs: list[dict[str, Any]] = [{"path": name} for name in names]
        elif (definitions := _definitions(draft["dataset_dir"])) is None:
            raise Unsupported(f"There is no {_INFO} here. Import from the folder where it is run.")
        elif missing := [name for name in names if name not in definitions]:
            raise Invalid(
                f"{Path(draft['dataset_dir'], _INFO)} does not define {missing[0]!r:.60}."
            )
        else:
            specs = [_source(name, definitions[name], draft) for name in names]
        if field == "dataset" and draft["mix_strategy"] != "concat":
            weights = str(draft["interleave_probs"] or ",".join("1" * len(specs))).split(",")
            if len(weights) != len(specs):
                raise Invalid("give one of interleave_probs for each dataset.")
            for spec, weight in zip(specs, weights, strict=True):
                spec["weight"] = _number(weight)
            draft.note("mix_strategy", "An epoch has as many rows as all the datasets together.")
        limited = (spec | {"limit": draft["max_samples"]} for spec in specs)
        return hf_trainer.as_setting(
            [s for d in limited for s in hf_trainer.sources(field, d, draft)]
        )

    return Entry(field, str | list[str], to, convert)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise Invalid("interleave_probs must be numbers with commas between them.") from None


def _stage(stage: str, draft: RecipeBuilder) -> str:
    """It is sft, pt, dpo, kto or rm. SFT cuts long rows at the limit."""
    method = choose(_STAGES, stage)
    if method == "sft":
        draft.set("data.truncate", "token")
    if stage == "pt" and draft["packing"] is None:
        text = "There texts are joined and split into blocks. Here a row is one text, cut to fit."
        draft.note("stage", text)
    return method


def _pair_loss(name: str, draft: RecipeBuilder) -> dict[str, str]:
    """It is sigmoid, hinge, ipo, orpo or simpo."""
    settings = {loss: {"method.loss": loss} for loss in ("sigmoid", "hinge", "ipo")}
    return choose(settings | {loss: {"method.name": loss} for loss in ("orpo", "simpo")}, name)


def _sft_term(weight: float, draft: RecipeBuilder) -> dict[str, Any]:
    if weight and draft.get("method.name") != "dpo":
        raise Unsupported("Burnish adds an SFT term only to DPO.")
    return {"method.sft_weight": weight, "method.sft_average": "sequence"} if weight else {}


def _template(name: str, draft: RecipeBuilder) -> str | None:
    """Only chatml is carried over."""
    if name != "chatml" and draft["stage"] != "pt":
        text = f"{hf_trainer.OWN_TEMPLATE} Its default system prompt may differ."
        draft.note("template", text)
    return "chatml" if name == "chatml" else None


def _bits(bits: int, draft: RecipeBuilder) -> str:
    """It must be 4, by bitsandbytes."""
    if bits != 4 or draft["quantization_method"] not in ("bnb", "bitsandbytes"):
        raise Unsupported("The weights stay unquantized, unless you set model.quantization=nf4.")
    return "nf4"


def _pixels(bound: str, default: int) -> Entry:
    def convert(count: int, draft: RecipeBuilder) -> dict[str, int]:
        return (draft.get("model.processor") or {}) | {f"{bound}_pixels": count}

    name = f"image_{bound}_pixels"
    return Entry(name, Count, "model.processor", convert, default=default, when=_VISION)


def _method_is(*names: str) -> Condition:
    return Condition(lambda d: d.get("method.name") in names, "This method does not read it.")


def _finish(draft: RecipeBuilder) -> None:
    hf_trainer.finish(draft)
    hf_trainer.continue_adapter("adapter_name_or_path", draft)


_DPO = Condition(lambda draft: draft["stage"] == "dpo", "Only the dpo stage reads it.")
_SIGMOID = Condition(lambda d: d.get("method.loss") == "sigmoid", "This loss does not read it.")
_PREFERENCES = _method_is("dpo", "orpo", "simpo", "kto")
_VISION = Condition(
    lambda draft: common.VISION_NAME.search(f"{draft['model_name_or_path']} {draft['template']}"),
    "By its name the model reads no images.",
)
FIRST = [
    Entry("stage", str, "method.name", _stage, default="sft"),
    Entry(
        "pref_loss", str, ("method.name", "method.loss"), _pair_loss, default="sigmoid", when=_DPO
    ),
    Entry("dataset_dir", str, "data.train", common.indirect, default="data"),
    _datasets("dataset", "data.train"),
    _datasets("eval_dataset", "data.eval"),
    Entry("max_samples", Count, "data.train.limit", common.indirect),
    Entry("mix_strategy", str, "data.train.weight", common.indirect, default="concat"),
    Entry("interleave_probs", str, "data.train.weight", common.indirect),
    Entry("val_size", NonNegative, "data.eval_ratio", hf_trainer.held_out_share),
    Entry(
        "finetuning_type",
        str,
        "model.lora",
        lambda kind, draft: choose({"lora": {}, "full": None}, kind),
        default="lora",
        doc="It is lora or full.",
    ),
]
LAST = [
    Entry("adapter_name_or_path", str, "model.name", common.indirect, doc="It is continued."),
    Entry("template", str, "model.chat_template", _template),
    Entry("default_system", str, "data.system_prompt"),
    Entry("enable_thinking", bool, "data.template_args", lambda on, _: {"enable_thinking": on}),
    Entry("train_on_prompt", bool, "method.train_on", hf_trainer.TRAIN_ON, when=SFT),
    Entry("disable_shuffling", bool, "data.shuffle", {True: False, False: True}),
    Entry("pref_beta", Positive, "method.beta", default=0.1, when=_PREFERENCES),
    Entry("pref_ftx", NonNegative, ("method.sft_weight",), _sft_term),
    Entry("dpo_label_smoothing", Fraction, "method.label_smoothing", when=_SIGMOID),
    Entry("simpo_gamma", NonNegative, "method.gamma", when=_method_is("simpo")),
    *common.within(
        "",
        Entry("kto_chosen_weight", Positive, "method.desirable_weight", default=1.0),
        Entry("kto_rejected_weight", Positive, "method.undesirable_weight"),
        when=_method_is("kto"),
    ),
    Entry("quantization_bit", int, "model.quantization", _bits, when=LORA),
    Entry("quantization_method", str, "model.quantization", common.indirect, default="bnb"),
    Entry("pure_bf16", bool, "precision", {True: "bf16-pure", False: None}),
    Entry("use_muon", bool, "optimizer.name", {True: "muon", False: None}),
    Entry("freeze_vision_tower", bool, "model.freeze_vision", default=True, when=_VISION),
    _pixels("min", 32**2),
    _pixels("max", 768**2),
    common.unsupported(
        "freeze_multi_modal_projector", bool, "It is frozen with the vision tower.", default=True
    ),
]
RENAMES = {
    "cutoff_len": "max_length",
    "neat_packing": "packing",
    "lora_rank": "lora_r",
    "lora_target": "lora_target_modules",
    "moe_aux_loss_coef": "router_aux_loss_coef",
    "quantization_type": "bnb_4bit_quant_type",
}
DEFAULTS = {"max_length": 2048, "lora_r": 8, "lora_target_modules": ["all"], "bf16": False}
GROUPS = [
    Group("This recipe trains. To score a model, run `burnish eval`.", "do_predict predict_with_*"),
    Group(
        common.ABSENT,
        "mask_history use_galore use_apollo use_badam use_adam_mini use_llama_pro use_*_loss "
        "pissa_init add_tokens add_special_tokens resize_vocab rope_scaling shift_attn ref_model* "
        "mixture_of_depths train_from_scratch pref_bco_weight freeze_language_model fp8 "
        "create_new_adapter early_stopping_steps tool_format",
    ),
    Group(
        common.SPEED,
        "preprocessing_* plot_loss flash_attn use_unsloth* use_*_kernels use_kt use_reentrant_gc "
        "use_fast_tokenizer double_quantization upcast_* tokenized_path buffer_size ray_* "
        "*swanlab* compute_accuracy print_param_status",
        "needless",
    ),
]
_SHARED = [hf_trainer.LENGTH, hf_trainer.PACKING, replace(hf_trainer.NO_DROPOUT, when=_PREFERENCES)]
TABLE = ImportTable(
    "LLaMA-Factory",
    "Burnish reads a YAML config, or a script with one `llamafactory-cli train`. It looks for "
    "`dataset_info.json` from the working folder, and then from the folders above the config. "
    "Burnish also reads `system`, `history` and `tools` columns that the definition does not name. "
    "It cuts a long row at its end, where LLaMA-Factory shortens both the prompt and the reply.",
    [*FIRST, *hf_trainer.MODEL, *hf_trainer.TRAINING, *_SHARED, *LAST],
    _finish,
    groups=[*GROUPS, *hf_trainer.GROUPS],
    renames=RENAMES,
).with_defaults(DEFAULTS)
