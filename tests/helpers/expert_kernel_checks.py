"""Check the GPU's kernel for experts without a GPU. Triton reads its switches as it is imported."""

import sys

import torch

from burnish.models.moe.dispatch import ExpertProjection
from burnish.models.moe.grouped import GroupedExperts, _sample_step
from burnish.models.moe.packed import Mxfp4Weights, Nf4Weights, PackedWeights
from tests.helpers.paged_checks import compile_launches


def interpret(folder):
    """The interpreter's bf16 is wrong, so fp16 stands for it."""
    from pytest import MonkeyPatch, fail

    from tests.helpers import tiny
    from tests.helpers.compiling import compiling_cpu

    for dtype, tolerance in (torch.float32, 1e-5), (torch.float16, 2e-3):
        fast, plain = (_sample_step(torch.device("cpu"), dtype, step) for step in (True, False))
        for ours, expected in zip(fast, plain, strict=True):
            assert (ours - expected).float().norm() < tolerance * expected.float().norm()

    # A whole step on a GPU that lacks grouped products reads no sizes, and decodes or copies no
    # matrices.
    lora = {"rank": 3, "target_parameters": ["gate_up_proj", "down_proj"]}
    policy, _ = tiny.load(folder, lora=lora, quantization="nf4")
    experts = policy.layers[0].mlp.experts
    inputs = torch.randn(3, 64), torch.tensor([[0, 2], [2, 0], [2, 0]]), torch.rand(3, 2)
    with torch.no_grad(), MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        expected = experts(*inputs)
        patch.setattr(GroupedExperts, "_has_kernel", False)
        patch.setattr(GroupedExperts, "_has_step_kernel", True)
        for owner, name in (
            (PackedWeights, "matrix"),
            (PackedWeights, "stack"),
            (ExpertProjection, "factors"),
            (torch.Tensor, "bincount"),
        ):
            patch.setattr(owner, name, fail)
        forward = GroupedExperts(compiling_cpu(), trains=False).forward_for(experts)
        torch.testing.assert_close(forward(*inputs), expected, atol=1e-4, rtol=1e-4)


def compile_for_gpus(folder):
    """Compile it with the widths of Qwen3-30B-A3B, gpt-oss and an adapter."""
    from burnish.models.moe.triton_product import grouped_product

    def zeros(*shape, dtype=torch.uint8):
        return torch.zeros(shape, dtype=dtype)

    half = torch.bfloat16
    cases = [
        (89, 8, 2048, Nf4Weights(zeros(2, 1536, 32, 32), zeros(2, 1536, 32, dtype=half))),
        (90, 64, 2880, Mxfp4Weights(zeros(2, 2880, 90, 16), zeros(2, 2880, 90))),
        (80, 8, 2048, zeros(2, 1, 2048, dtype=half)),
        (90, 8, 2, zeros(1536, 2, 2, dtype=half).permute(2, 0, 1)),
    ]
    for capability, rows, inputs, weights in cases:
        with compile_launches(capability) as built:
            grouped_product(zeros(rows, inputs, dtype=half), weights, zeros(2, dtype=torch.int32))
        assert "mma" in built[0].asm["ptx"]  # It uses tensor cores.


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]](sys.argv[2])
