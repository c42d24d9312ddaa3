"""EasyR1's config, under the field names of its early and its current releases."""

import re
from collections.abc import Mapping
from pathlib import Path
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
from burnish.config.overrides import flatten
from burnish.importers import common
from burnish.importers.common import Dtype, if_positive, ignored, short, unsupported, within
from burnish.importers.result import Ignored, Imported, Invalid, Unsupported
from burnish.importers.table import Condition, Entry, ImportTable, RecipeBuilder, translate
from burnish.importers.unresolved import mark_interpolations

ACTOR_MARKS = ("global_batch_size", "micro_batch_size_per_device_for_update", "ppo_epochs", "optim")
REF_MARKS = ("strategy", "offload", "micro_batch_size_per_device_for_experience")

_ACTOR, _REF = "worker.actor.", "worker.ref."
_ROLLOUT, _REWARD = "worker.rollout.", "worker.reward."
_EARLY_NAMES = (
    *("clip_ratio", "entropy_coeff", "use_kl_loss", "kl_loss_coef", "kl_loss_type"),
    *("offload.param_offload", "offload.optimizer_offload", "optim.lr_warmup_steps_ratio"),
)
EARLY_KL = {"algorithm.use_kl_loss": None, f"{_ACTOR}use_kl_loss": True}
_EARLY_LOSS = {f"{_ACTOR}clip_ratio": 0.2, f"{_ACTOR}entropy_coeff": 1e-3}

_METHODS = {"grpo": "grpo", "gae": "ppo", "rloo": "rloo", "reinforce_plus_plus": "reinforce"}
_KL_ESTIMATORS = {"kl": "k1", "abs": "abs", "mse": "k2", "low_var_kl": "low_var_k3"}
_LOSSES = {"default": "ppo", "gspo": "gspo", "gspo_token": "gspo", "cispo": "cispo", "sapo": "sapo"}
_SIGNATURES = {"batch": "easyr1", "sequential": "easyr1-sequential"}
_JINJA_CODE = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_TIES = "Groups are dropped when their rewards are all equal, whatever their mean."
_COPIED = "Derived: EasyR1 copies it from another field."
_FSDP = "Always FSDP, as in EasyR1, unless you set `parallel.strategy`."
_LIKE_THE_ACTOR = "The reference is sharded, and computes, as the policy does."

# Early releases set the KL on the actor, and later ones under `algorithm`.
_ACTOR_KL = Condition(
    lambda draft: _is_early(draft) and draft[f"{_ACTOR}use_kl_loss"],
    "The KL settings under `algorithm` decide.",
)
_KL = Condition(
    lambda d: not (d["algorithm.disable_kl"] or _ACTOR_KL.holds(d)) and d["algorithm.kl_coef"],
    "The KL is off, or the actor's own settings decide it.",
)
_ADAPTIVE = Condition(
    lambda d: (
        _KL.holds(d) and d["algorithm.kl_type"] == "adaptive" and not d["algorithm.use_kl_loss"]
    ),
    "Only an adaptive KL in the reward reads it.",
)
_EVALUATES = Condition(lambda draft: draft.get("data.eval"), "There are no `data.val_files`.")
_SAPO = Condition(lambda draft: draft.get("method.loss") == "sapo", "Only the sapo loss reads it.")
_FILTERS = common.switch("algorithm.online_filtering", "`online_filtering` is off.")
_FUNCTION = common.switch(f"{_REWARD}reward_function", "There is no reward function.")
_LORA = common.switch(f"{_ACTOR}model.lora.rank", "The adapter's rank is 0.")


def recognizes(config: Mapping[str, Any]) -> bool:
    sections = {str(key).partition(".")[0] for key in config}
    is_actor = len(sections & {*ACTOR_MARKS}) > 1
    is_whole = "worker" in sections or {"data", "algorithm"} <= sections
    return (is_whole or is_actor or "actor" in sections) and "actor_rollout_ref" not in sections


def convert(config: Mapping[str, Any], origin: str) -> Imported:
    """Import a whole config, its `worker` section, or the actor's section alone."""
    if not any(str(key).partition(".")[0] in ("worker", "data", "trainer") for key in config):
        config = {"worker": config if "actor" in config else {"actor": config}}
    names = {name for name, _ in flatten(config, lambda key, section: True)}
    defaults: dict[str, Any] = {}
    if all(name.startswith((_ACTOR, _REF)) for name in names):  # The rest is unknown, not default.
        unknown = ("data", "trainer", _ROLLOUT)
        defaults = {entry.name: None for entry in TABLE.entries if entry.name.startswith(unknown)}
    if "algorithm.use_kl_loss" not in names and names & {_ACTOR + name for name in _EARLY_NAMES}:
        defaults |= EARLY_KL | {f"{_REWARD}compute_score": "math"}
        if not any(name.startswith(f"{_ACTOR}clip_ratio_") for name in names):
            defaults |= _EARLY_LOSS
    return translate(TABLE.with_defaults(defaults), mark_interpolations(config), origin)


def from_classes(actor: dict[str, Any], reference: dict[str, Any], origin: str) -> Imported:
    if isinstance(actor.get("model"), dict) and actor["model"].get("trust_remote_code"):
        del actor["model"]["trust_remote_code"]  # A class's default is not the user's consent.
    return convert({"actor": actor, "ref": reference}, origin)


def _is_early(draft: RecipeBuilder) -> bool:
    return draft["algorithm.use_kl_loss"] is None and not draft["algorithm.disable_kl"]


_ALGORITHM = within(
    "algorithm.",
    Entry("adv_estimator", str, "method.name", _METHODS, default="grpo"),
    Entry("gamma", Fraction, "method.gamma", when=common.DISCOUNTS),
    Entry("lam", Fraction, "method.gae_lambda", when=common.CRITIC),
    Entry("disable_kl", bool, "method.kl", common.indirect, doc="True leaves the KL out."),
    Entry("kl_coef", NonNegative, "method.kl.coef", default=1e-3, when=_KL),
    Entry("use_kl_loss", bool, "method.kl.where", common.KL_PLACES, default=False, when=_KL),
    Entry("kl_penalty", str, "method.kl.estimator", _KL_ESTIMATORS, default="kl", when=_KL),
    Entry("kl_type", str, "method.kl.target", common.indirect, when=_KL, doc="`adaptive` sets it."),
    Entry("kl_target", NonNegative, "method.kl.target", if_positive, default=0.1, when=_ADAPTIVE),
    Entry("kl_horizon", Natural, "method.kl.horizon", if_positive, when=_ADAPTIVE),
    Entry("online_filtering", bool, "method.dynamic_sampling", doc=_TIES),
    unsupported("filter_key", str, "Groups are judged by their whole reward.", default="overall"),
    unsupported("filter_low", float, _TIES, default=0.01),
    unsupported("filter_high", float, _TIES, default=0.99),
)


def _source(name: str, draft: RecipeBuilder) -> Any:
    """A split may follow `@`."""
    path, at, split = name.rpartition("@")
    return {"path": path, "split": split} if at and split.isidentifier() else name or None


def _prompt_template(given: str, draft: RecipeBuilder) -> str | None:
    """The Jinja file's text is put in. Early releases give text to append instead."""
    if not given.endswith((".jinja", ".j2", ".txt")):
        return "{{ prompt }} " + common.as_jinja(given.strip())
    try:
        text = Path(given).read_text("utf-8-sig").strip()
    except (OSError, ValueError):
        what = "The text of data.format_prompt's file, which is not here, with prompt for content."
        draft.need("data.prompt", what)
        return None
    return _JINJA_CODE.sub(lambda code: re.sub(r"\bcontent\b", "prompt", code[0]), text)


def _pixels(name: str, default: int) -> Entry:
    def convert(count: int, draft: RecipeBuilder) -> dict[str, int] | None:
        """It is set only if the model's name is that of a vision model."""
        if common.VISION_NAME.search(draft[f"{_ACTOR}model.model_path"] or ""):
            return (draft.get("model.processor") or {}) | {name: count}
        if f"data.{name}" not in draft.given:
            return None
        raise Unsupported("By its name the model reads no images. If it does, set model.processor.")

    return Entry(name, Count, "model.processor", convert, default=default)


_lengths = common.lengths("data.max_prompt_length", "data.max_response_length")
_DATA = within(
    "data.",
    Entry("train_files", str, "data.train", _source),
    Entry("val_files", str, "data.eval", _source),
    Entry("prompt_key", str, "data.columns.prompt"),
    Entry("answer_key", str, "data.columns.answer"),
    Entry("image_key", str, "data.columns.images", common.column("images")),
    unsupported("video_key", str, "Burnish reads no video.", default="videos"),
    unsupported("video_fps", float, "Burnish reads no video.", default=2.0),
    unsupported("image_dir", str, "Images' paths start at the data's own folder."),
    Entry("max_response_length", Count, ("sampling.max_new_tokens",), _lengths, default=512),
    Entry("max_prompt_length", Count, ("train.max_length",), _lengths, default=512),
    Entry("rollout_batch_size", Count, "train.batch_size", default=512),
    Entry("format_prompt", str, "data.prompt", _prompt_template),
    Entry("system_prompt", str, "data.system_prompt"),
    Entry("override_chat_template", str, "model.chat_template"),
    Entry("shuffle", bool, "data.shuffle"),
    Entry("seed", Natural, "train.seed", default=1),
    _pixels("min_pixels", default=512**2),
    _pixels("max_pixels", default=2048**2),
    ignored("mini_rollout_batch_size", "Each refill is sized by how many groups are missing."),
    ignored("val_batch_size", "The sampler takes as many responses at a time as fit."),
    ignored("filter_overlong_prompts", "Always on: such prompts are dropped, and counted."),
)


_TRAINER = within(
    "trainer.",
    Entry("total_epochs", Count, "train.epochs", default=15, alias="total_episodes"),
    Entry("max_steps", Count, "train.steps", doc="It takes the place of epochs."),
    Entry("n_gpus_per_node", Count, "parallel.processes", common.processes),
    Entry("nnodes", Count, "parallel.processes", common.processes),
    Entry("critic_warmup", Natural, "method.critic.warmup_steps", when=common.CRITIC),
    Entry("max_try_make_batch", int, "method.max_rounds", if_positive, default=20, when=_FILTERS),
    Entry("val_freq", int, "eval.every", if_positive, when=_EVALUATES, alias="test_freq"),
    ignored("val_before_train", "Always on."),
    unsupported(
        "val_only", bool, "This recipe trains. To score a model, run `burnish eval`.", default=False
    ),
    ignored("val_generations_to_log", "`burnish eval` keeps every response."),
    Entry("save_freq", int, "train.save_every", if_positive),
    Entry("save_limit", int, "train.keep_checkpoints", common.or_all, default=-1),
    unsupported("save_model_only", bool, "Checkpoints hold the optimizer too.", default=False),
    Entry("save_checkpoint_path", str, "output"),
    unsupported(
        "load_checkpoint_path",
        str,
        "Merge that checkpoint into a model folder, and give it as model.name.",
    ),
    ignored("find_last_checkpoint", "Always on: the same command resumes."),
    common.trackers("logger", "trainer.", "wandb", "tensorboard"),
    Entry("project_name", str, "tracking.project", when=common.HAS_PROJECT),
    Entry("experiment_name", str, "tracking.name", when=common.TRACKED),
)


def _group_size(size: int, draft: RecipeBuilder) -> int | None:
    is_unusable = size == 1 and draft.get("method.name") in ("grpo", "rloo")
    return None if is_unusable and f"{_ROLLOUT}n" not in draft.given else size


def _engine(_: Any, draft: RecipeBuilder) -> dict[str, Any]:
    """With one process, vLLM samples only if the config asks for it."""
    processes = draft.get("parallel.processes") or 1
    asked = draft[f"{_ROLLOUT}tensor_parallel_size"]
    if processes == 1 and (asked or 1) == 1 and f"{_ROLLOUT}name" not in draft.given:
        raise Ignored("With one process, Burnish's own engine samples.")
    width = asked or (1 if processes % 2 else 2)
    replicas = max(1, processes // width)
    return {"engine.name": "vllm", "engine.tensor_parallel": width, "engine.replicas": replicas}


def _engine_name(name: str, draft: RecipeBuilder) -> dict[str, Any]:
    if name != "vllm":
        raise Invalid("EasyR1 has only vllm.")
    return _engine(name, draft)


_SAMPLING = within(
    _ROLLOUT,
    Entry("n", Count, "method.group_size", _group_size, default=1),
    Entry("temperature", NonNegative, "sampling.temperature"),
    Entry("top_p", Positive, "sampling.top_p"),
    Entry("top_k", int, "sampling.top_k", if_positive),
    Entry("val_override_config.temperature", NonNegative, "eval.temperature", when=_EVALUATES),
    Entry("val_override_config.n", Count, "eval.samples", when=_EVALUATES),
    unsupported(
        "val_override_config.top_p",
        float,
        "Held-out rows take `sampling.top_p`; a task has its own.",
    ),
    Entry("name", str, ("engine.name",), _engine_name, default="vllm"),
    Entry("tensor_parallel_size", Count, ("engine.tensor_parallel", "engine.replicas"), _engine),
    Entry(
        "gpu_memory_utilization", Positive, "engine.memory_share", default=0.6, when=common.SERVED
    ),
    unsupported("ignore_eos", bool, "A response ends at its stop token.", default=False),
    ignored("seed", "A duplicate: `train.seed` seeds sampling too."),
    ignored("dtype", "Derived from `precision`."),
    ignored("limit_images", "A prompt may hold any number of images."),
    *common.all_ignored(
        "It only tunes vLLM, for which `engine.args` takes any flag.",
        *("enforce_eager", "enable_chunked_prefill", "max_num_batched_tokens", "max_model_len"),
        *("disable_tqdm", "disable_log_stats"),
    ),
)


def _batch(per_update: int, draft: RecipeBuilder) -> dict[str, int]:
    """It counts the prompts of one update, so `updates` is `data.rollout_batch_size` over it."""
    if draft["data.rollout_batch_size"] is None:
        draft.note("data.rollout_batch_size", "Not given, so each rollout makes one update.")
    prompts = draft["data.rollout_batch_size"] or per_update
    return common.split_rollout(f"{_ACTOR}global_batch_size", prompts, prompts / per_update, draft)


def _symmetric_clip(clip: float, draft: RecipeBuilder) -> dict[str, float | None]:
    """Early releases clip both sides by this, and have no dual clip."""
    return dict.fromkeys(common.CLIPS, clip) | {"method.clip_dual": None}


def _clip(side: str, type: Any, default: float) -> Entry:
    def convert(clip: float, draft: RecipeBuilder) -> float | None:
        """Its default gives way to `clip_ratio`."""
        is_given = f"{_ACTOR}clip_ratio_{side}" in draft.given
        return clip if is_given or draft[f"{_ACTOR}clip_ratio"] is None else None

    return Entry(f"clip_ratio_{side}", type, f"method.clip_{side}", convert, default=default)


def _kl_place(in_loss: bool, draft: RecipeBuilder) -> str:
    """Early releases set the KL here. False is `reward`, with the settings under `algorithm`."""
    if not _is_early(draft):
        raise Ignored(_ACTOR_KL.otherwise)
    if not in_loss and not draft["algorithm.kl_coef"]:
        raise Ignored("`algorithm.kl_coef` is 0, so there is no KL.")
    return common.KL_PLACES[in_loss]


_LOSS = within(
    _ACTOR,
    Entry("global_batch_size", Count, common.BATCH, _batch, default=256),
    ignored("global_batch_size_per_device", "Derived: batch sizes count all devices."),
    ignored("micro_batch_size_per_device_for_update", common.MICRO_BATCH),
    ignored("micro_batch_size_per_device_for_experience", common.MICRO_BATCH),
    ignored("dynamic_batching", common.MICRO_BATCH),
    Entry("ppo_epochs", Count, "method.epochs"),
    Entry("max_grad_norm", Positive, "optimizer.max_grad_norm"),
    Entry("clip_ratio", Fraction, (*common.CLIPS, "method.clip_dual"), _symmetric_clip),
    _clip("low", Fraction, default=0.2),
    _clip("high", NonNegative, default=0.3),
    _clip("dual", Positive, default=3.0),
    Entry("loss_type", str, "method.loss", _LOSSES),
    Entry("loss_avg_mode", str, "method.average", {"token": "token", "seq": "sequence"}),
    *common.pair("method.sapo_tau", Positive, when=_SAPO, tau_positive=1.0, tau_negative=1.05),
    Entry("entropy_coeff", NonNegative, "method.entropy_bonus", doc="Only early releases have it."),
    Entry("use_kl_loss", bool, "method.kl.where", _kl_place),
    Entry("kl_loss_coef", NonNegative, "method.kl.coef", default=1e-3, when=_ACTOR_KL),
    Entry(
        "kl_loss_type",
        str,
        "method.kl.estimator",
        _KL_ESTIMATORS,
        default="low_var_kl",
        when=_ACTOR_KL,
    ),
    *common.all_ignored(_COPIED, "disable_kl", "kl_penalty", "kl_coef"),
    ignored("strategy", _FSDP),
    ignored("padding_free", common.NO_PADDING),
    ignored("use_torch_compile", common.KERNELS),
    Entry("ulysses_size", Count, "parallel.sequence", alias="ulysses_sequence_parallel_size"),
)


def _tokenizer(path: str, draft: RecipeBuilder) -> str:
    if path == draft[f"{_ACTOR}model.model_path"]:
        raise Ignored("It is the model's own.")
    return path


def _trust(trusted: bool, draft: RecipeBuilder) -> bool | None:
    """It is turned on only if the config says so."""
    field = f"{_ACTOR}model.trust_remote_code"
    if trusted and field not in draft.given:
        text = "On by default in EasyR1, but left off. Turn it on if the model needs it."
        draft.note(field, text)
        return None
    return common.trust(field)(trusted, draft)


def _modules(names: list[str], draft: RecipeBuilder) -> list[str]:
    return [part.strip() for name in names for part in name.split(",")]


_MODEL = within(
    f"{_ACTOR}model.",
    Entry("model_path", str, "model.name"),
    Entry("tokenizer_path", str, "model.tokenizer", _tokenizer),
    Entry("override_config", dict[str, Any], "model.config"),
    Entry("enable_gradient_checkpointing", bool, "train.gradient_checkpointing", default=True),
    Entry("trust_remote_code", bool, "model.trust_remote_code", _trust, default=True),
    Entry("freeze_vision_tower", bool, "model.freeze_vision"),
    Entry("lora.rank", Natural, "model.lora.rank", if_positive),
    Entry("lora.alpha", Count, "model.lora.alpha", when=_LORA),
    Entry("lora.target_modules", OneOrMore[str], "model.lora.target_modules", _modules, when=_LORA),
)


_Schedule = Literal["constant", "cosine"]
_OPTIMIZER = within(
    f"{_ACTOR}optim.",
    Entry("lr", NonNegative, "optimizer.lr", default=1e-6),
    Entry("betas", tuple[BelowOne, BelowOne], "optimizer.betas"),
    Entry("weight_decay", NonNegative, "optimizer.weight_decay", default=1e-2),
    Entry("strategy", str, "optimizer.moment_dtype", {"adamw": "fp32", "adamw_bf16": "bf16"}),
    Entry("lr_warmup_ratio", Fraction, "optimizer.warmup_ratio", alias="lr_warmup_steps_ratio"),
    Entry("lr_warmup_steps", Natural, "optimizer.warmup_steps", common.warmup_rollouts),
    Entry("lr_scheduler_type", _Schedule, "optimizer.schedule", alias="warmup_style"),
    Entry("min_lr_ratio", Fraction, "optimizer.min_lr_ratio", when=common.COSINE),
    ignored("training_steps", "Derived from the run's length."),
)


def _hybrid(size: int, draft: RecipeBuilder) -> dict[str, Any]:
    """Fewer than all processes is `shard: hybrid`."""
    is_hybrid = 0 < size < (draft.get("parallel.processes") or size + 1)
    return {"parallel.shard": "hybrid", "parallel.group": size} if is_hybrid else {}


def _precision(_: Any, draft: RecipeBuilder) -> str:
    """A `torch_dtype` of bf16 is `bf16-pure`."""
    computed = short(draft[f"{_ACTOR}fsdp.mp_param_dtype"])
    stored = short(draft[f"{_ACTOR}fsdp.torch_dtype"] or "fp32")
    if stored == "fp32" or (stored, computed) == ("fp16", "fp16"):
        return computed
    if stored != computed:
        raise Invalid(common.MIXED_DTYPES)
    if draft[f"{_ACTOR}optim.strategy"] == "adamw_bf16":
        text = "Stochastic rounding keeps small updates, in place of Kahan summation."
        draft.note(f"{_ACTOR}optim.strategy", text)
        draft.set("optimizer.rounding", "stochastic")
    return "bf16-pure"


def _buffers(dtype: str, draft: RecipeBuilder) -> None:
    if short(dtype) != "fp32":
        raise Unsupported(
            "Buffers stay in fp32: rounded rotary frequencies would garble long contexts."
        )


_SHARDING = within(
    "fsdp.",
    Entry("enable_full_shard", bool, "parallel.shard", {True: "full", False: "gradients"}),
    Entry("fsdp_size", int, ("parallel.shard", "parallel.group"), _hybrid),
    Entry("enable_cpu_offload", bool, "parallel.cpu_offload", alias="param_offload"),
    ignored(
        "optimizer_offload",
        "EasyR1 does nothing with it. `parallel.cpu_offload` includes the optimizer.",
    ),
    Entry("torch_dtype", Dtype, "precision", _precision),
    Entry("mp_param_dtype", Dtype, "precision", _precision, default="bf16"),
    Entry("mp_reduce_dtype", Dtype, "parallel.reduce_dtype", common.fp32_or_bf16),
    Entry("mp_buffer_dtype", Dtype, (), _buffers, doc="Always fp32, which is EasyR1's default."),
    ignored("enable_rank0_init", "Always on: no rank holds a whole model while it loads."),
    ignored("use_orig_params", "Always on in FSDP2."),
)


def _offload(name: str, part: str, alias: str) -> Entry:
    to = "parallel.offload_while_sampling"

    def convert(on: bool, draft: RecipeBuilder) -> list[str] | None:
        if not on:
            return None
        if draft.get("parallel.cpu_offload"):
            raise Ignored("With `parallel.cpu_offload`, the shards are always on the host.")
        if part == "reference" and not draft.get("method.kl"):
            raise Ignored("Without a KL there is no reference.")
        if part == "weights" and not draft.get("engine.name"):
            raise Ignored("The local engine samples from these very weights.")
        return [*dict.fromkeys([*(draft.get(to) or ()), part])]

    return Entry(name, bool, to, convert, alias=alias, doc=f"True adds `{part}`.")


def _like_the_actor(name: str) -> Entry:
    """Return a sharding field of the reference. Only one that changes its arithmetic is lost."""

    def convert(dtype: str, draft: RecipeBuilder) -> None:
        computed = short(draft[f"{_ACTOR}fsdp.mp_param_dtype"])
        if short(dtype) != (computed if name.endswith("param_dtype") else "fp32"):
            raise Unsupported(_LIKE_THE_ACTOR)

    if name.endswith(("param_dtype", "buffer_dtype")):
        return Entry(name, Dtype, convert=convert, doc=_LIKE_THE_ACTOR)
    return ignored(name, _LIKE_THE_ACTOR)


_LAYOUT = within(
    _ACTOR,
    *_SHARDING,
    _offload("offload.offload_params", "weights", alias="offload.param_offload"),
    _offload("offload.offload_optimizer", "optimizer", alias="offload.optimizer_offload"),
)
_REFERENCE = within(
    _REF,
    _offload("offload.offload_params", "reference", alias="offload.param_offload"),
    ignored(
        "offload.offload_optimizer", "A reference has no optimizer.", "offload.optimizer_offload"
    ),
    _offload("fsdp.enable_cpu_offload", "reference", alias="fsdp.param_offload"),
    *(_like_the_actor(entry.name) for entry in _SHARDING if "cpu_offload" not in entry.name),
    ignored("strategy", _FSDP),
    ignored("micro_batch_size_per_device_for_experience", _COPIED),
    *common.all_ignored(_COPIED, "padding_free", "dynamic_batching", "use_torch_compile"),
    ignored("ulysses_size", _COPIED, alias="ulysses_sequence_parallel_size"),
)


def _compute_score(name: str, draft: RecipeBuilder) -> list[str]:
    """In early releases, math is the `math` grader."""
    if draft[f"{_REWARD}reward_function"]:
        raise Ignored("`reward_function` decides.")
    return _grader(name, draft)


def _grader(name: str, draft: RecipeBuilder) -> list[str]:
    if name != "math":
        raise Unsupported(
            "Give EasyR1's function for it as the reward, written as file.py:function."
        )
    draft.note(f"{_REWARD}compute_score", "The math grader gives no credit for the format alone.")
    return ["math"]


def _function(source: str, draft: RecipeBuilder) -> list[Any]:
    """The function runs unchanged."""
    if ".py" not in source and "${" not in source:
        return _grader(source, draft)
    source += ":main" * source.endswith(".py")
    signature = _SIGNATURES.get(draft[f"{_REWARD}reward_type"])
    options = {"signature": signature, "args": draft[f"{_REWARD}reward_function_kwargs"]}
    options = {name: value for name, value in options.items() if value}
    return [{"source": source, **options} if options else source]


_SCORING = within(
    _REWARD,
    Entry("compute_score", str, "reward", _compute_score),
    Entry("reward_function", str, "reward", _function, alias="score_function"),
    Entry("reward_type", str, "reward.signature", common.indirect, when=_FUNCTION),
    Entry(
        "reward_function_kwargs",
        dict[str, Any],
        "reward.args",
        common.indirect,
        when=_FUNCTION,
        alias="score_function_kwargs",
    ),
)
_CRITIC = within(
    "worker.critic.",
    Entry("model.model_path", str, "method.critic.model"),
    Entry("optim.lr", NonNegative, "method.critic.lr", default=1e-6),
    Entry("cliprange_value", Positive, "method.critic.value_clip"),
    when=common.CRITIC,
)


def _finish(draft: RecipeBuilder) -> None:
    draft.set("optimizer.no_decay", [])
    if not draft.get("method.group_size"):
        draft.set("method.group_size", 8)
        draft.note(f"{_ROLLOUT}n", "Not given, so each prompt gets Burnish's 8 responses.")
    estimator = f"{_ACTOR}kl_loss_type" if _ACTOR_KL.holds(draft) else "algorithm.kl_penalty"
    common.note_rl_differences(f"{_ROLLOUT}name", estimator, draft)
    common.need_model_and_data(draft)
    draft.need("reward", "A grader like math, or your function as file.py:function.", ["math"])
    sequence = draft.get("parallel.sequence") or 1
    if (size := max(sequence, draft.get("parallel.group") or 1)) > 1:
        draft.need("parallel.processes", "The number of GPUs.", size * sequence)


_WORKER = [*_SAMPLING, *_LOSS, *_MODEL, *_OPTIMIZER, *_LAYOUT, *_REFERENCE, *_SCORING, *_CRITIC]
TABLE = ImportTable(
    "EasyR1",
    "Burnish reads a YAML config, a script that passes one as `config=FILE` with overrides, the "
    "actor's section alone, or the module that defines it. A config with early names gets the "
    "early defaults, and those releases never read `warmup_style`. GPUs and trackers are carried "
    "over only if the config names them. Weight decay applies to all weights. The learning rate "
    "schedule advances with each update, rather than each rollout.",
    [*_ALGORITHM, *_DATA, *_TRAINER, *_WORKER],
    _finish,
)
