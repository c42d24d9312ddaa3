"""Choose compiled norms, rotary positions, gates and residual adds, by kind of layer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from burnish.models.attention import AttentionOptions
from burnish.models.fused.fusion import Fusion
from burnish.models.fused.kinds import (
    NormForm,
    is_gated_mlp,
    names_read,
    norm,
    norm_form,
    stock_forward,
)
from burnish.models.fused.layers import Forward, attention, decoder_layer, gated_mlp

_DECODER_LAYER = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj", "head_dim", "apply_rotary_pos_emb"}
_HEAD_NORMS = ("q_norm", "k_norm")
_ALSO_IN_ATTENTION = {
    *("shape", "size", "view", "transpose", "reshape", "contiguous", "getattr"),
    *("update", "layer_idx"),  # transformers' own cache.
    *("ALL_ATTENTION_FUNCTIONS", "get_interface", "config", "_attn_implementation"),
    *("eager_attention_forward", "training", "attention_dropout"),
    *("scaling", "sliding_window", "attn_logit_softcapping", "sinks"),  # `AttentionOptions`.
    *_HEAD_NORMS,
}
_ATTENTION_TOLERANCE = 0.03


class CompiledLayers:
    """One model's fusions, which all of its layers share."""

    def __init__(self, options: Mapping[nn.Module, AttentionOptions], trains: bool) -> None:
        """`options` are those of each attention module."""
        self._options = options
        self._head_norms: list[Any] = []  # These are part of the rotation, and not compiled alone.
        self._norm = Fusion("fused norms", norm, trains)
        self._gated_norm = Fusion("fused gated norms", norm, trains)
        self._add_norm = Fusion("fused residual adds", _add_norm, trains)
        self._gate = Fusion("the fused gate", _gate, trains)
        self._rotate = Fusion("fused rotary positions", _rotate, trains, linear=True)
        self._norm_rotate = Fusion("fused rotary positions", _norm_rotate, trains)

    def forward_for(self, module: Any) -> Forward | None:
        names = names_read(module)
        if module not in self._head_norms and (form := norm_form(module)):
            return partial(self._normalize, module, form)
        if is_gated_mlp(module):
            return partial(gated_mlp, module, partial(self._apply_gate, module.act_fn))
        if names == _DECODER_LAYER and (form := norm_form(module.post_attention_layernorm)):
            add_norm = partial(self._add_and_normalize, module.post_attention_layernorm, form)
            return partial(decoder_layer, module, add_norm)
        if module in self._options and {*names} - _ALSO_IN_ATTENTION == _ATTENTION:
            norms = [getattr(module, name, None) for name in _HEAD_NORMS if name in names]
            forms = tuple(norm_form(layer, module.head_dim) for layer in norms)
            if len(forms) != 1 and all(forms):
                self._head_norms += norms
                rope = stock_forward(module).__globals__["apply_rotary_pos_emb"]
                rotary = partial(self._rotary, rope, norms, forms)
                fused = partial(attention, module, self._options[module], rotary)
                return partial(_choose_attention, module, fused)
        return None

    def _normalize(
        self, module: Any, form: NormForm, x: Tensor, gate: Tensor | None = None
    ) -> Tensor:
        if gate is None:
            form, states, fusion = form._replace(gate=None), [x], self._norm
        else:
            states, fusion = [x, gate], self._gated_norm
        rows = [tensor.flatten(0, -2) for tensor in states]
        return fusion(rows, [module.weight], form=form)[0].view(x.shape)

    def _add_and_normalize(
        self, module: Any, form: NormForm, residual: Tensor, x: Tensor
    ) -> tuple[Tensor, Tensor]:
        states = residual.flatten(0, -2), x.flatten(0, -2)
        total, normalized = self._add_norm(states, [module.weight], form=form)
        return total.view(x.shape), normalized.view(x.shape)

    def _apply_gate(self, activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
        states = gate.flatten(0, -2), up.flatten(0, -2)
        return self._gate(states, activation=activation)[0].view(gate.shape)

    def _rotary(
        self, rope: Any, norms: list[Any], forms: tuple[Any, ...], *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        query, key, *angles = (tensor.squeeze(0) for tensor in tensors)
        if norms:
            others = [*angles, *(layer.weight for layer in norms)]
            query, key = self._norm_rotate([query, key], others, rope=rope, forms=forms)
        else:
            query, key = self._rotate([query, key], angles, rope=rope)
        return query[None], key[None]


def _choose_attention(
    module: Any, fused: Forward, hidden_states: Tensor, position_embeddings: Any, **kwargs: Any
) -> Any:
    """Be the first call, which keeps the fused `forward` if it has the stock queries and keys.

    A layer that skips its rotation may read the same names as one that does not.
    """
    stock = partial(type(module).forward, module)

    def operands(forward: Forward) -> Tensor:
        def attend(layer: nn.Module, query: Tensor, key: Tensor, *_: Any) -> Tensor:
            seen.append(torch.cat([query, key], 1).float())
            return query.transpose(1, 2)

        # A quarter turn more shows in every channel, where a probe's few positions barely do.
        seen: list[Tensor] = []
        cos, sin = position_embeddings
        forward(hidden_states, position_embeddings=(-sin, cos), **kwargs | {"attend": attend})
        return seen[0]

    module.forward = stock
    if position_embeddings is not None:
        expected = operands(stock)
        if (operands(fused) - expected).norm() <= _ATTENTION_TOLERANCE * expected.norm():
            module.forward = fused
    return module.forward(hidden_states, position_embeddings=position_embeddings, **kwargs)


def _add_norm(residual: Tensor, x: Tensor, weight: Tensor, form: NormForm) -> tuple[Tensor, ...]:
    total = residual + x
    return total, *norm(total, weight, form=form)


def _gate(gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> tuple[Tensor]:
    return (activation(gate) * up,)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rope: Any) -> tuple[Tensor, ...]:
    """Apply the model's own function, which takes [batch, heads, tokens, dim]."""
    rotated = rope(query.transpose(0, 1)[None], key.transpose(0, 1)[None], cos[None], sin[None])
    return tuple(states[0].transpose(0, 1).contiguous() for states in rotated)


def _norm_rotate(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    rope: Any,
    forms: tuple[NormForm, NormForm],
) -> tuple[Tensor, ...]:
    (query,) = norm(query, query_weight, form=forms[0])
    (key,) = norm(key, key_weight, form=forms[1])
    return _rotate(query, key, cos, sin, rope)
