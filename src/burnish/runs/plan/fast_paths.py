"""Say which fast paths a model will take, as far as that shows without its weights."""

from collections.abc import Iterator
from importlib.util import find_spec

from burnish.models import Hardware
from burnish.models.shape import ModelShape


def fast_paths(
    shape: ModelShape, hardware: Hardware, deterministic: bool, elsewhere: bool
) -> Iterator[str]:
    if shape.unpackable:
        yield f"None. It runs one sequence at a time, which is much slower: {shape.unpackable}."
        return
    yield "Packing, shared prefixes and batched sampling."
    has_kernels = hardware.compiles or hardware.matmul.native
    if kinds := shape.recurrent.kinds:
        kernels = "Burnish's CPU kernels" if hardware.matmul.native else "chunked torch"
        suits_fla = hardware.compiles and hardware.dtype.itemsize == 2 and not deterministic
        if suits_fla and shape.recurrent.states:
            missing = f"{kernels}. fla-core is faster: pip install '.[fla]'"
            here = "fla-core" if find_spec("fla") else missing
            kernels = f"fla-core where it is installed, or else {kernels}" if elsewhere else here
        yield f"Recurrent layers ({', '.join(sorted(kinds))}) through {kernels}."
    if has_kernels and shape.fusable:
        yield "Fused norms and gates."
    if hardware.compiles and shape.experts:
        yield "Grouped products for the experts."
    yield "Each is compared with the model's own layers as it loads."
