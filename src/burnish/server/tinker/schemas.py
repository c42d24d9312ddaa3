"""The JSON bodies that Tinker's SDK sends. A field that is not known here is refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    model_validator,
)

MAX_RANK, MAX_SAMPLES, MAX_TOP_K = 256, 256, 128
USE_ANOTHER_LOSS = (
    "stable_reinforce has no public formula, so this server lacks it. Use "
    "loss_fn=importance_sampling."
)


def refused(reason: str) -> Any:
    """Return the type of a field that must be left empty."""

    def check(value: Any) -> Any:
        if value:
            raise ValueError(reason.removesuffix("."))
        return value

    return Annotated[Any, AfterValidator(check)]


Id = Annotated[str, Field(max_length=500)]
Number = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$")]
Metadata = Annotated[dict[Id, Annotated[str, Field(max_length=10_000)]], Field(max_length=100)]
Lifetime = Annotated[int, Field(ge=1, le=10 * 366 * 86400)]
TopK = Annotated[int, Field(ge=0, le=MAX_TOP_K)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
OtherOptimizer: Any = refused("this server has only AdamW. Pass AdamParams")
Encryption: Any = refused("this server does not encrypt. Encrypt the files that you download")
AltTokens: Any = refused("this server draws no such tokens. Use topk_prompt_logprobs")
Stability: Any = refused(USE_ANOTHER_LOSS)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())
    type: str | None = None


class Optimizer(BaseModel):
    type: str = "adamw"

    @model_validator(mode="after")
    def _is_adamw(self) -> Self:
        if self.type != "adamw":
            raise ValueError("this server has only AdamW. Leave the optimizer out")
        return self


class Lora(Body):
    rank: Annotated[int, Field(ge=1, le=MAX_RANK)]
    seed: Number | None = None
    train_unembed: bool = True
    train_mlp: bool = True
    train_attn: bool = True


class InSession(Body):
    session_id: Id


class NewModel(InSession):
    model_seq_id: Number
    user_metadata: Metadata | None = None
    optimizer_config: Optimizer | None = None


class CreateModel(NewModel):
    base_model: Id
    lora_config: Lora


class LoadWeights(NewModel):
    path: Id
    optimizer: bool
    base_model: Id | None = None


class OfModel(Body):
    model_id: Id


class Numbered(BaseModel):
    """What must be known of a request before the rest is checked, to use its number up."""

    model_id: Id
    seq_id: Annotated[Number, Field(ge=1)]


class AdamParams(Body):
    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


class OptimStep(Body, Numbered):
    adam_params: AdamParams = AdamParams()
    optimizer_params: OtherOptimizer = None


class Save(Body, Numbered):
    path: Name | None = None
    ttl_seconds: Lifetime | None = None
    user_metadata: Metadata | None = None
    overwrite: bool = False
    age_encryption_recipients: Encryption = None
    sampling_session_seq_id: Number | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"


class CreateSampler(InSession):
    sampling_session_seq_id: Number
    base_model: Id | None = None
    model_path: Id | None = None


class TextChunk(Body):
    tokens: list[Token]


class ImageChunk(Body):
    data: Base64Bytes
    format: str
    expected_tokens: int | None = None


class Prompt(Body):
    chunks: list[TextChunk | ImageChunk]


class Sampling(Body):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    stop: (
        Annotated[str, Field(min_length=1, max_length=200)]
        | Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], Field(max_length=64)]
        | Annotated[list[Token], Field(max_length=1024)]
        | None
    ) = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0


class Targets(Body):
    data: list[Annotated[int, Field(ge=-1, lt=2**31)]]
    dtype: Literal["int64"]
    shape: list[Number]
    sparse_crow_indices: list[Number] | None = None
    sparse_col_indices: list[Number] | None = None


class Sample(Body):
    sampling_session_id: Id
    seq_id: Number
    prompt: Prompt
    num_samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    sampling_params: Sampling
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Annotated[int, Field(ge=1)] | None = None
    topk_prompt_logprobs: TopK = 0
    topk_sample_logprobs: TopK = 0
    target_prompt_logprobs: Targets | None = None
    prompt_alt_tokens_k: AltTokens = None
    record_stability_info: Stability = None


class Finish(BaseModel):
    reason: Body


class Retrieve(BaseModel):
    request_id: Id


class OfPath(BaseModel):
    tinker_path: Id


class NewLifetime(BaseModel):
    ttl_seconds: Lifetime | None


@dataclass(frozen=True)
class ClientSpec:
    """What a worker needs to make a training client, also again after it has been saved."""

    id: str
    lora: Lora
    parked: Path
    """Its state is here while it is in no worker's memory."""
    scratch: Path


@dataclass(frozen=True)
class SamplerSpec:
    owner: str | None
    session: str
    adapter: Path | None
    follows: str | None
    """If it is in flight, this training client's newest save replaces `adapter`."""
