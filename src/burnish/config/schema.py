"""A recipe and its sections. docs/settings.md is generated from their docstrings."""

from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, field_serializer, field_validator, model_validator

from burnish.config.agent import AgentConfig
from burnish.config.data import DataConfig
from burnish.config.engine import EngineConfig
from burnish.config.environment import EnvironmentConfig
from burnish.config.fields import (
    Auto,
    BaseConfig,
    BelowOne,
    Count,
    Fraction,
    Location,
    Natural,
    NonNegative,
    OneOrMore,
    Positive,
    Text,
)
from burnish.config.markers import (
    External,
    Resumable,
    ResumeRule,
    ServerSafe,
    server_maximum,
    server_refuses,
)
from burnish.config.model import ModelConfig
from burnish.config.parallel import ParallelConfig
from burnish.config.rewards import RewardConfig, RewardItem
from burnish.config.tasks import TaskConfig, check_task_names

Precision = Literal["fp32", "bf16", "bf16-pure", "fp16"]
DEFAULT_NEW_TOKENS = 512

_MAY_EXTEND_RUN = ResumeRule(needs_longer_run=True)
# A task that changed would give its metrics two meanings.
_MAY_ADD_TASKS = ResumeRule(lambda old, new: all(task in new for task in old))


class SamplingConfig(BaseConfig):
    max_new_tokens: Count | Auto = "auto"
    """The most tokens in a response. `auto` is 512, or half of `train.max_length` if less."""
    temperature: NonNegative = 1.0
    """The sampling temperature. 0 is greedy decoding."""
    top_p: Annotated[Fraction, Field(gt=0)] = 1.0
    """Nucleus sampling keeps the likeliest tokens whose probabilities add up to this."""
    top_k: Natural | None = None
    """Sample only from this many of the likeliest tokens. 0 or null keeps all tokens."""
    repetition_penalty: Positive = 1.0
    """Values above 1 discourage tokens that the prompt or the response already holds."""


class EvalConfig(BaseConfig):
    every: Resumable[Count | None] = None
    """Evaluate every this many steps, as well as before and after training."""
    every_epochs: Resumable[Positive | None] = None
    """Evaluate every this many epochs, which may be a fraction such as 0.25."""
    limit: Count | None = None
    """Evaluate only this many rows, from the start of the held-out data."""
    samples: Count = 1
    """In RL, this many responses are sampled for each held-out prompt."""
    temperature: NonNegative | None = None
    """In RL, evaluation samples at this temperature. The default is `sampling.temperature`."""
    tasks: Annotated[OneOrMore[TaskConfig], _MAY_ADD_TASKS] = []
    """The tasks to score at each evaluation, as names, YAML files or mappings of the keys below."""
    best: ServerSafe[Text | None] = None
    """A held-out metric, such as eval_loss. The best checkpoint by this metric is always kept."""
    goal: Literal["auto", "min", "max"] = "auto"
    """Whether lower or higher is better. `auto` is max for accuracy, reward, margin and tasks."""
    finish_with: Literal["best", "last"] = "best"
    """The checkpoint that becomes the final model, if `eval.best` is set."""
    patience: Resumable[Count | None] = None
    """Stop early after this many evaluations in a row that do not improve `eval.best`."""
    min_delta: Resumable[NonNegative] = 0.0
    """For early stopping, an improvement smaller than this counts as none."""

    @field_validator("best")
    @classmethod
    def _with_prefix(cls, name: str | None) -> str | None:
        return name and "eval_" + name.removeprefix("eval_")

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        check_task_names(self.tasks)
        if self.every and self.every_epochs:
            raise ValueError("give every or every_epochs, not both")
        if not self.best and (unused := self.changed("goal", "finish_with", "patience")):
            raise ValueError(f"{unused[0]} needs a metric; set eval.best, such as eval_loss")
        if self.patience and not (self.every or self.every_epochs):
            raise ValueError("patience needs evaluations during training; set eval.every")
        if self.min_delta and not self.patience:
            raise ValueError("min_delta needs patience")
        return self


class TrainConfig(BaseConfig):
    steps: Annotated[Count | None, _MAY_EXTEND_RUN] = None
    """The number of training steps. An RL step is one rollout. The default is one epoch."""
    epochs: Annotated[Positive | None, _MAY_EXTEND_RUN] = None
    """The number of passes over the data, as an alternative to `steps`."""
    max_steps: Annotated[Count | None, _MAY_EXTEND_RUN] = None
    """Stop after this many steps if the epochs have more. The schedule spans the shorter run."""
    max_steps_per_epoch: Annotated[Count | None, _MAY_EXTEND_RUN] = None
    """End each epoch after this many steps. The next one continues with the remaining rows."""
    batch_size: Annotated[Count, server_maximum(2**16)] = 8
    """The global batch size, in dataset rows per step over all devices."""
    micro_batch_tokens: Resumable[Count | Auto] = "auto"
    """The tokens in one forward pass. It trades speed for memory, and changes only rounding."""
    max_length: Count | Auto = "auto"
    """The most tokens in a prompt plus its response. `auto` is the model's context length."""
    seed: Annotated[Natural, Field(lt=2**63)] = 0
    """The random seed for data order, sampling, adapter initialization and dropout."""
    save_every: Resumable[Count] = 50
    """The number of steps between checkpoints. The last step is always saved."""
    save_minutes: Resumable[Positive | None] = None
    """Also save after a step if this many minutes have passed since the last checkpoint."""
    keep_checkpoints: Resumable[Count | Literal["all"]] = 2
    """The number of most recent checkpoints that are kept."""
    keep_steps: Resumable[OneOrMore[Count]] = []
    """Also save after these steps, and keep their weights when newer checkpoints replace them."""
    gradient_checkpointing: Resumable[bool | Auto] = "auto"
    """Recompute activations in the backward pass. `auto` does so if the run would not fit."""
    tiled_feed_forward: Resumable[bool | Auto] = "auto"
    """Recompute feed-forward blocks in tiles of tokens. `auto` does so if the run would not fit."""
    offload_activations: Resumable[bool | Auto] = "auto"
    """On CUDA, keep checkpointed layers' inputs in CPU memory. `auto` does so only to fit."""
    max_memory: Resumable[Annotated[ByteSize, Field(ge=2**20)] | None] = None
    """The memory that the process may use on its device, such as 20GiB. The default is all."""
    deterministic: bool = False
    """Use only deterministic kernels, which GPU runs need to be reproducible."""
    tf32: bool = False
    """Let CUDA compute fp32 matrix products in TF32."""
    max_skipped: Count = 3
    """The run stops after this many steps in a row with a non-finite loss or gradient."""

    @model_validator(mode="after")
    def _check_duration(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both; set the other to null")
        if self.steps and (unused := self.changed("max_steps", "max_steps_per_epoch")):
            raise ValueError(f"{unused[0]} limits a run counted in epochs; remove it or steps")
        if self.max_steps and not self.epochs:  # Other tools' max_steps is `steps` here.
            raise ValueError("max_steps only cuts epochs short; set epochs too, or use steps")
        return self

    @model_validator(mode="after")
    def _check_offloading(self) -> Self:
        if self.offload_activations is True and self.gradient_checkpointing is False:
            raise ValueError("offload_activations needs gradient_checkpointing; set that to auto")
        return self


class OptimizerConfig(BaseConfig):
    name: Literal["adamw", "adamw8bit", "muon", "sgd"] = "adamw"
    """The optimizer. Muon takes AdamW's learning rates. SGD has no momentum, and needs an `lr`."""
    lr: NonNegative | Auto = "auto"
    """The peak learning rate. `auto` depends on the method and on LoRA; see the table below."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """The decay rates of Adam's first and second moments."""
    eps: Positive = 1e-8
    """This epsilon is added to the denominator of Adam's update."""
    weight_decay: NonNegative = 0.0
    """The coefficient of decoupled weight decay."""
    no_decay: ServerSafe[OneOrMore[Text]] = ["bias", "norm"]
    """These parameters get no weight decay: bias, norm, embedding, or any part of a name."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after warmup."""
    min_lr_ratio: Fraction = 0.0
    """The final learning rate of a linear or cosine schedule, as a fraction of the peak."""
    warmup_steps: Natural = 0
    """The number of optimizer updates over which the learning rate rises to its peak."""
    warmup_ratio: Fraction = 0.0
    """The warmup as a fraction of all updates, as an alternative to `warmup_steps`."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this norm. Null turns gradient clipping off."""
    rounding: Literal["nearest", "stochastic"] = "nearest"
    """How bf16-pure rounds updated weights. Stochastic rounding keeps small updates on average."""
    moment_dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype of Adam's moments. bf16 halves their memory, and is rounded stochastically."""
    gradient_dtype: Literal["fp32", "bf16"] = "fp32"
    """For precision studies, bf16 rounds each update's final gradient. It saves no memory."""

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        of_adam = ("betas", "eps") if self.name == "sgd" else ()
        if self.name != "adamw" and (unused := self.changed(*of_adam, "moment_dtype")):
            raise ValueError(f"{unused[0]} is a setting of adamw, not of {self.name}")
        if self.name == "sgd" and self.lr == "auto":
            raise ValueError("the default learning rates are for adamw; give sgd an lr")
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, not both")
        if self.min_lr_ratio and self.schedule == "constant":
            raise ValueError("min_lr_ratio needs a schedule that falls: linear or cosine")
        return self


class ShowcaseConfig(BaseConfig):
    prompts: ServerSafe[OneOrMore[Text]] = []
    """The trained model answers these with the `sampling` settings, into showcase.jsonl."""
    system_prompts: ServerSafe[OneOrMore[Text]] = []
    """It answers once with each of these. The default is `data.system_prompt`."""

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.system_prompts and not self.prompts:
            raise ValueError("system_prompts needs prompts")
        return self


class TrackingConfig(BaseConfig):
    to: OneOrMore[Literal["trackio", "tensorboard", "wandb"]] = []
    """The experiment trackers that the run reports to: any of trackio, tensorboard and wandb."""
    address: Location | None = None
    """Trackio's server URL or Space id, W&B's server URL, or TensorBoard's log folder."""
    project: Text = "burnish"
    """The project's name in Trackio and W&B."""
    name: Text | None = None
    """The run's name. The default is its folder's name and the start of its id."""
    every: Count = 1
    """The number of steps between reports. Steps with an evaluation are always reported."""
    config: bool = True
    """Send the resolved recipe to the trackers."""
    metrics: bool = True
    """Send the metrics to the trackers."""
    artifacts: bool = False
    """Upload the trained model to Trackio and W&B."""
    dataset: Text | None = None
    """A Hub dataset, such as me/runs, that receives a copy of the run's records."""
    public: bool = False
    """Allow that dataset or Trackio's Space to be public, and create it as public."""

    @property
    def space(self) -> str | None:
        """The id of Trackio's Space, if `address` names one."""
        is_space = self.to == ["trackio"] and "://" not in (self.address or "://")
        return self.address if is_space else None

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if not self.to and not self.dataset and (unused := self.changed()):
            raise ValueError(f"{unused[0]} needs a tracker; set tracking.to")
        if self.address and len(self.to) != 1:
            raise ValueError("an address belongs to one tracker; name exactly one in tracking.to")
        if not {"trackio", "wandb"} & {*self.to} and (
            unused := self.changed("artifacts", "project")
        ):
            raise ValueError(f"{unused[0]} needs trackio or wandb in tracking.to")
        if self.public and not (self.dataset or self.space):
            raise ValueError("public needs tracking.dataset, or a Space as tracking.address")
        if self.every > 1 and not (self.to and self.metrics):
            raise ValueError("every needs a tracker in tracking.to that is sent metrics")
        return self


class Sections(BaseConfig):
    """A recipe as its method's settings see it. `Recipe` adds the methods and the checks."""

    model: ModelConfig
    method: BaseConfig
    data: DataConfig
    reward: OneOrMore[RewardItem] = []
    """RL's rewards, each a grader, file.py:function, URL, model:NAME or mapping of these keys."""
    environment: EnvironmentConfig | None = None
    """Multi-turn RL runs in calculator, file.py:Class, or a mapping of the keys below."""
    agent: AgentConfig | None = None
    """RL trains the calls that your own program makes to the model."""
    sampling: SamplingConfig = SamplingConfig()
    eval: EvalConfig = EvalConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    device: Resumable[Literal["auto", "cpu", "cuda", "mps"]] = "auto"
    """The device to train on. `auto` prefers cuda, then mps."""
    precision: Precision | Auto = "auto"
    """The training precision. `auto` is bf16 where the device supports it natively, or fp32."""
    parallel: Resumable[ParallelConfig] = ParallelConfig()
    engine: EngineConfig = EngineConfig()
    showcase: Resumable[ShowcaseConfig] = ShowcaseConfig()
    tracking: Resumable[External[TrackingConfig]] = TrackingConfig()
    output: Annotated[Resumable[Location], server_refuses("the server chooses each job's folder")]
    """The run's folder. The default is runs/ followed by the recipe's name."""

    @property
    def multi_turn(self) -> EnvironmentConfig | AgentConfig | None:
        return self.environment or self.agent

    @property
    def needs_prompts(self) -> bool:
        """Whether rows need a prompt. An agent, or an environment's class, may write its own."""
        return not (self.multi_turn and self.multi_turn.may_score)

    @field_serializer("reward")
    def _store_rewards(self, rewards: list[RewardItem]) -> list[str | dict[str, Any]]:
        return [RewardConfig.of(reward).stored() for reward in rewards]
