"""Estimate what a process holds at its peak. docs/memory.md gives the estimate's accuracy."""

from dataclasses import dataclass
from functools import cached_property

from burnish.models.attention.dense import TILE_TOKENS
from burnish.models.cpu_kernels.decode import skinny_gemm_target
from burnish.models.hardware import Hardware
from burnish.models.matmul import WIDENED_ELEMENTS
from burnish.models.policy import CHUNK_LOGITS
from burnish.models.shape import ModelShape
from burnish.models.sharding import DTYPE_BYTES, ShardingPlan, WeightGroup
from burnish.models.tiling import FEED_FORWARD_TILE
from burnish.models.vision.encoder import FEATURE_CACHE_BYTES

_MXFP4_BYTES = 4.25 / 8
# Python with torch and transformers, a tokenizer and compiled kernels; or a GPU's context.
RUNTIME_BYTES = {"cpu": 700 * 10**6, "mps": 700 * 10**6, "cuda": 800 * 10**6}
# Freed blocks are kept for reuse, and later tensors do not fill them exactly. Decoding nf4 leaves
# such a block in every layer.
_FRAGMENTATION = {"none": 1.25, "mxfp4": 1.25, "nf4": 1.5}
_CUDA_FRAGMENTATION = 1.1  # Its expandable segments leave few holes.
# Offloading keeps this many states on the device: two buffers, the embeddings, and the head's
# input and gradient.
_STATES_WHILE_OFFLOADING = 5
# Stage 1 sends widened gradients in buckets of this many values, whatever it is told.
_UNBUCKETED = 5 * 10**8
_SPARE_STATES = 16
ZERO_BUCKET = 25 * 10**6  # DeepSpeed sends this many values at a time. Its default takes GBs.


@dataclass(frozen=True)
class Workload:
    tokens: int  # The largest micro-batch has this many.
    longest: int  # The longest sequence has this many tokens.
    checkpointing: bool
    slots: int = 0  # This many responses are sampled at a time.
    cached_tokens: int = 0  # The sampler's KV cache holds this many.
    tiled: bool = False  # Feed-forward blocks are recomputed in tiles.
    offloaded: bool = False  # The checkpointed layers' inputs are on the host.


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that one rank needs for a model."""

    shape: ModelShape
    hardware: Hardware
    quantization: str
    image_fraction: float = 1.0  # Up to this fraction of a micro-batch may be image tokens.
    sharding: ShardingPlan = ShardingPlan()  # noqa: RUF009 (it is frozen)
    moment_bytes: float = 8  # The optimizer's mean for a trained weight, besides any master.

    @property
    def _itemsize(self) -> int:
        return self.hardware.dtype.itemsize

    @property
    def _on_cuda(self) -> bool:
        return self.hardware.device.type == "cuda"

    @property
    def _operand_itemsize(self) -> int:
        return 4 if self.hardware.matmul.widen else self._itemsize

    @cached_property
    def groups(self) -> list[WeightGroup]:
        experts = self._packed_experts
        return self.sharding.groups(self.shape, self._packed_params - experts, experts)

    @property
    def _sharded(self) -> list[WeightGroup]:
        return [group for group in self.groups if group.gathering != "never"]

    def parts(self, work: Workload) -> dict[str, int]:
        """Return the bytes for each use. `peak_bytes` knows which are held together."""
        slack = _CUDA_FRAGMENTATION if self._on_cuda else _FRAGMENTATION[self.quantization]
        weights, gradients, optimizer = map(sum, zip(*map(self._state, self.groups), strict=True))
        gathered, reducing = self._gathered_bytes, self._reducing_bytes
        # The largest exchanges come at the ends of a pass, when there are no activations.
        exchanging = self._exchange_bytes - gathered - reducing
        loading = self._mapped_bytes - gathered - reducing - round(gradients + optimizer)
        is_mapped = self._sharded or self.sharding.shard_degree > 1
        parts = {
            "runtime": RUNTIME_BYTES[self.hardware.device.type],
            "weights": round(weights) + self._packed_bytes + gathered + self._feature_cache_bytes,
            "gradients": round(gradients) + reducing,
            "optimizer": round(optimizer),
            "activations": max(int(slack * self._activation_bytes(work)), exchanging),
            "cache": self._sampling_bytes(work),
            "loading": max(0, loading) if is_mapped else self._loading_bytes,
            "host": self._pinned_bytes(work),
        }
        if work.slots and (kept := self._sampler_bytes + self._graph_bytes):
            parts["sampler"] = kept
        return parts | self._zero_parts() if self.sharding.settings.zero_stage else parts

    def offloaded(self, parts: dict[str, int]) -> int:
        """Return the bytes of weights and optimizer state that are offloaded while sampling."""
        settings = self.sharding.settings
        weights = parts["weights"] - self._feature_cache_bytes - self._gathered_bytes
        if self.sharding.whole_frozen:  # The sampler reads all but the shards.
            weights = round(sum(self._state(group)[0] for group in self._sharded))
        # Only unsharded weights have a gradient buffer that can be offloaded.
        buffer = 0 if settings.zero_stage else 4 * self.groups[-1].trained
        sizes = {"weights": weights, "optimizer": parts["optimizer"] + buffer}
        return sum(sizes.get(part, 0) for part in {*settings.offloaded})

    @property
    def passing_bytes(self) -> int:
        """Return the bytes of `weights` and `gradients` that are free between steps."""
        if self.sharding.settings.zero_stage:
            return 0
        gradients = sum(self._state(group)[1] for group in self._sharded)
        return self._gathered_bytes + self._reducing_bytes + round(gradients)

    @property
    def reference_bytes(self) -> int:
        """Return the bytes of this rank's copy of the trained weights."""
        sharded = sum(group.trained // group.shards.size for group in self._sharded)
        return (sharded + self.groups[-1].trained) * self._itemsize

    def _state(self, group: WeightGroup) -> tuple[float, float, float]:
        """Return the bytes of the weights, gradients and optimizer state that stay on the rank."""
        if group.gathering == "never":
            updated = self.moment_bytes + 4 * self.hardware.has_master_weights
            state = updated * group.trained / group.shards.size
            return group.count * self._itemsize, 4 * group.trained, state
        # Trained shards are fp32, and so their own masters.
        fraction = (
            self._local_fraction(self.sharding.settings.cpu_offload is True) / group.shards.size
        )
        trained, frozen = fraction * group.trained, fraction * group.frozen
        return 4 * trained + frozen * self._itemsize, 4 * trained, self.moment_bytes * trained

    def _zero_parts(self) -> dict[str, int]:
        settings, degree = self.sharding.settings, self.sharding.shard_degree
        trained = self.shape.trainable
        fraction = self._local_fraction(settings.adam_offload) / degree
        summed = DTYPE_BYTES[settings.accumulate_dtype]
        sending = (1 + settings.overlap) * ZERO_BUCKET * (self._itemsize + 4)
        masters = 0 if settings.stage == 3 and self._itemsize == 4 else 4  # Also in bf16-pure.
        # The optimizer is handed its shard once more, flat and in fp32.
        gradients = trained * ((1 if settings.stage == 1 else fraction) * summed + 4 * fraction)
        if self._itemsize < summed and settings.stage == 2 and not fraction:
            gradients += summed * trained / degree  # They stay on the GPU.
        elif self._itemsize < summed and settings.stage == 1 and fraction:
            sending += summed * min(trained, _UNBUCKETED)
        outer, layers = self.shape.outer * (not self.shape.adapter), self.shape.layers
        reducing = (outer + (trained - outer) // layers) * (self._itemsize + 4)
        parts = {
            "gradients": int(gradients + reducing + sending),
            "optimizer": int((self.moment_bytes + masters) * fraction * trained),
            "loading": self._mapped_bytes,
        }
        if settings.stage < 3:
            return parts
        copies = 1 / degree + (settings.secondary_size > 1) / settings.secondary_size
        sharded, whole = self.groups
        weights = int((copies * sharded.count + whole.count) * self._itemsize)
        return parts | {"weights": weights + self._gathered_bytes + self._feature_cache_bytes}

    def _local_fraction(self, offloaded: bool) -> int:
        return 0 if offloaded and self._on_cuda else 1

    @property
    def _gathered_bytes(self) -> int:
        """The embeddings stay gathered through a pass, and the next layer is prefetched."""
        return self._itemsize * sum(
            group.outer + 2 * group.per_layer if group.gathering == "layer" else group.count
            for group in self._sharded
        )

    @property
    def _reducing_bytes(self) -> int:
        """Return the bytes of the unsharded gradients that are held beside the activations."""
        shape, layers, kept = self.shape, 0, 0
        for group in self._sharded:
            outer = 0 if shape.adapter else group.outer
            layers += self._reduction_bytes((group.trained - outer) // group.layers, group)
            kept += group.trained * self._reduced_itemsize * (group.gathering == "update")
        has_head = not shape.adapter and any(group.outer for group in self._sharded)
        head = shape.head * shape.width * has_head
        # The head's gradient is summed over chunks, and then waits for the embeddings'.
        return kept + head * self._itemsize + max(4 * head, layers)

    @property
    def _exchange_bytes(self) -> int:
        """Return the most that gathering or reducing the embeddings and the head takes."""
        whole, sizes = self.groups[-1], [0]
        if self.sharding.settings.zero_stage:
            return 0
        for group in self._sharded:
            # They arrive in one buffer, from which they are copied.
            sizes.append(int(group.outer * self._itemsize * (2 + 1 / group.shards.size)))
            sizes.append(self._reduction_bytes(group.outer * (not self.shape.adapter), group))
        if not self.shape.adapter and (self._sharded or whole.shards.size > 1):
            # Saving gathers one tensor at a time in the same way, and so does a sharded optimizer.
            stack = self.shape.expert_matrix * self.shape.expert_count
            sizes.append(2 * self.hardware.master_dtype.itemsize * max(self.shape.largest, stack))
        return max(sizes)

    def _reduction_bytes(self, count: int, group: WeightGroup) -> int:
        """Gradients are copied into one buffer. gloo reduces a further copy of that."""
        reduced, ranks = self._reduced_itemsize, group.shards.size
        result = reduced / ranks + reduced * (ranks > 1 and not self._on_cuda)
        return int(count * (reduced + max(self._itemsize, result)))

    @property
    def _reduced_itemsize(self) -> int:
        return DTYPE_BYTES[self.sharding.settings.reduce_dtype]

    @property
    def _sampler_bytes(self) -> int:
        """The local engine has a whole copy of the weights that the trainer's rank has parts of."""
        split = self.shape.experts * (self.sharding.expert_degree > 1)
        held = split // self.sharding.expert_degree
        return (sum(group.count for group in self._sharded) + split - held) * self._itemsize

    @property
    def _mapped_bytes(self) -> int:
        """A CPU holds the mapped files while it shards. Experts are read one stack at a time."""
        shape = self.shape
        stacks = 2 * shape.expert_matrix * shape.expert_count
        stored = (shape.parameters - shape.experts + stacks) * shape.stored_bytes
        return 0 if self._on_cuda else stored + 4 * shape.outer * (not shape.adapter)

    @property
    def _packed_params(self) -> int:
        return self._packed_experts + self.shape.nf4.linear * (self.quantization == "nf4")

    @property
    def _packed_experts(self) -> int:
        shape = self.shape
        return {"nf4": shape.nf4.experts, "mxfp4": shape.experts}.get(self.quantization, 0)

    @property
    def _all_packed_bytes(self) -> float:
        is_nf4 = self.quantization == "nf4"
        return self.shape.nf4.nbytes if is_nf4 else self._packed_experts * _MXFP4_BYTES

    @property
    def _packed_bytes(self) -> int:
        elsewhere = self._packed_experts * (1 - 1 / self.sharding.expert_degree)
        return int(self._all_packed_bytes * (1 - elsewhere / (self._packed_params or 1)))

    @property
    def weights(self) -> int:
        """Return the bytes of the whole model."""
        unpacked = self.shape.parameters - self._packed_params + self.shape.adapter
        return int(self._all_packed_bytes + unpacked * self._itemsize)

    @property
    def saved_model(self) -> int:
        return self.shape.trainable * self._itemsize

    @property
    def saved_checkpoint(self) -> int:
        state = self.moment_bytes + 4 * self.hardware.has_master_weights
        return self.saved_model + round(state * self.shape.trainable)

    def token_bytes(self, work: Workload) -> int:
        """Return the bytes that one token saves for the backward pass."""
        shape = self.shape
        layer = self._attention_bytes + (0 if work.tiled else self._feed_forward_bytes)
        tower = int(self.image_fraction * self._tower_bytes(work.checkpointing))
        if not work.checkpointing:
            return shape.layers * layer + tower
        states = min(shape.layers, _STATES_WHILE_OFFLOADING) if work.offloaded else shape.layers
        return states * shape.width * self._itemsize + int(self._recomputed_copies * layer) + tower

    def cache_bytes(self, tokens: int, states: int) -> int:
        """Return the bytes of so many tokens' keys and values, and sequences' recurrent states."""
        recurrent = self.shape.recurrent
        values = tokens * self.shape.cached_width + states * recurrent.kept_inputs
        return values * self._itemsize + 4 * states * recurrent.states

    @property
    def _recomputed_copies(self) -> float:
        """What is recomputed is held beside some gradients, and on a CPU leaves many holes."""
        return 1.5 if self._on_cuda else 4

    @property
    def _has_fused_layers(self) -> bool:
        return bool(self.hardware.matmul.native or self.hardware.compiles) and self.shape.fusable

    @property
    def _attention_bytes(self) -> int:
        """Return a token's bytes in the mean layer, outside its feed-forward block."""
        shape = self.shape
        # Unless they are fused, norms keep fp32 copies.
        with_experts = 4 if self.hardware.compiles else 6
        states = with_experts if shape.experts else 4 if self._has_fused_layers else 8
        attending = max(0, shape.layers - shape.recurrent.layers)
        attention = attending * (2 * shape.query_width + 2 * shape.key_width)
        attention = (attention + shape.recurrent.activations) // shape.layers
        dropped = shape.dropped * (self._itemsize + (1 if self._on_cuda else self._itemsize))
        # Their copies, with masks, take the place of the projections' own inputs.
        dropped = max(0, dropped - (2 * shape.width + shape.inner) * self._itemsize)
        return (states * shape.width + shape.other_norms + attention) * self._itemsize + dropped

    @property
    def _feed_forward_bytes(self) -> int:
        """Return a token's bytes inside one feed-forward block."""
        shape = self.shape
        if shape.experts:
            inner = (3 if self.hardware.compiles else 6) * shape.inner
            return (2 * shape.experts_per_token * shape.width + inner) * self._itemsize
        # Unless it is fused, the activation function keeps its intermediate results.
        states = 3 if self._has_fused_layers else 4 if shape.gated else 5
        return states * shape.inner * self._itemsize

    @property
    def _feature_cache_bytes(self) -> int:
        tower = self.shape.tower
        return FEATURE_CACHE_BYTES if tower and tower.frozen and self.image_fraction else 0

    @property
    def _tower_layer_bytes(self) -> int:
        """Return one layer's activation bytes for the patches that make one token."""
        if (tower := self.shape.tower) is None:
            return 0
        return tower.patches_per_token * (9 * tower.width + 3 * tower.inner) * self._itemsize

    def _tower_bytes(self, checkpointing: bool) -> int:
        """Return the bytes that one image token saves in the tower for the backward pass."""
        if (tower := self.shape.tower) is None or tower.frozen:
            return 0
        if checkpointing:
            return tower.layers * tower.patches_per_token * tower.width * self._itemsize
        return tower.layers * self._tower_layer_bytes

    def _activation_bytes(self, work: Workload) -> int:
        shape, device = self.shape, self.hardware.device.type
        # A chunk's logits and their gradient, and without the fused head a copy in fp32.
        logit_bytes = 2 * self._itemsize + (0 if self.hardware.compiles else 4)
        logits = min(work.tokens * shape.head, CHUNK_LOGITS[device]) * logit_bytes
        decoded = {"mxfp4": shape.expert_matrix, "nf4": shape.linear // shape.layers // 3}
        working = decoded.get(self.quantization, 0) * 2 * self._operand_itemsize
        if self.hardware.compiles and self._packed_experts:
            working = 2 * shape.experts // 3 // shape.layers * self._itemsize  # A whole projection.
        if self.hardware.precision == "bf16-pure":
            working += 4 * shape.largest  # Its fp32 copy, for the update.
        elif self.hardware.matmul.widen:
            working += 4 * min(shape.largest, WIDENED_ELEMENTS)
        has_kernel = self.hardware.matmul.native or self.hardware.compiles
        if not has_kernel and (shape.experts or device == "mps"):
            working += 3 * 4 * shape.heads * TILE_TOKENS * work.longest
        # Images are encoded one at a time, so only one layer is at work on one of them.
        working += int(self.image_fraction * work.longest) * self._tower_layer_bytes
        if work.tiled:
            tile = min(work.tokens, FEED_FORWARD_TILE[device])
            working += int(tile * self._recomputed_copies * self._feed_forward_bytes)
        return work.tokens * self.token_bytes(work) + logits + working

    def _pinned_bytes(self, work: Workload) -> int:
        """Return the host's bytes of offloaded inputs. Torch pins memory in powers of two."""
        if not work.offloaded:
            return 0
        state = work.tokens * self.shape.width * self._itemsize
        return self.shape.layers * (1 << (state - 1).bit_length())

    @property
    def _graph_bytes(self) -> int:
        """Return the bytes of the concatenated weights that a GPU's graphs keep for the run."""
        shape = self.shape
        if not self._on_cuda or shape.adapter or self.quantization == "nf4":
            return 0
        return (
            shape.layers * shape.width * (shape.query_width + 2 * shape.key_width) * self._itemsize
        )

    def _sampling_bytes(self, work: Workload) -> int:
        """Return the bytes of the KV cache, the sampler's prepacked weights and its logits."""
        if not work.slots:
            return 0
        shape = self.shape
        copies = 0 if self.quantization == "nf4" or self._on_cuda else shape.linear
        if skinny_gemm_target(self.hardware.matmul, self.hardware.dtype):
            copies = 0  # Its kernel reads the weights where they are.
        elif self.hardware.matmul.prepack:
            copies += shape.head * shape.width
        logits = 4 * 4 * work.slots * shape.head
        cache = self.cache_bytes(work.cached_tokens, cached_states(work.slots))
        return cache + copies * self._operand_itemsize + logits

    @property
    def _loading_bytes(self) -> int:
        """Return the extra bytes of loading, when a CPU copies weights out of a mapped file."""
        shape = self.shape
        if self._on_cuda:
            return 0
        if shape.stored_format or self._packed_experts:  # It is read one tensor at a time.
            stack = 0 if self.quantization == "mxfp4" else 2 * shape.experts // 3 // shape.layers
            if shape.stored_format == "mxfp4":
                return max(shape.largest, stack) * self._itemsize
            # Decoding gives fp32, and experts that are stored apart are stacked and then joined.
            return max(shape.largest, 2 * stack) * (
                4 if shape.stored_format else shape.stored_bytes
            )
        return shape.parameters * shape.stored_bytes if shape.adapter else 0


def cached_states(rows: int) -> int:
    """Return the most recurrent states that the sampler keeps: each row's own, and snapshots."""
    return 2 * rows + _SPARE_STATES


def peak_bytes(parts: dict[str, int]) -> int:
    """Return the device's peak. Training, sampling and loading take turns."""
    held = {name: size for name, size in parts.items() if name != "host"}
    sampling = held.pop("cache") - held.pop("offloaded", 0)
    return max(held.pop("activations"), sampling, held.pop("loading")) + sum(held.values())
