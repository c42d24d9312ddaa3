"""The memory that a worker expects to hold, which it borrows from the server before it is used."""

from collections.abc import Callable

from burnish.config.parallel import ParallelConfig
from burnish.config.schema import OptimizerConfig
from burnish.models import ModelSpec
from burnish.models.memory import MemoryEstimate, Workload
from burnish.trainer import SharedBase
from burnish.trainer.config import MAX_SLOTS, estimate_memory
from burnish.trainer.sizes import USABLE_MEMORY
from burnish.utils.console import format_gib
from burnish.utils.errors import BurnishError

PREFILL_TOKENS = 2048
# Besides its optimizer, an adapter has its weights, the reference's copy, and a sampler's two.
_COPIES = 4


class Memory:
    def __init__(self, base: SharedBase, borrow: Callable[[int], bool]) -> None:
        self._hardware, self._borrow, self._granted = base.hardware, borrow, 0
        self.slots = MAX_SLOTS[base.hardware.device.type]
        self._estimate = self.estimate(base.spec)
        # A CPU trains without checkpointing if it can. A GPU is lent whole, so it takes the rest.
        saves_memory = base.hardware.device.type == "cuda"
        work = Workload(PREFILL_TOKENS, PREFILL_TOKENS, saves_memory, self.slots)
        parts = self._estimate.parts(work)
        self._activations = parts["activations"]
        passing = max(parts["loading"], self._activations + parts["cache"])
        self._claims: dict[str, int] = {}
        self._claim("base", parts["runtime"] + parts["weights"] + passing, "This model")

    def estimate(self, model: ModelSpec) -> MemoryEstimate:
        return estimate_memory(model, self._hardware, OptimizerConfig(), ParallelConfig(), 1)

    def claim_client(self, id: str, estimate: MemoryEstimate) -> None:
        parts = estimate.parts(Workload(1, 1, True))
        size = parts["gradients"] + parts["optimizer"] + _COPIES * estimate.saved_model
        self._claim(id, size, "Another training client")

    def check_pass(self, work: Workload) -> None:
        """A GPU reports that it is full, but the host would kill the process with every client."""
        extra = self._estimate.parts(work)["activations"] - self._activations
        if extra > 0 and self._hardware.device.type != "cuda":
            self._claim("pass", extra, f"A sequence of {work.longest:,} tokens")
            self.release("pass")  # Nothing else is claimed until it has ended.

    def release(self, id: str) -> None:
        self._claims.pop(id, None)

    def claim_cache(self, tokens: int, may_wait: bool) -> bool:
        """Return False if the cache cannot grow now, but other samples will free some of it."""
        size = max(self._estimate.cache_bytes(tokens, 0), self._claims.get("cache", 0))
        if may_wait and not self._fits(self._total_with("cache", size)):
            return False
        self._claim("cache", size, "A sample of this max_tokens and num_samples")
        return True

    def _claim(self, name: str, size: int, what: str) -> None:
        if not self._fits(self._total_with(name, size)):
            raise BurnishError(
                f"{what} needs {format_gib(size)} of memory, which is not free. Try again when a "
                "job or a session has ended."
            )
        self._claims[name] = size

    def _total_with(self, name: str, size: int) -> int:
        return sum((self._claims | {name: size}).values())

    def _fits(self, total: int) -> bool:
        if self._hardware.device.type == "cuda":
            return total <= USABLE_MEMORY * self._hardware.memory_bytes
        if total > self._granted and self._borrow(total):
            self._granted = total
        return total <= self._granted
