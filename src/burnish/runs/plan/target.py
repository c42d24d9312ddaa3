"""The GPUs that a plan can be made for, with their nominal figures. It needs no torch."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

from pydantic import ByteSize, TypeAdapter, ValidationError

from burnish.config import Recipe, RecipeSource, load_recipe
from burnish.config.loader import read_source
from burnish.config.overrides import assign, lookup, parse_overrides
from burnish.utils.errors import InputError

USUAL_GPUS = 8
"""A node is taken to have up to this many GPUs, each with a network card of this speed."""
NETWORK_GBIT_S = 400.0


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
    pcie_gb_s: float
    has_bf16: bool = True

    @property
    def memory_bytes(self) -> int:
        return int(self.gib * 2**30)


GPUS = (
    Gpu("B200", 178, 2250, 75, 7700, 900, 64),
    Gpu("H200", 139, 989, 67, 4800, 450, 64),
    Gpu("H100", 79, 989, 67, 3350, 450, 64),
    Gpu("A100-80GB", 79, 312, 19.5, 2040, 300, 32),
    Gpu("A100-40GB", 39, 312, 19.5, 1555, 300, 32),
    Gpu("L40S", 44, 362, 92, 864, 32, 32),
    Gpu("L4", 22, 121, 30, 300, 32, 32),
    Gpu("A10G", 22, 70, 35, 600, 32, 32),
    Gpu("T4", 14.5, 65, 8, 320, 16, 16, has_bf16=False),
    Gpu("RTX-5090", 31, 209, 105, 1790, 64, 64),
    Gpu("RTX-4090", 23.5, 165, 83, 1010, 32, 32),
    Gpu("RTX-3090", 23.5, 71, 36, 936, 32, 32),
)
USUAL_GPU = GPUS[2]


def find_gpu(name: str) -> Gpu | None:
    """Find a GPU by its name here, or by its driver's, such as NVIDIA A100-SXM4-80GB."""
    words = {*re.split(r"[\s_-]+", re.sub(r"(RTX|A100)(?=\d)", r"\1 ", name.upper()))}
    return next((gpu for gpu in GPUS if {*gpu.name.split("-")} <= words), None)


class Target(NamedTuple):
    gpus: int
    gpu: Gpu
    network_gbit_s: float = NETWORK_GBIT_S
    host_bytes: float = math.inf
    """Each node's CPU memory."""

    @classmethod
    def parse(cls, text: str) -> Self:
        text, *details = text.split(",")
        count, name = re.findall(r"(?is)^(?:\s*([1-9]\d{0,4})\s*x\s*)?(.*)", text)[0]
        # It would otherwise pass for one GPU, or for the desktop's card of that name.
        is_other = re.search(r"(?i)(^|\s)(x\s*)?\d{1,3}(\s*x)?(\s(?!gb)|$)|laptop", name)
        if is_other or not (gpu := find_gpu(name)):
            raise InputError(
                f"target: {text!r} is not known. Write it like H100 or 8xH100, with one of "
                f"{', '.join(gpu.name for gpu in GPUS)}. For another GPU, give its memory in "
                "place of a target, like device=cuda train.max_memory=48GB."
            )
        target = cls(int(count or 1), gpu)
        for detail in details:
            target = target._with(detail.strip())
        return target

    def _with(self, detail: str) -> Self:
        if speed := re.fullmatch(r"([1-9]\d{0,4}(?:\.\d+)?) ?(?:Gb/s|Gbit/s|Gbps)", detail):
            return self._replace(network_gbit_s=float(speed[1]))
        if re.fullmatch(r"[1-9][\d.]{0,9} ?[GT]i?B", detail):
            with suppress(ValidationError):
                return self._replace(host_bytes=TypeAdapter(ByteSize).validate_python(detail))
        raise InputError(
            f"target: {detail!r} is neither the network's speed for each GPU, such as 200Gb/s, "
            "nor a node's CPU memory, such as 512GiB."
        )

    def __str__(self) -> str:
        return f"{self.gpus} x {self.gpu.name}"

    @property
    def memory_bytes(self) -> int:
        return self.gpu.memory_bytes

    def load(self, source: RecipeSource, overrides: Iterable[str]) -> Recipe:
        """Load a recipe for these GPUs. Unless it says otherwise, all that are free train."""
        words = [overrides] if isinstance(overrides, str) else [*overrides]
        _, _, given = read_source(source)
        for key, value in parse_overrides(words):
            assign(given, key, value)
        words.append("device=cuda")
        if given.get("precision", "auto") == "auto":
            words.append(f"precision={'bf16' if self.gpu.has_bf16 else 'fp32'}")
        if is_open := lookup(given, "parallel.processes") is None:
            servers = lookup(given, "engine.devices")
            taken = servers if isinstance(servers, list) else [servers]
            free = min([self.gpus, *(n for n in taken if isinstance(n, int))]) or self.gpus
            words.append(f"parallel.processes={free}")
        recipe = load_recipe(source, words)
        if is_open:  # So that the plan may leave some of the GPUs to servers.
            recipe.parallel.model_fields_set.discard("processes")
        engine, needed = recipe.engine, {"parallel.processes": recipe.parallel.processes}
        if engine.starts_servers:
            needed["engine"] = max(engine.gpus) + 1
        for key in (key for key, count in needed.items() if count > self.gpus):
            raise InputError(f"{key}: it needs {needed[key]} GPUs, but the target is {self}.")
        return recipe
