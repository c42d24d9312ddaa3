"""Every setting of a recipe. docs/settings.md is generated from the docstrings here."""

from collections.abc import Callable, Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    field_serializer,
    field_validator,
    model_validator,
)

from burnish.recipe.fields import (
    Auto,
    BelowOne,
    Count,
    Natural,
    NonNegative,
    OneOrMore,
    Positive,
    Section,
    Share,
    Text,
)
from burnish.recipe.methods import Method

TASK_PREFIX = "task:"
Precision = Literal["fp32", "bf16", "bf16-pure", "fp16"]
Location = Annotated[Text, BeforeValidator(lambda v: fspath(v) if isinstance(v, PathLike) else v)]


class Lora(Section):
    rank: Count = 8
    """Rank of each adapter."""
    alpha: Positive | None = None
    """The adapter is scaled by alpha / rank. Default: twice the rank."""
    dropout: BelowOne = 0.0
    """Dropout on the adapter's input."""
    target_modules: Annotated[OneOrMore[Text], Field(min_length=1)] = ["all-linear"]
    """Names of the modules to adapt; all-linear is every linear layer but the head."""


class Model(Section):
    name: Location
    """A Hub id, or the folder of a model, adapter, run or checkpoint."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub."""
    tokenizer: Location | None = None
    """A Hub id or folder, where the tokenizer is not the model's own."""
    config: dict[str, JsonValue] = {}
    """Overrides of the model's config.json."""
    lora: Lora | None = None
    """Train an adapter. Omit it to train all weights."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""


class Source(Section):
    path: Location
    """A file, a folder, a Hub id or task:addition."""
    config: Text | None = None
    """The configuration of a Hub dataset."""
    split: Text | None = None
    """The split of a Hub dataset, a folder or a task."""


class Rows:
    """Rows handed over from Python: a list of mappings or a `datasets.Dataset`."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows


class Columns(Section):
    prompt: Text | None = None
    """The column with the prompt. Dots reach into nested objects."""
    answer: Text | None = None
    """The column with the reference answer."""


class Data(Section, arbitrary_types_allowed=True):
    train: Source | Rows
    """A file, a folder, a Hub id or task:addition; or a mapping of path, config and split."""
    eval: Source | Rows | None = None
    """Held-out rows, in the same forms. A task brings its own unless this is null."""
    columns: Columns = Columns()
    shuffle: bool = True
    """Take the rows in a new seeded order every epoch."""

    @model_validator(mode="before")
    @classmethod
    def _hold_out_task(cls, values: Any) -> Any:
        if isinstance(values, dict) and "eval" not in values:
            train = values.get("train")
            path = train.get("path") if isinstance(train, dict) else train
            if isinstance(path, str) and path.startswith(TASK_PREFIX):
                return {**values, "eval": path}
        return values

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _wrap(cls, value: Any) -> Any:
        if isinstance(value, str | PathLike):
            return {"path": value}
        if hasattr(value, "__len__") and not isinstance(value, Mapping):
            return Rows(value)
        return value

    @field_serializer("train", "eval")
    def _unwrap(self, value: Source | Rows | None) -> Any:
        if isinstance(value, Rows):
            return "<rows from Python>"
        if value is None:
            return None
        return value.model_dump(exclude_none=True) if value.config or value.split else value.path


class Sampling(Section):
    max_new_tokens: Count | Auto = "auto"
    """Longest response; auto is 512, or half of train.max_length if that is less."""
    temperature: NonNegative = 1.0
    """Logits are divided by this; 0 is greedy."""
    top_p: Annotated[Share, Field(gt=0)] = 1.0
    """Keep the likeliest tokens that together have this probability."""
    top_k: Natural | None = None
    """Keep this many of the likeliest tokens; 0 or null keeps all."""
    repetition_penalty: Positive = 1.0
    """Above 1, discourages tokens that the prompt or response already holds."""


class Eval(Section):
    every: Count | None = None
    """Also evaluate every so many steps, besides before and after training."""
    limit: Count | None = None
    """Evaluate only the first so many rows."""
    samples: Count = 1
    """Responses for each held-out prompt."""
    temperature: NonNegative | None = None
    """Default: sampling.temperature."""


class Train(Section):
    steps: Count | None = None
    """Steps to train. An RL step is one rollout. Default: one epoch."""
    epochs: Positive | None = None
    """Passes over the data, in place of steps."""
    batch_size: Count = 8
    """Dataset rows per step."""
    micro_batch_tokens: Count | Auto = "auto"
    """Tokens per forward pass. Trades speed for memory, and changes only rounding."""
    max_length: Count | Auto = "auto"
    """Longest prompt plus response; auto is the model's context."""
    seed: Annotated[Natural, Field(lt=2**63)] = 0
    """Seeds data order, sampling, new adapters and dropout."""
    save_every: Count = 50
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Count | Literal["all"] = 2
    """How many of the newest checkpoints stay."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    deterministic: bool = False
    """Use only deterministic kernels, which GPU runs need in order to repeat."""
    tf32: bool = False
    """Let CUDA compute fp32 matrix products in TF32."""
    max_skipped: Count = 3
    """This many non-finite steps in a row stop the run."""

    @model_validator(mode="after")
    def _one_duration(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both; set the other to null")
        return self


class Optimizer(Section):
    lr: NonNegative | Auto = "auto"
    """AdamW's peak rate; auto is 2e-6 for all weights and 2e-5 for LoRA."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """Decay rates of Adam's two moments."""
    eps: Positive = 1e-8
    """Added to the denominator of Adam's update."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    no_decay: OneOrMore[Text] = ["bias", "norm"]
    """Parameters spared from decay: bias, norm, embedding, or any part of a name."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after warm-up."""
    min_lr_ratio: Share = 0.0
    """The floor of a linear or cosine schedule, as a share of the peak."""
    warmup_steps: Natural = 0
    """Optimizer updates over which the rate rises to its peak."""
    warmup_ratio: Share = 0.0
    """Warm-up as a share of all updates, in place of warmup_steps."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this norm; null turns clipping off."""
    rounding: Literal["nearest", "stochastic"] = "nearest"
    """How bf16-pure rounds updated weights. Stochastic keeps small updates on average."""

    @model_validator(mode="after")
    def _settings_act(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, not both")
        if self.min_lr_ratio and self.schedule == "constant":
            raise ValueError("min_lr_ratio needs a schedule that falls: linear or cosine")
        return self


class Parallel(Section):
    strategy: Literal["fsdp"] = "fsdp"
    """How several processes share the model."""
    processes: Count = 1
    """Training processes. This version runs one."""
    sequence: Count = 1
    """Processes that share each sequence. This version runs one."""

    @field_validator("processes", "sequence")
    @classmethod
    def _single(cls, value: int) -> int:
        if value != 1:
            raise ValueError("this version trains in one process; set it to 1")
        return value


class Engine(Section):
    name: Literal["local"] = "local"
    """What samples the responses."""
    slots: Count | Auto = "auto"
    """Responses that are generated at the same time."""


class Recipe(Section):
    """A checked recipe. Make one with `burnish.load_recipe`."""

    model: Model
    method: Method
    data: Data
    reward: Annotated[OneOrMore[Text | Callable[..., Any]], Field(min_length=1)]
    """One or more of math and file.py:function. Their scores are added."""
    sampling: Sampling = Sampling()
    eval: Eval = Eval()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where to train; auto prefers cuda, then mps."""
    precision: Precision | Auto = "auto"
    """auto is bf16 where the device computes it natively, and fp32 elsewhere."""
    parallel: Parallel = Parallel()
    engine: Engine = Engine()
    output: Location
    """The run folder. Default: runs/ and the recipe's name."""

    @field_serializer("reward")
    def _name_functions(self, rewards: list[str | Callable[..., Any]]) -> list[str]:
        return [r if isinstance(r, str) else f"<function {function_name(r)}>" for r in rewards]

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if conflict := next(iter(self._conflicts()), None):
            raise ValueError(conflict)
        return self

    def _conflicts(self) -> list[str]:
        method, limit, length = self.method, self.sampling.max_new_tokens, self.train.max_length
        defaults = {name: field.default for name, field in type(method).model_fields.items()}
        rules = {
            f"method.updates ({method.updates}) exceeds train.batch_size "
            f"({self.train.batch_size}); each update needs at least one prompt": (
                method.updates > self.train.batch_size
            ),
            f"sampling.max_new_tokens ({limit}) leaves no room for a prompt in train.max_length "
            f"({length}); lower the first or raise the second": (
                limit != "auto" and length != "auto" and limit >= length
            ),
            "method.max_rounds needs method.dynamic_sampling: true": (
                method.max_rounds != defaults["max_rounds"] and not method.dynamic_sampling
            ),
            "method.overlong_penalty needs a method.overlong_buffer above 0": (
                method.overlong_penalty != defaults["overlong_penalty"]
                and method.overlong_buffer == 0
            ),
            "optimizer.rounding needs precision: bf16-pure; the other modes keep fp32 weights": (
                self.optimizer.rounding != "nearest" and self.precision != "bf16-pure"
            ),
            "the eval settings need held-out rows; set data.eval": (
                self.data.eval is None and self.eval != Eval()
            ),
        }
        return [message for message, broken in rules.items() if broken]


def function_name(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # functools.partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")
