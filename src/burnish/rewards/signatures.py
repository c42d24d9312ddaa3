"""How TRL, verl, EasyR1 and OpenRLHF each call a reward function, and read its result."""

import copy
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from burnish.config.rewards import Signature
from burnish.rewards.base import RewardContext, RewardInput
from burnish.rewards.inputs import TextDecoder, ground_truth
from burnish.rewards.outputs import ScorerOutput

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword arguments. A function gets only the keywords that it takes."""


@dataclass(frozen=True)
class RewardArgs:
    """What a call's arguments are made from. They are copied, since functions may edit them."""

    samples: Sequence[RewardInput]
    context: RewardContext
    output: ScorerOutput
    columns: Collection[str]
    decoder: TextDecoder
    first_parameter: str


@dataclass(frozen=True)
class Convention:
    """How one system calls a reward function, and reads its result."""

    form: str
    arguments: Callable[[RewardArgs], Arguments]
    read: Callable[[ScorerOutput, Any], None]
    batch_size: int | None = None
    """The number of responses in a call. None is all of them."""
    takes_lists: bool = True


def detect_signature(function: Callable[..., Any]) -> Signature:
    names = list(inspect.signature(function).parameters)
    first = names[0] if names else ""
    if {"completions", "completion_ids"} & {*names}:
        return "trl"
    if {"solution_str", "solution_strs"} & {*names}:
        return "verl" if "solution_str" in names else "verl-batch"
    if first == "queries":
        return "openrlhf"
    inner = inspect.unwrap(getattr(function, "func", function))
    declared = getattr(inner, "__globals__", {}).get("REWARD_TYPE")
    if declared in ("sequential", "batch"):
        return "easyr1" if declared == "batch" else "easyr1-sequential"
    if first in ("reward_input", "predict", "predict_str"):
        return "easyr1-sequential"
    return "easyr1" if first in ("reward_inputs", "predicts") else "trl"


def _trl(args: RewardArgs) -> Arguments:
    samples, context, output = args.samples, args.context, args.output
    problems = [sample.problem for sample in samples]
    columns = {name: [p.row.get(name) for p in problems] for name in args.columns}
    if any(problem.answer is not None for problem in problems):
        columns.setdefault("answer", [problem.answer for problem in problems])
    columns.pop("prompt", None)
    columns["prompts"] = [problem.prompt for problem in problems]
    columns["completions"] = [_completion(sample) for sample in samples]
    instances = [sample.scene and sample.scene.instance for sample in samples]
    # They are the episodes' own objects, which a copy could not stand for.
    objects = {"environments": instances} if any(i is not None for i in instances) else {}
    return (), copy.deepcopy(columns) | {
        **objects,
        "completion_ids": [list(sample.tokens) for sample in samples],
        "trainer_state": SimpleNamespace(global_step=context.steps_done, max_steps=context.steps),
        "log_metric": lambda name, value: output.metrics[name].append(float(value)),
        "log_extra": lambda name, values: output.extras.update({name: list(values)}),
    }


def _completion(sample: RewardInput) -> Any:
    """Return the completion as TRL does. Without tools, reasoning stays in the content."""
    if not sample.messages and isinstance(sample.problem.prompt, str):
        return sample.text
    whole = {} if sample.messages or sample.tools else {"content": sample.text}
    return [
        turn | whole | ({"reasoning_content": turn["thinking"]} if "thinking" in turn else {})
        for turn in sample.turns
    ]


def _verl_keywords(sample: RewardInput) -> dict[str, Any]:
    row = sample.problem.row
    return {
        "data_source": row.get("data_source"),
        "solution_str": sample.text,
        "ground_truth": ground_truth(sample.problem),
        "extra_info": copy.deepcopy(row.get("extra_info") or {}),
    }


def _verl_batch(args: RewardArgs) -> Arguments:
    each = [_verl_keywords(sample) for sample in args.samples]
    return (), {f"{name}s": [keywords[name] for keywords in each] for name in each[0]}


def _easyr1(args: RewardArgs) -> Arguments:
    truths = [ground_truth(sample.problem) for sample in args.samples]
    if args.first_parameter.startswith("predict"):  # The form of its earlier releases.
        return ([sample.text for sample in args.samples], truths), {}
    inputs = [
        {"response": sample.text, "response_length": len(sample.tokens), "ground_truth": truth}
        for sample, truth in zip(args.samples, truths, strict=True)
    ]
    return (inputs,), {}


def _openrlhf(args: RewardArgs) -> Arguments:
    queries = [args.decoder.query(sample) for sample in args.samples]
    prompts = [args.decoder.prompt(sample) for sample in args.samples]
    return (queries, prompts, [ground_truth(sample.problem) for sample in args.samples]), {}


CONVENTIONS: dict[Signature, Convention] = {
    "trl": Convention("(prompts, completions, **columns)", _trl, ScorerOutput.read_list),
    "verl": Convention(
        "(data_source, solution_str, ground_truth, extra_info)",
        lambda args: ((), _verl_keywords(args.samples[0])),
        lambda output, result: output.read_records([result], "score"),
        batch_size=1,
        takes_lists=False,
    ),
    "verl-batch": Convention(
        "(data_sources, solution_strs, ground_truths, extra_infos)",
        _verl_batch,
        lambda output, result: output.read_records(result, "score"),
    ),
    "easyr1": Convention(
        "(reward_inputs)", _easyr1, lambda output, result: output.read_records(result, "overall")
    ),
    "easyr1-sequential": Convention(
        "(reward_input)",
        lambda args: (tuple(values[0] for values in _easyr1(args)[0]), {}),
        lambda output, result: output.read_records([result], "overall"),
        batch_size=1,
        takes_lists=False,
    ),
    "openrlhf": Convention(
        "(queries, prompts, labels)", _openrlhf, ScorerOutput.read_columns, batch_size=1
    ),
}
