"""Kinds of entries, conversions and conditions that several tools' tables share."""

import re
from dataclasses import replace
from typing import Any, Literal

from burnish.config.fields import OneOrMore
from burnish.importers.result import Unsupported
from burnish.importers.table import Condition, Conversion, Entry, RecipeBuilder

Dtype = Literal["fp32", "bf16", "fp16", "float32", "bfloat16", "float16"]

CLIPS = "method.clip_low", "method.clip_high"
BATCH = "train.batch_size", "method.updates"
KL_PLACES = {True: "loss", False: "reward"}
NF4 = {True: "nf4", False: None}
VISION_NAME = re.compile(r"vl|vision|llava|omni|pixtral|gemma-3|qwen3\.5|\dv\b", re.IGNORECASE)

MICRO_BATCH = (
    "Micro-batches are counted in tokens and sized to fit, and change only rounding. "
    "`train.micro_batch_tokens` sets them."
)
NO_PADDING = "Always on: batches are packed, without padding."
KERNELS = "Burnish chooses the fastest kernels that the model and the device allow."
SPEED = "These only tune speed, memory or logging."
ABSENT = "Burnish has nothing like it, and trains without it."
K1_IN_LOSS = (
    "In the loss, Burnish gives k1 the KL's gradient, so it holds the policy back. The "
    "source's averages to zero. For no pull, set method.kl.coef=0."
)
MULTI_NODE = "Start Burnish on each node with torchrun or Slurm."
MIXED_DTYPES = "Burnish computes in the dtype of 16-bit weights, never in another."

CRITIC = Condition(lambda draft: draft.get("method.name") == "ppo", "Only gae has a critic.")
SERVED = Condition(lambda draft: draft.get("engine.name"), "The local engine needs none.")
TRACKED = Condition(lambda draft: draft.get("tracking.to"), "No tracker takes it.")
HAS_PROJECT = Condition(
    lambda draft: {"wandb", "trackio"} & {*(draft.get("tracking.to") or ())}, TRACKED.otherwise
)
COSINE = Condition(
    lambda draft: draft.get("optimizer.schedule") == "cosine", "Only a cosine schedule has a floor."
)
DISCOUNTS = Condition(
    lambda draft: (
        draft.get("method.name") in ("ppo", "reinforce") and not draft.get("method.baseline")
    ),
    "This estimator does not discount.",
)


def switch(field: str, otherwise: str | None = None) -> Condition:
    """Return the condition that a field of the source is on."""
    return Condition(lambda draft: draft[field], otherwise or f"`{field}` is off.")


def ignored(name: str, why: str, alias: str | None = None) -> Entry:
    """Return a field that is derived, a duplicate or always on. Conversions can still read it."""
    return Entry(name, doc=why, alias=alias)


def all_ignored(why: str, *names: str) -> list[Entry]:
    return [ignored(name, why) for name in names]


def unsupported(name: str, type: Any, why: str, *, default: Any = None) -> Entry:
    """Return a field that is harmless at its default, and reported as lost at any other value."""

    def convert(value: Any, draft: RecipeBuilder) -> None:
        if value != default:
            raise Unsupported(why)

    return Entry(name, type, convert=convert, default=default, doc=why)


def within(prefix: str, *entries: Entry, when: Condition | None = None) -> list[Entry]:
    """Return the entries as a section of the config, with a condition for those that have none."""
    return [
        replace(e, name=prefix + e.name, alias=e.alias and prefix + e.alias, when=e.when or when)
        for e in entries
    ]


def pair(to: str, type: Any, when: Condition | None = None, **defaults: float) -> list[Entry]:
    """Return two fields, given with their defaults, that become the two items of one setting."""

    def append(value: float, draft: RecipeBuilder) -> list[float]:
        return [*(draft.get(to) or ()), value]

    return [Entry(name, type, to, append, default=v, when=when) for name, v in defaults.items()]


def short(dtype: str) -> str:
    return {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(dtype, dtype)


def fp32_or_bf16(dtype: str, draft: RecipeBuilder) -> str:
    """It stays fp32 if fp16 is asked for."""
    if short(dtype) == "fp16":
        raise Unsupported("Burnish offers fp32 or bf16 here, and keeps fp32.")
    return short(dtype)


def if_positive(value: float, draft: RecipeBuilder) -> float | None:
    """Only a value above 0 sets it."""
    return value if value > 0 else None


def or_all(count: int | None, draft: RecipeBuilder) -> int | str:
    """Without a count above 0, it is `all`."""
    return count if count and count > 0 else "all"


def indirect(value: Any, draft: RecipeBuilder) -> None:
    pass  # Other fields' conversions and conditions read this one.


def column(usual: str) -> Conversion:
    """Return a conversion that omits a column's usual name, since that column need not exist."""
    return lambda name, draft: None if name == usual else name


def trust(field: str) -> Conversion:
    def convert(trusted: bool, draft: RecipeBuilder) -> bool:
        if trusted:
            text = "The model's own Python code will run. Remove it unless it is needed."
            draft.note(field, text)
        return trusted

    return convert


def trackers(name: str, prefix: str, *known: str) -> Entry:
    """Return a field that lists trackers, of which the known ones are carried over."""

    def convert(names: list[str], draft: RecipeBuilder) -> list[str] | None:
        if others := [name for name in names if name not in (*known, "console", "file", "none")]:
            draft.note(prefix + name, f"Burnish does not report to {' or '.join(others)}.", "lost")
        return [name for name in names if name in known] or None

    doc = f"Only {', '.join(known[:-1])} and {known[-1]} are carried over."
    return Entry(name, OneOrMore[str], "tracking.to", convert, doc=doc)


def processes(_: int, draft: RecipeBuilder) -> int | None:
    """It is `n_gpus_per_node` times `nnodes`."""
    per_node, nodes = draft["trainer.n_gpus_per_node"], draft["trainer.nnodes"] or 1
    if nodes > 1:
        draft.note("trainer.nnodes", MULTI_NODE)
    return (per_node or 8) * nodes if per_node or nodes > 1 else None


def warmup_rollouts(rollouts: int, draft: RecipeBuilder) -> int:
    """It counts rollouts, and is multiplied by the updates of each."""
    return max(rollouts, 0) * draft.get("method.updates") * (draft.get("method.epochs") or 1)


def lengths(prompt_field: str, response_field: str) -> Conversion:
    def convert(_: int, draft: RecipeBuilder) -> dict[str, int]:
        """`train.max_length` is the prompt's limit plus the response's."""
        prompt, response = draft[prompt_field], draft[response_field]
        limit = {"sampling.max_new_tokens": response} if response else {}
        return limit | ({"train.max_length": prompt + response} if prompt and response else {})

    return convert


def as_jinja(text: str) -> str:
    """Return a template that renders as exactly this text."""
    return re.sub(r"\{(?=[{%#]|$)", '{{ "{" }}', text)


def split_rollout(field: str, prompts: int, updates: float, draft: RecipeBuilder) -> dict[str, int]:
    """Return the settings for a rollout of `prompts` prompts that makes about `updates` updates."""
    rounded = min(max(1, round(updates)), prompts)
    if rounded != updates:
        draft.note(field, "It does not divide a rollout into whole groups, so it is rounded.")
    return {"train.batch_size": prompts, "method.updates": rounded}


def note_rl_differences(engine_field: str, estimator_field: str, draft: RecipeBuilder) -> None:
    if draft.get("engine.name"):
        text = (
            "With a server, Burnish weighs each token by the trainer's probability over the "
            "sampler's. To turn that off, set method.importance=none."
        )
        draft.note(engine_field, text)
    if (draft.get("method.kl.where"), draft.get("method.kl.estimator")) == ("loss", "k1"):
        draft.note(estimator_field, K1_IN_LOSS)


def keep_weights_whole(field: str, draft: RecipeBuilder) -> None:
    """Turn sharding off for an optimizer that cannot work on shards."""
    name = draft.get("optimizer.name")
    if name in ("adamw8bit", "muon") and (draft.get("parallel.processes") or 1) > 1:
        draft.set("parallel.shard", "none")
        draft.note(field, f"With {name}, each GPU holds the whole model. To shard it, use adamw.")


def need_model_and_data(draft: RecipeBuilder, prefix: str = "") -> None:
    draft.need(f"{prefix}model.name", "A Hub id or a folder.")
    draft.need(f"{prefix}data.train", "A file, a folder or a Hub id.")
