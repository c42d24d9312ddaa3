"""Memory arithmetic: how many tokens to train on, and responses to sample, at a time."""

from burnish.model.policy import Policy

_SLOTS = {"cpu": 64, "mps": 64, "cuda": 512}
_TOKENS = {"cpu": (512, 2048), "mps": (512, 4096), "cuda": (512, 16384)}
# On a CPU, products reach their peak at a few hundred rows, and more only costs memory.
_CPU_ACTIVATION_BYTES = 6 * 10**8
# What remains of the spare memory is for the head's chunks, temporaries and fragmentation.
_USABLE_SHARE = 0.5


def auto_micro_batch_tokens(policy: Policy, checkpointing: bool) -> int:
    budget = _spare_bytes(policy)
    if policy.hardware.device.type == "cpu":
        budget = min(budget, _CPU_ACTIVATION_BYTES)
    fewest, most = _TOKENS[policy.hardware.device.type]
    return min(max(budget // _activation_bytes(policy, checkpointing), fewest), most)


def auto_slots(policy: Policy, longest: int) -> int:
    layers, _, _, key_width = _shape(policy)
    cache_bytes = longest * layers * 2 * key_width * policy.hardware.dtype.itemsize
    return min(max(_spare_bytes(policy) // cache_bytes, 1), _SLOTS[policy.hardware.device.type])


def _spare_bytes(policy: Policy) -> int:
    """A share of the memory that weights, gradients and optimizer state leave free."""
    state = 16 if policy.hardware.precision in ("bf16", "fp16") else 12
    used = sum(p.nbytes + state * p.numel() * p.requires_grad for p in policy.parameters())
    return max(0, int((policy.hardware.memory_bytes - used) * _USABLE_SHARE))


def _activation_bytes(policy: Policy, checkpointing: bool) -> int:
    """What one token leaves behind for the backward pass."""
    layers, width, inner, _ = _shape(policy)
    size = policy.hardware.dtype.itemsize
    fused = policy.hardware.products.native is not None
    per_layer = (7 * width + 3 * inner if fused else 10 * width + 4 * inner) * size
    return layers * width * size + 2 * per_layer if checkpointing else layers * per_layer


def _shape(policy: Policy) -> tuple[int, int, int, int]:
    """Layers, hidden width, feed-forward width, and the width of a token's keys."""
    config, width = policy.config, policy.width
    heads = getattr(config, "num_attention_heads", None) or 1
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return getattr(config, "num_hidden_layers", 1), width, inner, key_heads * policy.head_dim
