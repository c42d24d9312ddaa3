"""Place inference servers on GPUs, and predict what each of those GPUs holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from burnish.config.engine import EngineConfig
from burnish.models import ModelSpec
from burnish.models.memory import MemoryEstimate
from burnish.runs.plan.target import USUAL_GPUS
from burnish.sampling.remote.buckets import BUCKET_BYTES
from burnish.sampling.remote.checks import EngineSpec
from burnish.sampling.remote.launch import FRACTION_ALONE, FRACTION_BESIDE_TRAINING

# None of these was measured. A server's context, CUDA graphs and NCCL buffers outlast its sleep.
SERVER_RUNTIME_BYTES, _SENDER_BYTES = 2 * 2**30, 2**30
_PREFILL_TOKENS = 8192  # A server keeps room to read this many at a time.
_SAVING_FLAGS = ("quant", "offload", "batched", "kv-cache")  # Parts of the flags' names.
_QUANTIZED_BLOCK, _INNER_WIDTHS = 128, ("intermediate_size", "moe_intermediate_size")


def placements(
    asked: EngineConfig, model: ModelSpec, per_node: int, gpus: int
) -> Iterator[dict[str, Any]]:
    """Yield the settings that put servers on a node of so many GPUs, of which some train."""
    pools: list[list[int]] = [[] if asked.devices == "auto" else asked.devices]
    if asked.devices == "auto" and gpus > per_node:
        pools.append([*range(per_node, gpus)])
    sizes = tensor_parallel_sizes(model) if asked.tensor_parallel == "auto" else None
    is_first = True
    for pool, size in product(pools, sizes or [asked.gpus_per_replica]):
        room = len(pool) or max(per_node, len(asked.gpus))
        replicas = room // size if asked.replicas == "auto" else asked.replicas
        needed = replicas * size
        if 0 < needed <= room and (asked.devices != pool or len(pool) in (0, needed)):
            is_first = False
            yield {"replicas": replicas, "tensor_parallel": size, "devices": pool[:needed]}
    if is_first:  # The given devices imply a size that would not have been chosen.
        yield {"replicas": asked.replica_count, "tensor_parallel": asked.gpus_per_replica}


def tensor_parallel_sizes(model: ModelSpec) -> list[int]:
    """Return the powers of two that divide the widths. Key heads are split or repeated."""
    config = model.config.get_text_config()
    # A server loads an adapter's base as it is stored, and cannot cut its blocks.
    stored = model.stored_format if model.settings.lora else None
    if stored and stored.startswith("bitsandbytes"):
        return [1]
    block = _QUANTIZED_BLOCK if stored in ("fp8", "int4", "torchao") else 1
    widths = [w for name in _INNER_WIDTHS if isinstance(w := getattr(config, name, None), int)]
    heads = getattr(config, "num_attention_heads", None) or 1
    keys = getattr(config, "num_key_value_heads", None) or heads
    sizes = (1 << n for n in range(1, USUAL_GPUS.bit_length()))
    sizes = (n for n in sizes if heads % n == 0 and 0 in (keys % n, n % keys))
    return [1, *(n for n in sizes if not any(width % (n * block) for width in widths))]


@dataclass(frozen=True)
class Servers:
    """The servers of one layout. Sizes are for each of their GPUs."""

    spec: EngineSpec
    model: MemoryEstimate
    device_bytes: int
    responses: int
    """The responses that are wanted at a time, over all replicas."""
    spare_gpus: int = 0
    """A target's GPUs that do not train, which running servers are taken to fill."""

    @property
    def replicas(self) -> int:
        return len(self.spec.config.url) or self.spec.config.replica_count

    @cached_property
    def size(self) -> int:
        """The tensor-parallel size. That of running servers can only be guessed."""
        if not self.spec.config.url or self.model.hardware.device.type != "cuda":
            return self.spec.config.gpus_per_replica
        sizes = tensor_parallel_sizes(self.spec.model)
        least = next(
            (n for n in sizes if self.model.weights / n < self.device_bytes / 2), sizes[-1]
        )
        return max((n for n in sizes if n * self.replicas <= self.spare_gpus), default=least)

    @property
    def weights(self) -> int:
        return self.model.weights // self.size

    def cache_bytes(self, tokens: int, sequences: int) -> int:
        """GPUs beyond the number of key heads repeat the cache, as all do in latent attention."""
        shape, config = self.model.shape, self.spec.model.config.get_text_config()
        heads = shape.key_width * shape.heads // shape.query_width
        parts = 1 if getattr(config, "kv_lora_rank", None) else min(self.size, max(1, heads))
        return self.model.cache_bytes(tokens, sequences) // parts

    def busy_slots(self, slots: int) -> int:
        return min(slots, math.ceil(self.responses / self.replicas))

    def choose_share(self, slots: int, room: float) -> float:
        """Return the fraction that each takes, where training leaves so many bytes."""
        if (asked := self.spec.config.memory_share) != "auto":
            return asked
        if not self.spec.shares_gpus:
            return FRACTION_ALONE
        fixed, sequence = self._fixed_bytes(slots), self.cache_bytes(self.spec.context, 1)
        wanted = (fixed + self.busy_slots(slots) * sequence) / self.device_bytes
        wanted = min(FRACTION_ALONE, max(wanted, FRACTION_BESIDE_TRAINING))
        percent = min(math.ceil(100 * wanted), math.floor(100 * room / self.device_bytes))
        return min(99, max(percent, math.ceil(100 * (fixed + sequence) / self.device_bytes))) / 100

    def parts(self, slots: int, share: float) -> dict[str, int]:
        """A server fills its share with the cache."""
        return {
            "runtime": SERVER_RUNTIME_BYTES,
            "weights": self.weights,
            "activations": self._activation_bytes(slots),
            "cache": max(0, int(share * self.device_bytes) - self._fixed_bytes(slots)),
        }

    def shortage(self, slots: int, share: float) -> int:
        """Return the bytes without which a server does not start, if its share is less."""
        config, needed = self.spec.config, self.weights + self.cache_bytes(self.spec.context, 1)
        if config.name == "vllm":  # SGLang's share is only for its weights and its cache.
            needed += self._activation_bytes(slots)
        may_be_smaller = any(part in word for word in config.args for part in _SAVING_FLAGS)
        is_short = config.starts_servers and needed > share * self.device_bytes
        return needed if is_short and not may_be_smaller else 0

    @property
    def bucket_bytes(self) -> int:
        shape = self.model.shape
        return max(BUCKET_BYTES, shape.largest * self.model.hardware.dtype.itemsize)

    @property
    def sync_bytes(self) -> int:
        """A training GPU's buffers: two buckets and a gathered tensor, and a server's own two."""
        extra = {"ipc": 2 * self.bucket_bytes, "nccl": 0}.get(self.spec.sync)
        return 0 if extra is None else 3 * self.bucket_bytes + extra

    @property
    def sender_bytes(self) -> int:
        """Rank 0 broadcasts from a process of its own, which lasts for the run."""
        return _SENDER_BYTES * (self.spec.sync == "nccl")

    def _fixed_bytes(self, slots: int) -> int:
        return SERVER_RUNTIME_BYTES + self.weights + self._activation_bytes(slots)

    def _activation_bytes(self, slots: int) -> int:
        shape, itemsize = self.model.shape, self.model.hardware.dtype.itemsize
        layer = (4 + shape.experts_per_token) * shape.width + 3 * shape.inner // self.size
        logits = 2 * 4 * slots * shape.head
        return _PREFILL_TOKENS * layer * itemsize + logits
