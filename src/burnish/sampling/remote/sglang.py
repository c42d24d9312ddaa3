"""The SGLang client. Its log-probabilities include penalties and temperature, but no top-p/k."""

import json
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from safetensors.torch import load

from burnish.models.lora.files import ADAPTER_WEIGHTS
from burnish.sampling.protocol import SamplingParams
from burnish.sampling.remote import client
from burnish.sampling.remote.buckets import DEVICE_ARGUMENT, Bucket, Handle
from burnish.utils.calls import CallError
from burnish.utils.errors import InputError

_SLEEP_OPTIONS = ("enable_memory_saver", "enable_weights_cpu_backup")
_FROM_TENSOR = "/update_weights_from_tensor"
_BEGUN = "-begun"  # It follows the label until the first bucket has been loaded.

# It refuses an adapter that has any other layer.
_ADAPTED = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "in_proj", "in_proj_qkvz", "out_proj"),
    *("gate_proj", "up_proj", "gate_up_proj", "down_proj", "fc1_latent_proj", "fc2_latent_proj"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "embed_tokens", "lm_head"),
}


class SglangClient(client.EngineClient):
    name = "sglang"
    env: ClassVar = {
        "SGLANG_HOST_IP": client.LOOPBACK,
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
        # Training does not fill its GPUs evenly.
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    }
    key_variable = "SGLANG_ADMIN_API_KEY"
    routes = ("disk", "nccl", "ipc", "http")
    nccl_env: ClassVar = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
    fraction_is_of_free_memory = True
    requirements = (
        f"the same {key_variable} as Burnish has, and for adapters --enable-lora, "
        "--lora-target-modules all and a large --max-lora-rank"
    )
    unservable = (
        *client.EngineClient.unservable,
        "rslora",
    )  # It scales every adapter by alpha / rank.

    @staticmethod
    def arguments(spec: client.LaunchSpec) -> list[str]:
        options = {
            "model-path": spec.model,
            "served-model-name": client.SERVED_NAME,
            "revision": spec.revision,
            "tokenizer-path": spec.tokenizer,
            "dtype": spec.dtype,
            "context-length": spec.context,
            "max-running-requests": spec.slots,
            "tp-size": spec.tensor_parallel,
            "mem-fraction-static": spec.memory_share,
            "sampling-defaults": "openai",
            "enable-lora": bool(spec.lora_rank),
            "max-lora-rank": spec.lora_rank,
            "lora-target-modules": spec.lora_rank and "all",
            "load-format": None if spec.route == "disk" else "dummy",
            "trust-remote-code": spec.trust_remote_code,
        }
        options |= {name.replace("_", "-"): spec.sleeps for name in _SLEEP_OPTIONS}
        return ["serve", *client.flags(options)]

    @staticmethod
    def listen_privately(folder: Path, key: str) -> tuple[client.ServerAddress, list[str]]:
        # Its key variable guards only the control routes, and anyone can read a command line.
        (config := folder / "key.yaml").write_text(json.dumps({"api-key": key}))
        with socket.create_server((client.LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        options = {"config": config, "host": client.LOOPBACK, "port": port}
        return client.ServerAddress(f"http://{client.LOOPBACK}:{port}", key), client.flags(options)

    @staticmethod
    def adapts(layer: str) -> bool:
        return layer in _ADAPTED

    @staticmethod
    def unsupported_sampling(params: SamplingParams) -> str | None:
        if params.repetition_penalty == 1:
            return None
        return (
            "sampling.repetition_penalty: SGLang reports log-probabilities after the penalty, and "
            "training needs those before it. Remove it"
        )

    @staticmethod
    def logprobs_mode_error(params: SamplingParams, tempered: bool) -> str | None:
        wrong = not tempered and params.scoring_temperature != 1
        return "without SGLANG_RETURN_ORIGINAL_LOGPROB" if wrong else None

    @staticmethod
    def tokenize(post: client.Post, model: str, text: str) -> list[int]:
        return [token for _, token, *_ in _input_logprobs(post, text=text, logprob_start_len=0)]

    @staticmethod
    def prompt_logprobs(
        post: client.Post, model: str, tokens: list[int], start: int
    ) -> list[tuple[int, float]]:
        # The first entry has no log-probability. All before it may come from the server's cache.
        entries = _input_logprobs(post, input_ids=tokens, logprob_start_len=start - 1)
        return [(token, logprob) for logprob, token, *_ in entries[1:]]

    async def generate(
        self,
        request: client.GenerateRequest,
        params: SamplingParams,
        model: str,
        weights: client.WeightSnapshot,
    ) -> tuple[list[int], list[float], None]:
        if request.allowed:
            reason = "cannot be held to given tokens, as tool_choice and response_format need"
            raise InputError(f"engine.name: sglang {reason}. Set it to vllm or local.")
        # The server's stop ids cannot be turned off, so a response that ends at one is continued.
        tokens: list[int] = []
        logprobs: list[float] = []
        while True:
            prompt, limit = (*request.prompt, *tokens), request.limit - len(tokens)
            rest = request._replace(prompt=prompt, limit=limit)
            info = await self._generate_once(rest, params, weights)
            for logprob, token, *_ in info["output_token_logprobs"]:
                tokens.append(token)
                logprobs.append(logprob)
            is_full = info["finish_reason"]["type"] == "length" or len(tokens) >= request.limit
            if is_full or tokens[-1] in params.stop_ids:
                return tokens, logprobs, None

    async def _generate_once(
        self,
        request: client.GenerateRequest,
        params: SamplingParams,
        weights: client.WeightSnapshot,
    ) -> Any:
        parameters = {
            "sampling_seed": request.seed,
            "max_new_tokens": request.limit,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": params.repetition_penalty,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "stop_token_ids": sorted(params.stop_ids),
        }
        reply = await self.post(
            "/generate",
            input_ids=request.prompt,
            sampling_params=parameters,
            return_logprob=True,
            lora_path=weights.label if weights.is_adapter else None,
        )
        if (reason := reply["meta_info"]["finish_reason"]["type"]) not in ("stop", "length"):
            raise CallError(f"gave up a response ({reason})")
        return reply["meta_info"]

    async def sleep(self) -> None:
        await self.post("/release_memory_occupation")

    async def wake(self) -> None:
        started_with = await self.get("/server_info")
        if not all(started_with[name] for name in _SLEEP_OPTIONS):
            raise CallError(
                "would lose its weights in its sleep. Start it with --enable-memory-saver and "
                "--enable-weights-cpu-backup, or set engine.sleep=false",
                retry=False,
            )
        await self.post("/resume_memory_occupation")

    async def load_model(self, label: str, folder: str) -> None:
        await self.post(
            "/update_weights_from_disk", model_path=folder, weight_version=label, flush_cache=True
        )

    async def original_model(self) -> client.OriginalModel | None:
        # `/server_info` describes the server as it started, and `/model_info` as it is now.
        at_start, now = await self.get("/server_info"), await self.get("/model_info")
        info = at_start if str(now["weight_version"]).startswith(client.LABEL_PREFIX) else now
        path = info.get("model_path") or (await self.models())[0]["id"]
        return client.OriginalModel(path, at_start.get("weight_version", client.INITIAL_LABEL))

    async def model_label(self) -> str:
        return (await self.get("/model_info"))["weight_version"]

    async def world_size(self) -> int:
        info = await self.get("/server_info")
        return info["tp_size"] * info["pp_size"]

    async def join_group(
        self, group: str, address: Mapping[str, Any], first_rank: int, size: int
    ) -> None:
        place = {"group_name": group, "rank_offset": first_rank, "world_size": size}
        await self.post("/init_weights_update_group", **address, **place)

    async def leave_group(self, group: str) -> None:
        await self.post("/destroy_weights_update_group", group_name=group)

    async def begin_transfer(self, route: str, label: str) -> None:
        await self._set_label(label + _BEGUN)
        await self.post("/begin_weight_update")

    async def receive(self, bucket: Bucket, group: str, label: str) -> None:
        await self._load_bucket(
            "/update_weights_from_distributed",
            label,
            names=[entry.name for entry in bucket.entries],
            dtypes=[entry.dtype_name for entry in bucket.entries],
            shapes=[entry.shape for entry in bucket.entries],
            group_name=group,
        )

    async def read_shared(self, bucket: Bucket, handles: Sequence[Handle], label: str) -> None:
        copies = [_flattened(bucket, _SharedTensor(handle)) for handle in handles]
        await self._load_bucket(_FROM_TENSOR, label, serialized_named_tensors=copies)

    async def read_inline(self, bucket: Bucket, label: str) -> None:
        copies = [_flattened(bucket, bucket.data)] * await self.world_size()
        await self._load_bucket(_FROM_TENSOR, label, serialized_named_tensors=copies)

    async def finish_transfer(self, label: str) -> None:
        await self.post("/end_weight_update")
        # Only a bucket that it has loaded gives it this label. Without one, it counts as stale.
        if await self.model_label() == label + client.PARTIAL:
            await self._set_label(label)

    async def abandon_transfer(self) -> None:
        if (await self.model_label()).endswith((_BEGUN, client.PARTIAL)):
            # It refuses if none was open, or if it lacks half of a fused weight.
            await self._post_unless_refused("/end_weight_update")

    async def _load_bucket(self, route: str, label: str, **body: Any) -> None:
        version = label + client.PARTIAL
        await self.post(
            route, load_format="flattened_bucket", flush_cache=True, weight_version=version, **body
        )

    async def _set_label(self, label: str) -> None:
        await self.post("/update_weight_version", new_version=label, abort_all_requests=False)

    async def _load_adapter(self, weights: client.WeightSnapshot) -> None:
        name, folder = weights.label, weights.folder
        if weights.route == "disk":
            await self.post("/load_lora_adapter", lora_name=name, lora_path=str(folder))
            return
        tensors = client.pickled(load((folder / ADAPTER_WEIGHTS).read_bytes()))
        await self.post(
            "/load_lora_adapter_from_tensors",
            lora_name=name,
            config_dict=json.loads((folder / "adapter_config.json").read_bytes()),
            serialized_named_tensors=[tensors] * await self.world_size(),
        )

    async def _unload_adapter(self, name: str) -> None:
        await self.post("/unload_lora_adapter", lora_name=name)


class _SharedTensor:
    """It unpickles as the handle's tensor. SGLang numbers its GPUs otherwise, and takes a UUID."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = list(self._handle.arguments)
        arguments[DEVICE_ARGUMENT] = self._handle.gpu_uuid
        return self._handle.rebuild, tuple(arguments)


def _flattened(bucket: Bucket, data: Any) -> str:
    """It unpickles only the classes on its list, and reads an entry by its attributes."""
    entries = [
        SimpleNamespace(
            name=name, dtype=dtype, shape=shape, start_idx=start, end_idx=stop, numel=stop - start
        )
        for name, dtype, shape, start, stop in bucket.entries
    ]
    return client.pickled({"flattened_tensor": data, "metadata": entries})


def _input_logprobs(post: client.Post, **body: Any) -> Any:
    no_output = {"max_new_tokens": 0, "temperature": 0}
    reply = post("/generate", return_logprob=True, sampling_params=no_output, **body)
    return reply["meta_info"]["input_token_logprobs"]
