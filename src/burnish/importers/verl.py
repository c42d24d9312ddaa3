"""The overrides of verl's PPO trainer, with the defaults of verl 0.9."""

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
    as_list,
)
from burnish.importers import common
from burnish.importers.common import if_positive, ignored, switch, within
from burnish.importers.hf_trainer import EVALUATES, LIMIT_EACH, LORA, Preset, as_setting
from burnish.importers.result import Ignored, Imported, Unsupported
from burnish.importers.table import (
    Condition,
    Entry,
    Group,
    ImportTable,
    RecipeBuilder,
    choose,
    translate,
)
from burnish.importers.unresolved import mark_interpolations

_MODEL, _ACTOR = "actor_rollout_ref.model.", "actor_rollout_ref.actor."
_ROLLOUT = "actor_rollout_ref.rollout."
_FUNCTION, _OVERLONG = "reward.custom_reward_function.", "reward.reward_kwargs.overlong_buffer_cfg."
_METHODS = {"gae": "ppo", "grpo": "grpo", "rloo": "rloo", "reinforce_plus_plus": "reinforce"}
_METHODS |= {"reinforce_plus_plus_baseline": "reinforce"}
_METHODS |= {"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"}
_KL_ESTIMATORS = {"kl": "k1", "k1": "k1", "abs": "abs", "mse": "k2", "k2": "k2"}
_KL_ESTIMATORS |= {"low_var_kl": "low_var_k3", "k3": "low_var_k3"}
_LOSSES = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo", "sapo": "sapo"}
_AVERAGES = {"token-mean": "token", "seq-mean-token-mean": "sequence"}
_AVERAGES |= {"seq-mean-token-sum": "sequence_sum", "seq-mean-token-sum-norm": "constant"}

_IN_LOSS = switch(f"{_ACTOR}use_kl_loss", "`use_kl_loss` is off.")
_IN_REWARD = Condition(
    lambda draft: draft["algorithm.use_kl_in_reward"] and not _IN_LOSS.holds(draft),
    "There is no KL in the reward.",
)
_ADAPTIVE = Condition(
    lambda draft: _IN_REWARD.holds(draft) and draft["algorithm.kl_ctrl.type"] == "adaptive",
    "Only an adaptive KL in the reward reads it.",
)
_GRPO = Condition(lambda draft: draft.get("method.name") == "grpo", "Only grpo reads it.")
_SAPO = Condition(lambda draft: draft.get("method.loss") == "sapo", "Only the sapo loss reads it.")
_CORRECTED = switch("algorithm.rollout_correction.rollout_is", "`rollout_is` is off.")
_FILTERS = switch("algorithm.filter_groups.enable")
_PENALIZED = switch(f"{_OVERLONG}enable", "The overlong buffer is off.")


def recognizes(config: Mapping[str, Any]) -> bool:
    return any(str(key).startswith("actor_rollout_ref") for key in config)


def convert(config: Mapping[str, Any], path: Path, preset: Preset) -> Imported:
    return translate(TABLE, mark_interpolations(config), str(path))


def _estimator(name: str, draft: RecipeBuilder) -> dict[str, Any]:
    """It is gae, grpo, rloo, reinforce_plus_plus or reinforce_plus_plus_baseline."""
    baseline = {"method.baseline": True} if name.endswith("plus_baseline") else {}
    return {"method.name": choose(_METHODS, name), **baseline}


def _in_reward(on: bool, draft: RecipeBuilder) -> str | None:
    if on and _IN_LOSS.holds(draft):
        raise Unsupported("Burnish has one KL penalty, and keeps the one in the loss.")
    return "reward" if on else None


def _files(paths: str | list[str], draft: RecipeBuilder) -> Any:
    return paths if len(as_list(paths)) > 1 else next(iter(as_list(paths)), None)


def _first_rows(limit: int, draft: RecipeBuilder) -> Any:
    """Above 0, it is the source's `limit`."""
    if limit < 1 or not (paths := as_list(draft["data.train_files"])):
        return None
    if paths[1:]:
        draft.note("data.train_max_samples", LIMIT_EACH)
    if draft["data.shuffle"] is not False:
        draft.note("data.train_max_samples", "Burnish takes the first rows, not random ones.")
    return as_setting([{"path": path, "limit": limit} for path in paths])


def _batch(per_update: int, draft: RecipeBuilder) -> dict[str, int]:
    """It counts the prompts of one update, so `updates` is `data.train_batch_size` over it."""
    prompts = draft["data.train_batch_size"]
    return common.split_rollout(
        f"{_ACTOR}ppo_mini_batch_size", prompts, prompts / per_update, draft
    )


def _dual_clip(cap: float, draft: RecipeBuilder) -> dict[str, float | None]:
    """Only the vanilla loss has it."""
    loss = draft.get("method.loss")
    return {"method.clip_dual": cap if loss == "ppo" else None} if loss in ("ppo", "gspo") else {}


def _average(mode: str, draft: RecipeBuilder) -> str:
    """verl's sapo always averages as `seq-mean-token-mean`."""
    return "sequence" if _SAPO.holds(draft) else choose(_AVERAGES, mode)


def _engine(name: str, draft: RecipeBuilder) -> dict[str, Any]:
    """With one process, or any engine but vllm and sglang, Burnish's own engine samples."""
    processes = draft.get("parallel.processes") or 1
    if processes == 1 or name not in ("vllm", "sglang"):
        raise Ignored("Burnish's own engine samples.")
    width = min(processes, draft[f"{_ROLLOUT}tensor_model_parallel_size"])
    sizes = {"engine.tensor_parallel": width, "engine.replicas": processes // width}
    return {"engine.name": name, "method.importance": "none", **sizes}


def _eval_temperature(temperature: float, draft: RecipeBuilder) -> float:
    """It is 0 unless `do_sample` is on."""
    return temperature if draft[f"{_ROLLOUT}val_kwargs.do_sample"] else 0.0


def _function(path: str, draft: RecipeBuilder) -> list[Any]:
    """The function runs unchanged."""
    source, args = f"{path}:{draft[f'{_FUNCTION}name']}", draft[f"{_FUNCTION}reward_kwargs"]
    return [{"source": source, "args": args} if args else source]


def _reward_model(name: str, draft: RecipeBuilder) -> list[str]:
    if draft.get("reward"):
        raise Unsupported("Add it to the recipe's rewards as model:NAME.")
    return [f"model:{name}"]


def _finish(draft: RecipeBuilder) -> None:
    draft.set("optimizer.no_decay", [])
    if (draft.get("method.kl.where"), draft.get("method.kl.estimator")) == ("loss", "k1"):
        draft.note(f"{_ACTOR}kl_loss_type", common.K1_IN_LOSS)
    common.keep_weights_whole(f"{_ACTOR}optim.optimizer", draft)
    common.need_model_and_data(draft)
    text = "verl picks a scorer by data_source. Give math, or your function as file.py:name."
    draft.need("reward", text, ["math"])


_lengths = common.lengths("data.max_prompt_length", "data.max_response_length")
_ALGORITHM = within(
    "algorithm.",
    Entry("adv_estimator", str, ("method.name", "method.baseline"), _estimator, default="gae"),
    Entry("norm_adv_by_std_in_grpo", bool, "method.divide_by_std", when=_GRPO),
    Entry("gamma", Fraction, "method.gamma", when=common.DISCOUNTS),
    Entry("lam", Fraction, "method.gae_lambda", when=common.CRITIC),
    Entry("use_kl_in_reward", bool, "method.kl.where", _in_reward),
    Entry("kl_penalty", str, "method.kl.estimator", _KL_ESTIMATORS, when=_IN_REWARD),
    Entry("kl_ctrl.kl_coef", NonNegative, "method.kl.coef", default=1e-3, when=_IN_REWARD),
    Entry("kl_ctrl.type", Literal["fixed", "adaptive"], "method.kl.target", common.indirect),
    Entry("kl_ctrl.target_kl", Positive, "method.kl.target", default=0.1, when=_ADAPTIVE),
    Entry("kl_ctrl.horizon", Count, "method.kl.horizon", when=_ADAPTIVE),
    Entry("filter_groups.enable", bool, "method.dynamic_sampling"),
    Entry(
        "filter_groups.max_num_gen_batches", int, "method.max_rounds", if_positive, when=_FILTERS
    ),
    ignored(
        "filter_groups.metric", "Groups are judged by their reward, before the length penalty."
    ),
)
_DATA = within(
    "data.",
    Entry("train_files", str | list[str], "data.train", _files),
    Entry("val_files", str | list[str], "data.eval", _files),
    Entry("val_max_samples", int, "eval.limit", if_positive, when=EVALUATES),
    Entry("prompt_key", str, "data.columns.prompt", common.column("prompt")),
    Entry("image_key", str, "data.columns.images", common.column("images")),
    Entry("train_batch_size", Count, "train.batch_size", default=1024),
    Entry("max_response_length", Count, ("sampling.max_new_tokens",), _lengths, default=512),
    Entry("max_prompt_length", Count, ("train.max_length",), _lengths, default=512),
    Entry("apply_chat_template_kwargs", dict[str, Any], "data.template_args"),
    Entry("shuffle", bool, "data.shuffle"),
    Entry("seed", Natural, "train.seed"),
    common.unsupported(
        "truncation", str, "A longer prompt is dropped and counted.", default="error"
    ),
    Entry("train_max_samples", int, "data.train", _first_rows),
)
_TRAINER = within(
    "trainer.",
    Entry("total_epochs", Count, "train.epochs", default=30),
    Entry("total_training_steps", Count, "train.max_steps"),
    Entry("n_gpus_per_node", Count, "parallel.processes", common.processes),
    Entry("nnodes", Count, "parallel.processes", common.processes),
    Entry("critic_warmup", Natural, "method.critic.warmup_steps", when=common.CRITIC),
    Entry("test_freq", int, "eval.every", if_positive, when=EVALUATES),
    Entry("save_freq", int, "train.save_every", if_positive),
    Entry("max_actor_ckpt_to_keep", int, "train.keep_checkpoints", common.or_all),
    Entry("default_local_dir", str, "output"),
    common.trackers("logger", "trainer.", "wandb", "tensorboard", "trackio"),
    Entry("project_name", str, "tracking.project", when=common.HAS_PROJECT),
    Entry("experiment_name", str, "tracking.name", when=common.TRACKED),
)
_trust = common.trust(f"{_MODEL}trust_remote_code")
_POLICY = within(
    _MODEL,
    Entry("path", str, "model.name"),
    Entry("tokenizer_path", str, "model.tokenizer"),
    Entry("trust_remote_code", bool, "model.trust_remote_code", _trust),
    Entry("lora_rank", Natural, "model.lora.rank", if_positive),
    Entry("lora_alpha", Positive, "model.lora.alpha", default=16, when=LORA),
    Entry("target_modules", OneOrMore[str], "model.lora.target_modules", when=LORA),
)
_LOSS = within(
    _ACTOR,
    Entry("ppo_mini_batch_size", Count, common.BATCH, _batch, default=256),
    Entry("ppo_epochs", Count, "method.epochs"),
    Entry("policy_loss.loss_mode", str, "method.loss", _LOSSES, default="vanilla"),
    Entry("loss_agg_mode", str, "method.average", _average, default="token-mean"),
    ignored("clip_ratio", "`clip_ratio_low` and `clip_ratio_high` decide, as in verl."),
    Entry("clip_ratio_low", Fraction, "method.clip_low"),
    Entry("clip_ratio_high", NonNegative, "method.clip_high"),
    Entry("clip_ratio_c", Positive, ("method.clip_dual",), _dual_clip, default=3.0),
    *common.pair("method.sapo_tau", Positive, when=_SAPO, tau_pos=1.0, tau_neg=1.05),
    Entry("entropy_coeff", NonNegative, "method.entropy_bonus"),
    Entry("use_kl_loss", bool, "method.kl.where", {True: "loss", False: None}),
    Entry("kl_loss_coef", NonNegative, "method.kl.coef", default=1e-3, when=_IN_LOSS),
    Entry("kl_loss_type", str, "method.kl.estimator", _KL_ESTIMATORS, when=_IN_LOSS),
    Entry("freeze_vision_tower", bool, "model.freeze_vision"),
    Entry("grad_clip", Positive, "optimizer.max_grad_norm", alias="optim.clip_grad"),
    Entry("optim.optimizer", str, "optimizer.name", {"AdamW": "adamw", "AdamW8bit": "adamw8bit"}),
    Entry("optim.lr", NonNegative, "optimizer.lr", default=1e-6),
    Entry("optim.betas", tuple[BelowOne, BelowOne], "optimizer.betas"),
    Entry("optim.weight_decay", NonNegative, "optimizer.weight_decay", default=0.01),
    Entry("optim.lr_warmup_steps_ratio", Fraction, "optimizer.warmup_ratio"),
    Entry("optim.lr_warmup_steps", int, "optimizer.warmup_steps", common.warmup_rollouts),
    Entry(
        "optim.lr_scheduler_type",
        Literal["constant", "cosine"],
        "optimizer.schedule",
        alias="optim.warmup_style",
    ),
    Entry("optim.min_lr_ratio", Fraction, "optimizer.min_lr_ratio", when=common.COSINE),
)
_SAMPLING = within(
    _ROLLOUT,
    Entry("n", Count, "method.group_size", default=1),
    Entry("temperature", NonNegative, "sampling.temperature"),
    Entry("top_p", Positive, "sampling.top_p"),
    Entry("top_k", int, "sampling.top_k", if_positive),
    Entry("name", str, ("engine.name", "engine.replicas"), _engine, default="vllm"),
    Entry(
        "tensor_model_parallel_size", Count, "engine.tensor_parallel", common.indirect, default=2
    ),
    Entry("gpu_memory_utilization", Positive, "engine.memory_share", when=common.SERVED),
    *within(
        "val_kwargs.",
        Entry("temperature", NonNegative, "eval.temperature", _eval_temperature, default=0),
        Entry("do_sample", bool, "eval.temperature", common.indirect),
        Entry("n", Count, "eval.samples"),
        when=EVALUATES,
    ),
)
_CORRECTION = within(
    "algorithm.rollout_correction.",
    Entry("rollout_is", Literal["token", "sequence"], "method.importance"),
    Entry("rollout_is_threshold", Positive, "method.importance_cap", when=_CORRECTED),
)
_CRITIC = within(
    "critic.",
    Entry("model.path", str, "method.critic.model"),
    Entry("optim.lr", NonNegative, "method.critic.lr", default=1e-5),
    Entry("cliprange_value", Positive, "method.critic.value_clip"),
    when=common.CRITIC,
)
_REWARD = [
    Entry(f"{_FUNCTION}path", str, "reward", _function),
    Entry(f"{_FUNCTION}name", str, "reward", common.indirect, default="compute_score"),
    Entry(f"{_FUNCTION}reward_kwargs", dict[str, Any], "reward.args", common.indirect),
    Entry("reward.reward_model.enable", bool, "reward", common.indirect),
    Entry(
        "reward.reward_model.model_path",
        str,
        "reward",
        _reward_model,
        when=switch("reward.reward_model.enable"),
    ),
    Entry(f"{_OVERLONG}enable", bool, "method.overlong_buffer", common.indirect),
    Entry(f"{_OVERLONG}len", Count, "method.overlong_buffer", when=_PENALIZED),
    Entry(f"{_OVERLONG}penalty_factor", NonNegative, "method.overlong_penalty", when=_PENALIZED),
]
_EARLIER_NAMES = {
    "reward_model.enable": "reward.reward_model.enable",
    "reward_model.model.path": "reward.reward_model.model_path",
    **{e.name.removeprefix("reward."): e.name for e in _REWARD if e.name.startswith(_FUNCTION)},
    **{
        f"{section}.{name}": _OVERLONG + name
        for section in (
            "reward_model.reward_kwargs.overlong_buffer_cfg",
            "reward_model.overlong_buffer",
        )
        for name in ("enable", "len", "penalty_factor")
    },
}
TABLE = ImportTable(
    "verl",
    "Burnish reads a script that passes overrides to `verl.trainer.main_ppo` or a recipe built on "
    "it, a list of such overrides, or the same keys as YAML. The rewards' keys may have their "
    "earlier names, under `custom_reward_function` and `reward_model`. GPUs and trackers are "
    "carried over only if they are named. Weight decay applies to all weights. The learning rate "
    "schedule advances with each update, rather than each rollout. Sharding and offloading count "
    "as speed, so see [Memory](memory.md) if the run does not fit.",
    [
        *_ALGORITHM,
        *_DATA,
        *_TRAINER,
        *_POLICY,
        common.unsupported(
            "actor_rollout_ref.ref.model.path", str, "The reference is the policy's start."
        ),
        *_LOSS,
        *_SAMPLING,
        *_CORRECTION,
        *_CRITIC,
        *_REWARD,
    ],
    _finish,
    groups=[
        Group("Burnish does not read that file, and takes verl's defaults.", "config_name"),
        Group(
            "Give the tools to Burnish as an `environment`, or the loop as an `agent`.",
            "*.multi_turn *.agent",
        ),
        Group(
            "Held-out rows are sampled with `sampling.top_p` and `sampling.top_k`.",
            "*.val_kwargs.top_*",
        ),
        Group(
            common.ABSENT,
            "distillation *.use_pf_ppo *.rollout_rs *.bypass_mode *.exclude_modules *.val_only "
            "*.custom_chat_template *.lora_adapter_path *.lora *.override_config *.ignore_eos "
            "*.custom_cls *.resume_from_path *.actor.shuffle *.loss_scale_factor",
        ),
        Group(
            common.SPEED,
            "*micro_batch_size* *max_token_len* *use_dynamic_bsz *.fsdp* *.megatron *.strategy "
            "*.use_remove_padding *_checkpointing *offload *.ulysses_* *_parallel_size "
            "*.use_torch_compile *.use_liger *.use_fused_kernels *.use_shm *.entropy_from_* "
            "*.enforce_eager *.free_cache_engine *.enable_chunked_prefill *.enable_prefix_caching "
            "*.max_num_* *.max_model_len *.load_format *.layered_summon *.engine_kwargs *.mode "
            "*.dtype *.calculate_log_probs *.checkpoint* *.gen_batch_size *.val_batch_size "
            "*.filter_overlong_* *.return_raw_chat *workers *.balance_batch *.val_before_train "
            "*.log* *.resume_mode *_data_dir *.default_hdfs_dir *.device *.hybrid_engine "
            "*.nccl_timeout *.reward_manager *.max_resp_len *profiler ray_kwargs config_path",
            "needless",
        ),
    ],
    renames=_EARLIER_NAMES,
)
