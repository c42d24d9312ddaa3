"""TRL's trainers, with the defaults of TRL 1.20."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from burnish.config.fields import Count, Fraction, NonNegative, Number, OneOrMore, Positive
from burnish.importers import common, hf_trainer
from burnish.importers.common import unsupported
from burnish.importers.hf_trainer import LENGTH, NO_DROPOUT, Preset, as_setting, sources
from burnish.importers.result import Ignored, Imported, ImportNote, Invalid, Unsupported
from burnish.importers.table import (
    Condition,
    Entry,
    Group,
    ImportTable,
    RecipeBuilder,
    choose,
    translate,
)
from burnish.utils.errors import InputError

_MARKS = {"model_name_or_path", "per_device_train_batch_size", "num_train_epochs", "use_peft"}
_PAIR_LOSSES = {"sigmoid": "sigmoid", "sigmoid_norm": "sigmoid", "hinge": "hinge", "ipo": "ipo"}
_AVERAGES = dict.fromkeys(("dapo", "bnpo", "cispo"), "token")
_AVERAGES |= {"grpo": "sequence", "sapo": "sequence", "dr_grpo": "constant"}
_GRADERS = dict.fromkeys(("accuracy_reward", "reasoning_accuracy_reward"), "math")
_GRADERS |= {"think_format_reward": "format"}
_SAPO = Condition(lambda draft: draft.get("method.loss") == "sapo", "Only the sapo loss reads it.")
_KL = common.switch("beta", "`beta` is 0, so there is no KL.")
_EVALUATED = Condition(
    lambda d: d["dataset_name"] and d["eval_strategy"] in ("steps", "epoch"),
    "Nothing is evaluated.",
)


def recognizes(config: Mapping[str, Any]) -> bool:
    return bool(config.keys() & _MARKS)


def convert(config: Mapping[str, Any], path: Path, preset: Preset, program: str = "") -> Imported:
    """Import a YAML config or a command's flags. `program` is the command's script or verb."""
    notes = []
    method = preset.get("method.name")
    if method not in METHODS and (method := _named(program, [*METHODS])) is None:
        method = _infer(config, path)
        text = f"The config names no trainer, and looks like {method}. Else add method.name=NAME."
        notes = [ImportNote("method.name", "differs", text)]
    imported = translate(table(method), config, str(path), {**preset, "method.name": method})
    return replace(imported, notes=(*notes, *imported.notes))


def _named(text: str, methods: list[str]) -> str | None:
    words = {"simpo" if word == "cpo" else word for word in re.findall("[a-z]+", text.lower())}
    return named.pop() if len(named := words & {*methods}) == 1 else None


def _infer(config: Mapping[str, Any], path: Path) -> str:
    """Take the trainers that know the most fields, and of those the one that a name mentions."""
    known = {m: len(config.keys() & {e.name for e in METHODS[m]}) for m in METHODS}
    likely = [method for method in METHODS if known[method] == max(known.values())]
    names = (path.name, str(config.get("output_dir")), path.resolve().parent.name)
    guesses = likely if len(likely) == 1 else (_named(name, likely) for name in names)
    if method := next(filter(None, guesses), None):
        return method
    raise InputError(
        f"{path}: a config of TRL that may be for {', '.join(likely)}. Say which: "
        f"burnish import {path} method.name={likely[0]}"
    )


def _dataset(field: str, split: str) -> Any:
    def convert(_: str, draft: RecipeBuilder) -> Any:
        spec = {"path": draft["dataset_name"], "name": draft["dataset_config"]}
        return as_setting(sources(field, spec | {"split": draft[split]}, draft))

    return convert


def _mixture(field: str) -> Any:
    def convert(specs: list[dict[str, Any]], draft: RecipeBuilder) -> Any:
        """Each item holds arguments of `load_dataset`. A `fraction` is its weight."""
        weighted = (spec | {"weight": spec.get("fraction"), "columns": None} for spec in specs)
        return as_setting([source for spec in weighted for source in sources(field, spec, draft)])

    return convert


_train = _dataset("dataset_name", "dataset_train_split")
_test = _dataset("dataset_test_split", "dataset_test_split")
COMMON = [
    Entry("dataset_name", str, "data.train", _train),
    Entry("dataset_config", str, "data.train.config", common.indirect),
    Entry("dataset_train_split", str, "data.train.split", common.indirect),
    Entry("dataset_test_split", str, "data.eval", _test, default="test", when=_EVALUATED),
    Entry("datasets", list[dict[str, Any]], "data.train", _mixture("datasets")),
    Entry("test_split_size", Positive, "data.eval_ratio", hf_trainer.held_out_share),
    Entry("use_peft", bool, "model.lora", lambda on, draft: {} if on else None),
    common.ignored("lora_task_type", "The method decides it.", alias="task_type"),
]
SCRIPT_ONLY = [
    Entry("eval_dataset", list[dict[str, Any]], "data.eval", _mixture("eval_dataset")),
    Entry("bias", str, "model.lora.bias", when=hf_trainer.LORA),
    unsupported("init_lora_weights", Any, common.ABSENT, default=True),
]


def _train_on(_: Any, draft: RecipeBuilder) -> str:
    """Either one is `assistant`. With neither, it is `everything`, as in TRL for chats and text."""
    if draft["assistant_only_loss"] or draft["completion_only_loss"]:
        return "assistant"
    if draft["completion_only_loss"] is None:
        text = (
            "Prompts are trained too, as TRL does with chats. If the columns are prompt and "
            "completion, TRL leaves prompts out: add method.train_on=assistant."
        )
        draft.note("completion_only_loss", text)
    return "everything"


def _template(path: str, draft: RecipeBuilder) -> str:
    """It must be a Jinja file."""
    if not path.endswith((".jinja", ".j2")):
        raise Unsupported("Save the template as a .jinja file, and give it as model.chat_template.")
    return path


TEMPLATE = Entry("chat_template_path", str, "model.chat_template", _template)
_SFT = [
    Entry("assistant_only_loss", bool, "method.train_on", _train_on, default=False),
    Entry("completion_only_loss", bool, "method.train_on", _train_on),
    Entry("truncation_mode", str, "data.truncate", {"keep_start": "token"}, default="keep_start"),
    LENGTH,
    Entry("dataset_text_field", str, "data.columns.text", common.column("text")),
    Entry("loss_type", str, "method.loss", dict.fromkeys(("nll", "chunked_nll"), "cross_entropy")),
    TEMPLATE,
    hf_trainer.PACKING,
]


def _pair_loss(names: list[str], draft: RecipeBuilder) -> dict[str, Any]:
    """It is sigmoid, sigmoid_norm, hinge or ipo, with or without sft."""
    weights = draft["loss_weights"] or [1.0] * len(names)
    if len(weights) != len(names) or len({*names} - {"sft"}) != 1:
        raise Invalid("give one preference loss, with or without sft, and a weight for each.")
    weight_of = dict(zip(names, weights, strict=True))
    sft_weight = weight_of.pop("sft", 0.0)
    ((name, weight),) = weight_of.items()
    settings = {"method.loss": choose(_PAIR_LOSSES, name), "method.sft_weight": sft_weight}
    settings["method.length_average"] = True if name == "sigmoid_norm" else "auto"
    return settings | {"method.preference_weight": weight}


def _smoothing(share: float, draft: RecipeBuilder) -> float:
    if draft.get("method.loss") != "sigmoid":
        raise Ignored("This loss does not read it.")
    if share:
        draft.note("label_smoothing", "Earlier TRL applied it to this loss. TRL 1.20 does not.")
    return share


def _orpo(beta: float, draft: RecipeBuilder) -> float:
    """The SFT term is a mean over tokens, but covers only the response."""
    draft.set("method.sft_average", "token")
    draft.note("beta", "ORPO's SFT term covers the response. TRL's covers the prompt too.")
    return beta


def _kto(name: str, draft: RecipeBuilder) -> None:
    """It must be kto."""
    choose({"kto": None}, name)
    draft.set("data.shuffle", True)  # TRL shuffles these rows once, even for a sequential sampler.
    if draft["gradient_accumulation_steps"] > 1:
        text = "KTO's KL is estimated over the whole step, rather than for each micro-batch."
        draft.note("gradient_accumulation_steps", text)


def _cpo(alpha: float, draft: RecipeBuilder) -> None:
    if alpha:
        raise Unsupported("Burnish's SimPO has no SFT term, as with cpo_alpha: 0.")


_BETA = Entry("beta", Positive, "method.beta", default=0.1)
_PAIRS = [LENGTH, NO_DROPOUT]
_DPO = [
    _BETA,
    Entry(
        "loss_type",
        OneOrMore[str],
        ("method.loss", "method.sft_weight"),
        _pair_loss,
        default=["sigmoid"],
    ),
    Entry("loss_weights", OneOrMore[NonNegative], "method.preference_weight", common.indirect),
    Entry("label_smoothing", Fraction, "method.label_smoothing", _smoothing),
    Entry("rpo_alpha", NonNegative, "method.sft_weight"),
    unsupported("f_divergence_type", str, common.ABSENT, default="reverse_kl"),
]
_KTO = [
    _BETA,
    Entry("desirable_weight", Positive, "method.desirable_weight", default=1.0),
    Entry("undesirable_weight", Positive, "method.undesirable_weight"),
    Entry("loss_type", str, (), _kto, default="kto", doc="It is the method's own."),
]
_SIMPO = [
    _BETA,
    Entry("loss_type", str, "method.name", {"simpo": "simpo"}, default="sigmoid"),
    Entry("simpo_gamma", NonNegative, "method.gamma"),
    Entry("label_smoothing", Fraction, "method.label_smoothing"),
    Entry("cpo_alpha", NonNegative, (), _cpo, default=1.0, doc="SimPO has no SFT term."),
]


def _rollout(size: int, draft: RecipeBuilder) -> dict[str, int]:
    """TRL counts completions and updates. They are converted to prompts and rollouts."""
    per_update = draft.get("train.batch_size")
    accumulation = draft["gradient_accumulation_steps"]
    generated = per_update // accumulation * (draft["steps_per_generation"] or accumulation)
    generated = max(draft["generation_batch_size"] or generated, per_update)
    if generated % size:
        raise Invalid(
            f"{size} does not divide the batch of {generated} completions. If the run is for N "
            "GPUs, add parallel.processes=N to this command."
        )
    split = common.split_rollout(
        "num_generations", generated // size, generated / per_update, draft
    )
    updates = split["method.updates"] * (draft["num_iterations"] or 1)
    for setting in ("train.steps", "train.save_every", "eval.every"):
        if draft.get(setting):
            draft.set(setting, math.ceil(draft.get(setting) / updates))
    if updates > 1 and draft.get("method.loss") not in ("cispo", "sapo"):
        draft.set("method.clip_dual", None)
    return split | {"method.group_size": size}


def _clips(low: float, draft: RecipeBuilder) -> dict[str, float]:
    """`epsilon_high` defaults to `epsilon`. For cispo it is the ratio's cap, by default 5."""
    high = draft["epsilon_high"]
    if draft.get("method.loss") != "cispo":
        return {"method.clip_low": low, "method.clip_high": low if high is None else high}
    return {"method.clip_low": 1.0, "method.clip_high": (high or 5.0) - 1}


def _policy_loss(name: str, draft: RecipeBuilder) -> dict[str, str]:
    """It is dapo, bnpo, grpo, dr_grpo, cispo or sapo."""
    loss = "gspo" if draft["importance_sampling_level"] == "sequence" else "ppo"
    if name == "bnpo":
        draft.note("loss_type", "Tokens are averaged over the update, not each micro-batch.")
    average = choose(_AVERAGES, name)
    return {"method.average": average, "method.loss": name if name in ("cispo", "sapo") else loss}


def _scale(by: bool | str, draft: RecipeBuilder) -> bool:
    """`group` is true, and `none` is false."""
    if by == "batch":
        raise Unsupported("Burnish divides by each group's standard deviation, not the batch's.")
    return by in (True, "group")


def _kl_in_reward(beta: float, draft: RecipeBuilder) -> dict[str, Any] | None:
    """The KL is subtracted from the reward."""
    return {"coef": beta, "where": "reward"} if beta else None


def _rewards(_: Any, draft: RecipeBuilder) -> list[Any] | None:
    """`module.name` is `module.py:name`. TRL's accuracy and format rewards become graders."""
    model, names = draft["reward_model_name_or_path"], draft["reward_funcs"] or []
    items = [f"model:{model}"] if model else []
    for name in names:
        module, _, function = name.rpartition(".")
        if "/" in name:
            items.append(f"model:{name}")
        elif module in ("", "trl.rewards") and function in _GRADERS:
            draft.note("reward_funcs", "Burnish's own graders stand in for TRL's.")
            items.append(_GRADERS[function])
        elif module and not module.startswith("trl."):
            items.append(f"{module.replace('.', '/')}.py:{function}")
        else:  # Loading a function from the training script would run that script.
            listed = ", ".join(name.lstrip(":") for name in names)
            weighted = f", weighted {draft['reward_weights']}" * bool(draft["reward_weights"])
            text = f"Put {listed} in a file without the training code. List each as file.py:name"
            draft.need("reward", f"{text}{weighted}.", ["math"])
            return None
    weights = draft["reward_weights"] or [1] * len(items)
    if len(weights) != len(items):
        raise Invalid(f"there are {len(items)} rewards, but {len(weights)} reward_weights.")
    pairs = zip(items, weights, strict=True)
    return [item if weight == 1 else {"source": item, "weight": weight} for item, weight in pairs]


def _lengths(_: int, draft: RecipeBuilder) -> dict[str, int]:
    """`train.max_length` is the sum of the two. A longer prompt is dropped, rather than cut."""
    return common.lengths("max_prompt_length", "max_completion_length")(0, draft)


_RL = [
    Entry("num_generations", Count, ("method.group_size", *common.BATCH), _rollout, default=8),
    Entry("generation_batch_size", Count, common.BATCH, common.indirect),
    Entry("steps_per_generation", Count, common.BATCH, common.indirect),
    Entry("num_iterations", Count, "method.epochs"),
    Entry("epsilon", Fraction, common.CLIPS, _clips, default=0.2),
    Entry("epsilon_high", NonNegative, "method.clip_high", common.indirect),
    Entry("mask_truncated_completions", bool, "method.skip_truncated"),
    Entry("max_completion_length", Count, ("sampling.max_new_tokens",), _lengths, default=512),
    Entry("max_prompt_length", Count, ("train.max_length",), _lengths),
    Entry("temperature", NonNegative, "sampling.temperature"),
    Entry("top_p", Positive, "sampling.top_p"),
    Entry("top_k", int, "sampling.top_k", common.if_positive),
    Entry("repetition_penalty", Positive, "sampling.repetition_penalty"),
    Entry("chat_template_kwargs", dict[str, Any], "data.template_args"),
    Entry("shuffle_dataset", bool, "data.shuffle"),
    Entry("reward_funcs", OneOrMore[str], "reward", _rewards),
    Entry("reward_model_name_or_path", str, "reward", _rewards),
    Entry("reward_weights", OneOrMore[Number], "reward.weight", common.indirect),
    common.ignored("use_vllm", "Burnish's own engine samples, unless you set `engine.name`."),
    replace(NO_DROPOUT, default=None),
]
_GRPO = [
    Entry("loss_type", str, ("method.loss", "method.average"), _policy_loss, default="dapo"),
    Entry(
        "importance_sampling_level",
        Literal["token", "sequence"],
        "method.loss",
        common.indirect,
        doc="`sequence` is `gspo`.",
    ),
    *common.pair(
        "method.sapo_tau", Positive, _SAPO, sapo_temperature_pos=1.0, sapo_temperature_neg=1.05
    ),
    *_RL,
    Entry("delta", Positive, "method.clip_dual"),
    Entry(
        "scale_rewards", bool | Literal["group", "batch", "none"], "method.divide_by_std", _scale
    ),
    Entry("beta", NonNegative, "method.kl.coef", common.if_positive),
    # Times the ratio, k3 has the gradient of k2.
    Entry(
        "use_bias_correction_kl",
        bool,
        "method.kl.estimator",
        {True: "k2", False: "k3"},
        default=True,
        when=_KL,
    ),
    Entry("entropy_coef", NonNegative, "method.entropy_bonus"),
    unsupported("top_entropy_quantile", float, common.ABSENT, default=1.0),
    unsupported("multi_objective_aggregation", str, common.ABSENT, default="sum_then_normalize"),
]
METHODS = {
    "sft": _SFT,
    "dpo": [*_PAIRS, *_DPO],
    "kto": [*_PAIRS, *_KTO],
    "orpo": [*_PAIRS, replace(_BETA, convert=_orpo)],
    "simpo": [*_PAIRS, *_SIMPO],
    "reward": [*_PAIRS, TEMPLATE],
    "grpo": _GRPO,
    "rloo": [*_RL, Entry("beta", NonNegative, "method.kl", _kl_in_reward, default=0.05)],
}
DEFAULTS: dict[str, dict[str, Any]] = {method: {"learning_rate": 1e-6} for method in METHODS}
DEFAULTS |= {"sft": {"learning_rate": 2e-5}, "reward": {"learning_rate": 1e-4}}
DEFAULTS["rloo"]["num_generations"] = 2
ADAPTER = {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
GROUPS = [
    Group(
        common.ABSENT,
        "eos_token *generation_kwargs normalize_advantages reward_clip_range *use_adaptive_entropy "
        "*off_policy_mask_threshold loftq_config formatting_func data_collator callbacks "
        "vllm_sampling_params vllm_*_regex "
        "optimizers compute_* tools environment_factory *rollout_func qat_scheme finetune_last_*",
    ),
    Group(
        "Burnish has one limit for a whole row, `train.max_length`.",
        "max_prompt_length max_completion_length truncation_mode",
    ),
    Group(common.SPEED, "packing_strategy shuffle_dataset dataset_kwargs", "needless"),
    *hf_trainer.GROUPS,
]


_ABOUT = (
    "Burnish reads a YAML config, a shell script with one `trl sft` or the like, and a Python "
    "script or notebook. A YAML config names no trainer, so Burnish infers it from the fields and "
    "the file's name, or asks for `method.name`. In Python it follows the trainer's arguments to "
    "the calls that made them: `SFTConfig` and its siblings, `LoraConfig`, `BitsAndBytesConfig`, "
    "`from_pretrained`, `load_dataset`, and Unsloth's `get_peft_model` and "
    "`train_on_responses_only`. Code that changes the rows is reported, and not applied. A script "
    "that imports `unsloth` gets Unsloth's defaults."
)


def finish(draft: RecipeBuilder) -> None:
    hf_trainer.finish(draft)
    if draft.get("method.name") == "rloo":
        draft.set("method.average", "sequence_sum")
    if draft.get("method.name") in ("grpo", "rloo"):
        draft.need("reward", "A grader like math, or your function as file.py:function.", ["math"])


def table(method: str, *more: Entry) -> ImportTable:
    entries = [*COMMON, *more, *hf_trainer.MODEL, *hf_trainer.TRAINING, *METHODS[method]]
    whole = ImportTable("TRL", _ABOUT, entries, finish, groups=GROUPS)
    return whole.with_defaults(ADAPTER | DEFAULTS[method])
