"""Open a pool of servers: connect to running ones, or start replicas on their GPUs."""

import logging
import os
import re
import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from burnish.config.engine import EngineConfig
from burnish.models import Hardware, ModelSpec
from burnish.models.files.location import Location, stored_dtype
from burnish.models.hf_config import context_length
from burnish.sampling.protocol import SamplingParams
from burnish.sampling.remote import CLIENTS
from burnish.sampling.remote.client import LaunchSpec, WeightSnapshot
from burnish.sampling.remote.pool import ReplicaPool
from burnish.sampling.remote.process import ServerProcess
from burnish.sampling.remote.replica import Replica, ReplicaLimits
from burnish.utils.errors import InputError, report_write_errors

log = logging.getLogger(__name__)

FRACTION_ALONE, FRACTION_BESIDE_TRAINING = 0.85, 0.4
_SPARE_POSITIONS = 8  # SGLang keeps a few positions of its context for itself.
_OPEN_FILES = 2**16
_EXCLUDES_ROUTING = re.compile(
    r"(-pp|-dcp|-pcp|--(pipeline|decode.context|prefill.context).parallel.size"
    r"|--kv.(transfer.config|offloading.size))( (?!1 )|\.)"
)


def open_pool(
    engine: EngineConfig,
    source: ModelSpec,
    hardware: Hardware,
    closing: ExitStack,
    *,
    owner: str,
    slots: int,
    longest: int,
    log_dir: Path,
    weights: WeightSnapshot | None = None,
    sampling: SamplingParams | None = None,
    context: int | None = None,
    sleeps: bool = False,
    shares_gpus: bool = False,
    returns_routing: bool = False,
    takes_images: bool = False,
) -> ReplicaPool:
    """Return a connected pool whose servers all take sequences of `longest` tokens.

    Without `engine.url`, servers are started, with room for `context` tokens if that is given.
    `weights` is the first snapshot of a model in training, and `sampling` decides which
    log-probabilities they report. `closing` stops the servers, or hands them back to the user.
    """
    _raise_open_file_limit()
    lora = source.settings.lora if weights or source.adapter else None
    full_weights = str(weights.folder) if weights and not weights.is_adapter else None
    takes_images = takes_images or bool(weights and source.expects_images)
    spec = LaunchSpec(
        model=full_weights or source.base.name,
        revision=None if full_weights else source.base.commit,
        tokenizer=str(weights.folder) if weights else source.base.name,
        dtype=str(hardware.dtype).removeprefix("torch."),
        context=context_for(context or longest, context_length(source.config)),
        slots=slots,
        tensor_parallel=engine.gpus_per_replica,
        memory_share=memory_share(engine, hardware.device.type, shares_gpus),
        lora_rank=lora.rank if lora else None,
        sleeps=sleeps,
        trust_remote_code=source.settings.trust_remote_code,
        sampling=sampling or SamplingParams(max_new_tokens=1),
        returns_routing=returns_routing and _can_return_routing(engine, source.config),
        processor=source.settings.processor if takes_images else None,
        route=weights.route if weights and weights.is_streamed else "disk",
    )
    servers = engine.url or start_replicas(engine, spec, log_dir, closing)
    limits = ReplicaLimits(slots=slots, timeout=engine.timeout, max_wait=engine.max_wait)
    client = CLIENTS[engine.name]
    pool = ReplicaPool([Replica(client, server, limits, engine.api_key_env) for server in servers])
    closing.callback(pool.close)
    pool.connect()
    if engine.url:
        closing.callback(pool.leave, owner, sleeps)
    for replica in pool.replicas:
        if replica.context and replica.context < longest:
            sequence, remedy = "a prompt and its response", "lower max_new_tokens"
            if weights:
                sequence = "an episode"
                remedy = f"set train.max_length to {replica.context} or less"
            raise InputError(
                f"engine: {replica.name} reads at most {replica.context} tokens, but {sequence} "
                f"may have {longest}. Start it with a longer context, or {remedy}."
            )
    return pool


def start_replicas(
    engine: EngineConfig, spec: LaunchSpec, log_dir: Path, closing: ExitStack
) -> list[ServerProcess]:
    client = CLIENTS[engine.name]
    if (program := find_program(engine)) is None:
        raise InputError(
            f"engine.command: there is no program {engine.command or engine.name}. Give the path "
            f"of bin/{engine.name} in its own environment, or a running server as engine.url."
        )
    if engine.name == "sglang" and "--config" in engine.args:
        raise InputError("engine.args: SGLang's one --config holds its key. Give flags instead.")
    if spec.route == "ipc" and client.ipc_env:
        log.info(
            "To take weights by CUDA IPC, %s accepts pickled data, on sockets that no other user "
            "can open. engine.sync=disk avoids that.",
            engine.name,
        )
    servers: list[ServerProcess] = []
    closing.callback(_stop, servers)
    for index in range(engine.replica_count):
        path = log_dir / f"engine-{index}.log"
        log.info("Starting %s. Its log is %s.", engine.name, path)
        fraction = spec.memory_share
        env = device_variables(engine, index) if fraction else {}
        env |= client.ipc_env if spec.route == "ipc" else {}
        if fraction and client.fraction_is_of_free_memory:
            fraction = _fraction_of_free_memory(fraction, replica_gpus(engine, index))
        command = [program, *client.arguments(replace(spec, memory_share=fraction)), *engine.args]
        with report_write_errors(path):
            servers.append(ServerProcess(client, command, env, path))
    return servers


def memory_share(engine: EngineConfig, device: str, beside_training: bool) -> float | None:
    default = FRACTION_BESIDE_TRAINING if beside_training else FRACTION_ALONE
    fraction = default if engine.memory_share == "auto" else engine.memory_share
    return fraction if device == "cuda" else None


def needs_rounding(base: Location, dtype: torch.dtype) -> bool:
    """Return whether a server in that dtype would load other values than the trained ones."""
    return base.rounding not in (None, dtype) and base.rounding != stored_dtype(base)


def context_for(longest: int, limit: int | None) -> int:
    context = longest + _SPARE_POSITIONS
    return min(context, limit or context)


def find_program(engine: EngineConfig) -> str | None:
    found = shutil.which(os.path.expanduser(engine.command or engine.name))
    return found and os.path.abspath(found)


def device_variables(engine: EngineConfig, replica: int) -> dict[str, str]:
    gpus, visible = replica_gpus(engine, replica), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(n) for n in range(max(gpus) + 1)]
    if max(gpus) >= len(names):
        raise InputError(f"engine.devices: GPU {max(gpus)} is not visible. Ask for fewer.")
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[index] for index in gpus)}


def _can_return_routing(engine: EngineConfig, config: Any) -> bool:
    """vLLM keeps it beside a full-attention layer's cache, and without one it does not start.

    Nor does it with a cache that is spread over several processes or machines.
    """
    text = config.get_text_config()
    if kinds := getattr(text, "layer_types", None):
        has_window = "sliding_attention" in kinds and "full_attention" not in kinds
    else:
        has_window = bool(getattr(text, "sliding_window", None))
    arguments = "".join(f"{argument.replace('=', ' ')} " for argument in engine.args)
    return not has_window and not _EXCLUDES_ROUTING.search(arguments)


def replica_gpus(engine: EngineConfig, replica: int) -> list[int]:
    size = engine.gpus_per_replica
    return engine.gpus[replica * size : (replica + 1) * size]


def _fraction_of_free_memory(fraction: float, gpus: list[int]) -> float:
    """Convert a fraction of the whole GPU. A server goes by its GPU with the least free memory."""
    free, total = min(torch.cuda.mem_get_info(gpu) for gpu in gpus)
    if fraction * total >= free:
        raise InputError(
            f"engine.memory_share: a server is to take {fraction:g} of its GPU, but only "
            f"{free / total:.2f} is free. Lower it, or give the servers other engine.devices."
        )
    return fraction * total / free


def _raise_open_file_limit() -> None:
    """Allow a connection for each slot of each replica, beyond the usual limit of 1,024."""
    import resource  # Windows has none, and every run imports this module.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _stop(servers: list[ServerProcess]) -> None:
    for server in servers:
        server.ask_to_stop()
    for server in servers:
        server.wait()
