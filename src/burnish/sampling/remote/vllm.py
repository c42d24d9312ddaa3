"""The vLLM client. vLLM reports log-probabilities before all sampling settings, or after all."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from burnish.batch.episode import Routing
from burnish.batch.routing import decode_routing
from burnish.sampling.protocol import SamplingParams
from burnish.sampling.remote import client
from burnish.sampling.remote.buckets import Bucket, Handle
from burnish.utils.calls import CallError

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MAX_ALLOWED = 1024  # More would crash its worker. The lowest ids are the commonest tokens.
_LOWEST_TEMPERATURE = 0.01
# Latent attention decodes from a copy of the first one's weight. The others are an indexer's, and
# are fused under a name that no adapter can have.
_UNADAPTED = {"kv_b_proj", "wk", "weights_proj"}
_NO_ROUTE = (403, 404)
_NO_LIMIT = 2**62
_PINNED = re.compile(r"\brevision=(?!None,|main,)")


class VllmClient(client.EngineClient):
    name = "vllm"
    env: ClassVar = {
        "VLLM_HOST_IP": client.LOOPBACK,
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    }
    key_variable = "VLLM_API_KEY"
    routes = ("disk", "nccl", "ipc")
    # It unpickles handles only with the first, under which it also accepts pickles on the sockets
    # between its own processes. The second puts those out of other users' reach.
    ipc_env: ClassVar = {
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
        "VLLM_RPC_BASE_PATH": client.PRIVATE_FOLDER,
    }
    takes_images = True
    requirements = (
        "VLLM_SERVER_DEV_MODE=1, and for adapters VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
        "--enable-lora and a large enough --max-lora-rank"
    )

    @staticmethod
    def arguments(spec: client.LaunchSpec) -> list[str]:
        rank = spec.lora_rank
        options = {
            "served-model-name": client.SERVED_NAME,
            "revision": spec.revision,
            "tokenizer": spec.tokenizer,
            "dtype": spec.dtype,
            "max-model-len": spec.context,
            "max-num-seqs": spec.slots,
            "tensor-parallel-size": spec.tensor_parallel,
            "gpu-memory-utilization": spec.memory_share,
            "generation-config": "vllm",
            "logprobs-mode": _logprobs_mode(spec.sampling),
            "enable-lora": bool(rank),
            "max-lora-rank": rank and next((n for n in _LORA_RANKS if n >= rank), rank),
            "enable-sleep-mode": spec.sleeps and spec.memory_share is not None,
            "enable-return-routed-experts": spec.returns_routing,
            "enable-scale-out": spec.processor is not None,
            "mm-processor-kwargs": json.dumps(spec.processor) if spec.processor else None,
            "trust-remote-code": spec.trust_remote_code,
            "disable-uvicorn-access-log": True,
        }
        if spec.route != "disk":
            backend = json.dumps({"backend": spec.route})
            options |= {"load-format": "dummy", "weight-transfer-config": backend}
        return ["serve", spec.model, *client.flags(options)]

    @staticmethod
    def listen_privately(folder: Path, key: str) -> tuple[client.ServerAddress, list[str]]:
        # Its key guards neither the route that loads weights nor the one that runs any method.
        socket = str(folder / "http")
        return client.ServerAddress("http://localhost", key, socket), client.flags({"uds": socket})

    @staticmethod
    def adapts(layer: str) -> bool:
        return layer not in _UNADAPTED

    @staticmethod
    def unsupported_lora(device: str, precision: str) -> str | None:
        if (device, precision) != ("cuda", "fp32"):
            return None
        return (
            "precision: on a GPU, vLLM cannot run an adapter in fp32. Choose bf16, or fp16 on a "
            "GPU without it, or set engine.name=local"
        )

    @staticmethod
    def unsupported_sampling(params: SamplingParams) -> str | None:
        if 0 < params.temperature < _LOWEST_TEMPERATURE:
            return f"sampling.temperature: vLLM raises it to {_LOWEST_TEMPERATURE}. Use that, or 0"
        if params.scoring_temperature != 1 and (processor := _logits_processor(params)):
            return (
                f"sampling.{processor}: vLLM reports log-probabilities before the temperature or "
                f"after {processor}, and training needs them between the two. Remove it, or set "
                "sampling.temperature=1"
            )
        return None

    @staticmethod
    def logprobs_mode_error(params: SamplingParams, tempered: bool) -> str | None:
        wrong = _logits_processor(params) if tempered else params.scoring_temperature != 1
        return f"with --logprobs-mode {_logprobs_mode(params)}" if wrong else None

    @staticmethod
    def tokenize(post: client.Post, model: str, text: str) -> list[int]:
        return post("/tokenize", model=model, prompt=text)["tokens"]

    @staticmethod
    def prompt_logprobs(
        post: client.Post, model: str, tokens: list[int], start: int
    ) -> list[tuple[int, float]]:
        options = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        reply = post("/v1/completions", model=model, prompt=tokens, **options)
        pairs = zip(tokens[start:], reply["choices"][0]["prompt_logprobs"][start:], strict=True)
        return [(token, entry[str(token)]["logprob"]) for token, entry in pairs]

    async def generate(
        self,
        request: client.GenerateRequest,
        params: SamplingParams,
        model: str,
        weights: client.WeightSnapshot,
    ) -> tuple[list[int], list[float], Routing | None]:
        model = weights.label if weights.is_adapter else model
        settings = (
            {
                "seed": request.seed,
                "max_tokens": request.limit,
                "temperature": params.temperature,
                "top_p": params.top_p,
                "top_k": params.top_k or 0,
                "min_p": 0.0,
                "repetition_penalty": params.repetition_penalty,
                "stop_token_ids": sorted(params.stop_ids),
                "ignore_eos": True,  # Only `stop_token_ids` may end a response.
                "logprobs": 0,
            }
            | ({"allowed_token_ids": request.allowed[:_MAX_ALLOWED]} if request.allowed else {})
        )
        if request.with_images:
            choice = await self._with_images(request.with_images, request.prompt, model, settings)
            logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        else:
            body = {"model": model, "prompt": request.prompt, "return_token_ids": True, **settings}
            choice = (await self.post("/v1/completions", **body))["choices"][0]
            logprobs = choice["logprobs"]["token_logprobs"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise CallError(f"gave up a response ({choice['finish_reason']})")
        return choice["token_ids"], logprobs, decode_routing(choice.get("routed_experts"))

    async def _with_images(
        self, prompt: client.ImagePrompt, expanded: tuple[int, ...], model: str, settings: Any
    ) -> Any:
        """This is the one route that takes images beside tokens. It runs its own processor."""
        try:
            reply = await self.post(
                "/inference/v1/generate",
                model=model,
                token_ids=prompt.tokens,
                content_parts=[{"type": "image_url", "url": url} for url in prompt.urls],
                sampling_params=settings,
                return_token_ids=True,
            )
        except CallError as error:
            if error.status not in _NO_ROUTE:
                raise
            reason = f"{error}. To take images, it must be started with --enable-scale-out"
            raise CallError(reason, retry=False) from None
        # Versions that do not return the prompt still count it.
        read = reply.get("prompt_token_ids")
        count = len(read) if read else reply["usage"]["prompt_tokens"]
        if count != len(expanded) or (read and tuple(read) != expanded):
            raise CallError(
                f"made other tokens of a prompt with images than training does ({count} for "
                f"{len(expanded)}). Give it the settings of model.processor as "
                "--mm-processor-kwargs, update it, or set engine.name=local",
                retry=False,
            )
        return reply["choices"][0]

    async def sleep(self) -> None:
        await self.post("/sleep")

    async def wake(self) -> None:
        if (await self.get("/is_sleeping"))["is_sleeping"]:
            await self.post("/wake_up")

    async def load_model(self, label: str, folder: str) -> None:
        reply = await self.post(
            "/collective_rpc", method="reload_weights", kwargs={"weights_path": folder}
        )
        if not (reply and reply["results"]):
            return  # No worker has answered. Without the label, its weights count as stale.
        await self._reset_caches()
        await self.post("/update_weight_version", new_version=label)

    async def original_model(self) -> client.OriginalModel | None:
        # The card keeps the path that it started on. A reload from the Hub takes no revision.
        card = (await self.models())[0]
        path = card.get("root") or card["id"]
        if not path.startswith("/"):
            with suppress(CallError):  # Not every version has the route.
                if _PINNED.search((await self.get("/server_info"))["vllm_config"]):
                    return None
        return client.OriginalModel(path, client.INITIAL_LABEL)

    async def model_label(self) -> str:
        return (await self.get("/weight_info"))["weight_version"]

    async def world_size(self) -> int:
        return (await self.get("/get_world_size"))["world_size"]

    async def join_group(
        self, group: str, address: Mapping[str, Any], first_rank: int, size: int
    ) -> None:
        # With no limit on its buffer, it takes all that a request names from one broadcast.
        packing = {"packed": True, "packed_buffer_size_bytes": _NO_LIMIT}
        info = {**address, **packing, "rank_offset": first_rank, "world_size": size}
        try:
            await self.post("/init_weight_transfer_engine", init_info=info)
        except CallError as error:
            if not error.status:
                raise
            needs = """It needs --weight-transfer-config '{"backend": "nccl"}', and other GPUs"""
            raise CallError(f"{error}. {needs} than rank 0's", status=error.status) from None

    async def leave_group(self, group: str) -> None:
        """It has no such route, and drops a group when it joins the next."""

    async def begin_transfer(self, route: str, label: str) -> None:
        if route == "ipc":
            await self.post("/init_weight_transfer_engine", init_info={"packed": True})
        await self.post("/update_weight_version", new_version=label + client.PARTIAL)
        await self.post("/pause")  # Its layers are empty until the end, so a request would kill it.
        await self.post("/start_weight_update")

    async def receive(self, bucket: Bucket, group: str, label: str) -> None:
        await self.post("/update_weights", update_info=_describe(bucket))

    async def read_shared(self, bucket: Bucket, handles: Sequence[Handle], label: str) -> None:
        by_gpu = {handle.gpu_uuid: handle.arguments for handle in handles}
        sizes = [entry.stop - entry.start for entry in bucket.entries]
        shared = {"ipc_handles_pickled": client.pickled(by_gpu), "tensor_sizes": sizes}
        await self.post("/update_weights", update_info=_describe(bucket) | shared)

    async def finish_transfer(self, label: str) -> None:
        await self.post("/finish_weight_update")
        await self._reset_caches()
        await self.post("/resume")
        await self.post("/update_weight_version", new_version=label)

    async def abandon_transfer(self) -> None:
        if (await self.model_label()).endswith(client.PARTIAL):
            # A failed bucket closes the transfer, but the layers stay empty until one finishes.
            await self._post_unless_refused("/start_weight_update")
            await self._post_unless_refused("/finish_weight_update")
            await self.post("/resume")

    async def _reset_caches(self) -> None:
        if not (await self.post("/reset_prefix_cache"))["success"]:
            raise CallError("cannot reset its cache while it serves other requests")
        await self.post("/reset_encoder_cache")  # It keeps images' features, whatever the weights.

    async def _load_adapter(self, weights: client.WeightSnapshot) -> None:
        name, folder = weights.label, str(weights.folder)
        await self.post("/v1/load_lora_adapter", lora_name=name, lora_path=folder)

    async def _unload_adapter(self, name: str) -> None:
        await self.post("/v1/unload_lora_adapter", lora_name=name)


def _describe(bucket: Bucket) -> dict[str, Any]:
    return {
        "names": [entry.name for entry in bucket.entries],
        "dtype_names": [entry.dtype_name for entry in bucket.entries],
        "shapes": [entry.shape or (1,) for entry in bucket.entries],  # It cannot unpack a scalar.
    }


def _logprobs_mode(params: SamplingParams) -> str:
    return "raw_logprobs" if params.scoring_temperature == 1 else "processed_logprobs"


def _logits_processor(params: SamplingParams) -> str | None:
    """Return the first setting, besides the temperature, that changes the distribution."""
    if params.repetition_penalty != 1:
        return "repetition_penalty"
    return "top_p" if params.top_p < 1 else "top_k" if params.top_k else None
