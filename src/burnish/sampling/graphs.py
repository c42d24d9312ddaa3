"""CUDA graphs: a decoding step is thousands of small kernels, which cost less replayed."""

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.model import Policy
from burnish.sampling.cache import Step


def can_capture(policy: Policy) -> bool:
    """A graph cannot hold control flow that depends on data, such as routing to experts."""
    return (
        policy.hardware.device.type == "cuda"
        and getattr(policy.stock, "_can_compile_fullgraph", False)
        and not any("experts" in name for name, _ in policy.named_modules())
    )


class GraphedSteps:
    """One graph for each shape of step, captured when that shape first comes up."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[torch.Size, ...], tuple[Step, Callable[[], Tensor]]] = {}
        self._pool: torch.cuda._POOL_HANDLE | None = None

    def run(self, forward: Callable[[Step], Tensor], step: Step) -> Tensor:
        """The result is valid until the next call."""
        shape = tuple(tensor.shape for tensor in step)
        if shape not in self._graphs:
            self._graphs[shape] = step, self._capture(forward, step)
        inputs, replay = self._graphs[shape]
        for fixed, fresh in zip(inputs, step, strict=True):
            fixed.copy_(fresh)
        return replay()

    def _capture(self, forward: Callable[[Step], Tensor], inputs: Step) -> Callable[[], Tensor]:
        # Libraries set themselves up on first use, which must not be captured. Running a step
        # twice is harmless: it writes the same keys to the same places.
        warm_up = torch.cuda.Stream()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            forward(inputs)
        torch.cuda.current_stream().wait_stream(warm_up)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = forward(inputs)
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
