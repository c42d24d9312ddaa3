"""The GPUs that a plan can be made for, with their nominal figures. It needs no torch."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from burnish.config import Recipe, RecipeSource, load_recipe
from burnish.config.loader import read_source
from burnish.config.overrides import assign, lookup, parse_overrides
from burnish.utils.errors import InputError


class Gpu(NamedTuple):
    name: str
    gib: float
    """The memory that torch can use."""
    half_tflops: float
    """The peak of dense 16-bit products that are summed in fp32."""
    fp32_tflops: float
    memory_gb_s: float
    link_gb_s: float
    """In one direction, to the other GPUs of its node."""
    has_bf16: bool = True


GPUS = (
    Gpu("B200", 178, 2250, 75, 7700, 900),
    Gpu("H200", 139, 989, 67, 4800, 450),
    Gpu("H100", 79, 989, 67, 3350, 450),
    Gpu("A100-80GB", 79, 312, 19.5, 2040, 300),
    Gpu("A100-40GB", 39, 312, 19.5, 1555, 300),
    Gpu("L40S", 44, 362, 92, 864, 32),
    Gpu("L4", 22, 121, 30, 300, 32),
    Gpu("A10G", 22, 70, 35, 600, 32),
    Gpu("T4", 14.5, 65, 8, 320, 16, has_bf16=False),
    Gpu("RTX-5090", 31, 209, 105, 1790, 64),
    Gpu("RTX-4090", 23.5, 165, 83, 1010, 32),
    Gpu("RTX-3090", 23.5, 71, 36, 936, 32),
)


def find_gpu(name: str) -> Gpu | None:
    """Find a GPU by its name here, or by its driver's, such as NVIDIA A100-SXM4-80GB."""
    words = {*re.split(r"[\s_-]+", re.sub(r"(RTX|A100)(?=\d)", r"\1 ", name.upper()))}
    return next((gpu for gpu in GPUS if {*gpu.name.split("-")} <= words), None)


class Target(NamedTuple):
    gpus: int
    gpu: Gpu

    @classmethod
    def parse(cls, text: str) -> Self:
        count, name = re.findall(r"(?is)^(?:\s*([1-9]\d{0,4})\s*x\s*)?(.*)", text)[0]
        # It would otherwise pass for one GPU, or for the desktop's card of that name.
        is_other = re.search(r"(?i)(^|\s)(x\s*)?\d{1,3}(\s*x)?(\s(?!gb)|$)|laptop", name)
        if is_other or not (gpu := find_gpu(name)):
            raise InputError(
                f"target: {text!r} is not known. Write it like H100 or 8xH100, with one of "
                f"{', '.join(gpu.name for gpu in GPUS)}. For another GPU, give its memory in "
                "place of a target, like device=cuda train.max_memory=48GB."
            )
        return cls(int(count or 1), gpu)

    def __str__(self) -> str:
        return f"{self.gpus} x {self.gpu.name}"

    @property
    def memory_bytes(self) -> int:
        return int(self.gpu.gib * 2**30)

    def load(self, source: RecipeSource, overrides: Iterable[str]) -> Recipe:
        """Load a recipe for these GPUs. Unless it says otherwise, all that are free train."""
        words = [overrides] if isinstance(overrides, str) else [*overrides]
        _, _, given = read_source(source)
        for key, value in parse_overrides(words):
            assign(given, key, value)
        words.append("device=cuda")
        if given.get("precision", "auto") == "auto":
            words.append(f"precision={'bf16' if self.gpu.has_bf16 else 'fp32'}")
        if lookup(given, "parallel.processes") is None:
            servers = lookup(given, "engine.devices")
            taken = servers if isinstance(servers, list) else [servers]
            free = min([self.gpus, *(n for n in taken if isinstance(n, int))]) or self.gpus
            words.append(f"parallel.processes={free}")
        recipe = load_recipe(source, words)
        engine, needed = recipe.engine, {"parallel.processes": recipe.parallel.processes}
        if engine.starts_servers:
            needed["engine"] = max(engine.gpus) + 1
        for key in (key for key, count in needed.items() if count > self.gpus):
            raise InputError(f"{key}: it needs {needed[key]} GPUs, but the target is {self}.")
        return recipe
