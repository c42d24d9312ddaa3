"""Run the experts that do not use transformers' interface for them, one expert at a time.

Each `forward` takes a function for each weight, and then the stock module's arguments.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Project = Callable[[int, Tensor], Tensor]
"""This multiplies rows by the matrix of the expert with that number."""


class Layout(NamedTuple):
    weights: tuple[str, ...]
    forward: Callable[..., Tensor]
    is_transposed: bool = False  # Its weights are [experts, inputs, outputs].


def layout_of(module: nn.Module) -> Layout | None:
    """Recognize such experts by the arguments that they take and the weights that they hold."""
    if not type(module).__name__.endswith("Experts"):
        return None
    _, *arguments = inspect.signature(type(module).forward).parameters
    layout = _LAYOUTS.get(tuple(arguments))
    return layout if layout and {*layout.weights} == module._parameters.keys() else None


def _sorted_rows(
    experts: Any, projects: Sequence[Project], inputs: Tensor, expert_size: Sequence[int]
) -> Tensor:
    """JetMoE has a module for each projection, and sorts the tokens by expert beforehand."""
    (project,) = projects
    groups = enumerate(inputs.split([*expert_size]))
    return torch.cat([project(expert, rows) for expert, rows in groups if len(rows)])


def _masked_copies(experts: Any, projects: Sequence[Project], hidden_states: Tensor) -> Tensor:
    """Llama 4 gives each expert all tokens, with zeros for those of the others, which stay zero."""
    gate_up, down = projects
    is_used = hidden_states.any(1)
    is_used[0] = True  # Even a pass of zeros must give the adapters a gradient.
    used, sizes = is_used.nonzero()[:, 0], is_used.view(experts.num_experts, -1).sum(1).tolist()
    routed = _sorted_rows(experts, [gate_up], hidden_states.index_select(0, used), sizes)
    gate, up = routed.chunk(2, -1)
    outputs = _sorted_rows(experts, [down], experts.act_fn(gate) * up, sizes)
    return torch.zeros_like(hidden_states).index_copy(0, used, outputs)


def _shared(
    experts: Any, projects: Sequence[Project], hidden_states: Tensor, gammas: Tensor
) -> Tensor:
    """Inkling's shared experts all get every token, with a weight for each."""
    (gate, up, down), x = projects, hidden_states.flatten(0, -2)
    outputs = [
        down(expert, experts.act_fn(gate(expert, x)) * up(expert, x) * gamma[:, None]).float()
        for expert, gamma in enumerate(gammas.reshape(len(x), -1).T)
    ]
    return torch.stack(outputs).sum(0).to(x.dtype).view(hidden_states.shape)


_LAYOUTS: dict[tuple[str, ...], Layout] = {
    ("inputs", "expert_size"): Layout(("weight",), _sorted_rows),
    ("hidden_states",): Layout(("gate_up_proj", "down_proj"), _masked_copies, is_transposed=True),
    ("hidden_states", "gammas"): Layout(("gate_proj", "up_proj", "down_proj"), _shared),
}
