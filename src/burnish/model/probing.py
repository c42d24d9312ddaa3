"""Check a loaded model against its own stock forward pass, before relying on our shortcuts."""

import logging

import torch
from torch import Tensor, nn

from burnish.batch import PrefixTree
from burnish.errors import InputError, first_line
from burnish.model.attention import IMPLEMENTATION, Options, TreeAttention
from burnish.model.policy import Policy

log = logging.getLogger(__name__)

_SEQUENCES = ((5, 11, 7, 13, 4), (5, 11, 9, 3, 12, 6), (8, 10, 4))
_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}


@torch.no_grad()
def enable_packing(policy: Policy) -> None:
    """Switch the model to our attention if that reproduces it; otherwise leave it as it is."""
    sequences = [tuple(t % policy.vocabulary_size for t in tokens) for tokens in _SEQUENCES]
    alone = PrefixTree.of(sequences, share=False)
    hidden = policy.read(alone)
    tokens = torch.tensor([sequences[0]], device=hidden.device)
    stock_logits = policy.stock(tokens, use_cache=False).logits[0]
    if _differ(policy.logits(hidden[alone.paths[0]]), stock_logits, hidden.dtype):
        raise InputError(
            f"model.name: {policy.config.model_type} models transform their logits in a way "
            "that Burnish does not know, so it would train them wrongly. Choose another model."
        )
    own_attention = policy.stock.config._attn_implementation
    expected = torch.cat([hidden[path] for path in alone.paths])
    if obstacle := _structural_obstacle(policy) or _try_packing(policy, sequences, expected):
        policy.packs = False
        policy.stock.set_attn_implementation(own_attention)
        log.warning(
            "This %s model runs one sequence at a time, which is much slower: %s.",
            policy.config.model_type,
            obstacle,
        )


def _structural_obstacle(policy: Policy) -> str | None:
    layer_types = set(getattr(policy.config, "layer_types", None) or ())
    if getattr(policy.stock, "_is_stateful", False) or layer_types - _PACKABLE_LAYERS:
        return "it has layers other than full or sliding-window attention"
    if not getattr(policy.stock, "_supports_attention_backend", False):
        return "it does not use transformers' attention interface"
    return None


def _try_packing(policy: Policy, sequences: list[tuple[int, ...]], expected: Tensor) -> str | None:
    tree = PrefixTree.of(sequences)
    attention = TreeAttention(tree, policy.hardware)
    windows: dict[nn.Module, int | None] = {}

    def attend(
        layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        if layer in windows:
            raise NotImplementedError("it runs an attention layer more than once")
        windows[layer] = options.window
        return attention(layer, query, key, value, options)

    policy.packs = True
    policy.stock.set_attn_implementation(IMPLEMENTATION)
    try:
        hidden = policy.read(tree, attend)
    except (NotImplementedError, TypeError) as error:
        return first_line(error)
    if _has_window(policy) and not any(windows.values()):
        return "its sliding window exists only in its own masks"
    if _differ(torch.cat([hidden[path] for path in tree.paths]), expected, hidden.dtype):
        return "packed sequences did not reproduce its own results"
    return None


def _has_window(policy: Policy) -> bool:
    config = policy.config
    if layer_types := getattr(config, "layer_types", None):
        return "sliding_attention" in layer_types
    # Converted checkpoints often carry a stray key that their architecture never reads.
    return hasattr(type(config), "sliding_window") and bool(config.sliding_window)


def _differ(ours: Tensor, stock: Tensor, dtype: torch.dtype) -> bool:
    tolerance = 1e-3 if dtype.itemsize >= 4 else 0.1
    return bool((ours.float() - stock.float()).norm() > tolerance * stock.float().norm())
