"""The compiled kernels against plain torch in float64, for each instruction set that runs here."""

import pytest
import torch
import torch.nn.functional as F

from burnish.models.cpu_kernels import library
from burnish.models.cpu_kernels.decode import SkinnyGemm
from burnish.models.cpu_kernels.layers import RmsNorm, Rotate, SiluGate
from tests.helpers.instruction_sets import each_target

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("dtype", library.DTYPES, ids=["fp32", "bf16"]),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def two_threads():
    """The kernels divide their work, and the suite's workers have one thread each."""
    own = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(own)


def assert_near(ours, exact):
    tolerance = 1e-5 if ours.dtype == torch.float32 else 1e-2
    torch.testing.assert_close(ours.double(), exact, atol=tolerance, rtol=tolerance)


def assert_same_function(ours, theirs, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, expected = ours(*inputs), theirs(*exact)
    assert_near(output, expected)
    upstream = torch.randn_like(output)
    gradients = torch.autograd.grad(expected, exact, upstream.double())
    for pair in zip(torch.autograd.grad(output, inputs, upstream), gradients, strict=True):
        assert_near(*pair)


@each_target
@pytest.mark.parametrize("offset", [0, 1])
def test_rms_norm(dtype, target, offset):
    assert_same_function(
        lambda x, weight: RmsNorm.apply(x, weight, offset, 0.1, target),
        lambda x, weight: F.rms_norm(x, (48,), weight + offset, 0.1),
        torch.randn(1, 37, 96, dtype=dtype)[..., :48],
        torch.randn(48, dtype=dtype),
    )


@each_target
def test_silu_gate(dtype, target):
    both = torch.randn(1, 9, 96, dtype=dtype)
    both[0, 0, :6] = torch.tensor([-500, -85, -20, 20, 85, 500])
    assert_same_function(
        lambda gate, up: SiluGate.apply(gate, up, target),
        lambda gate, up: F.silu(gate) * up,
        both[..., :48],
        both[..., 48:],
    )


@each_target
def test_a_nan_stays_one(dtype, target):
    x = torch.full((1, 1, 16), torch.nan, dtype=dtype)
    assert SiluGate.forward(x, torch.ones_like(x), target).isnan().all()


@each_target
def test_rotation(dtype, target):
    angles = torch.randn(1, 5, 16).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    assert_same_function(
        lambda x: Rotate.apply(x, cos, sin, target),
        lambda x: (
            x * cos[:, :, None] + torch.cat([-x[..., 16:], x[..., :16]], -1) * sin[:, :, None]
        ),
        torch.randn(1, 5, 7, 32, dtype=dtype)[:, :, 2:5],
    )


@each_target
@pytest.mark.parametrize("rows", [0, 1, 2, 7, 16, 33, 64, 130])
@pytest.mark.parametrize("width", [80, 96])  # Only the second is multiplied in pairs.
def test_thin_product(dtype, target, rows, width):
    weights = [torch.randn(outputs, width, dtype=dtype) for outputs in (48, 16, 32)]
    biases, x = [torch.randn(48, dtype=dtype), None, None], torch.randn(1, rows, width, dtype=dtype)
    expected = F.linear(x.double(), torch.cat(weights).double(), F.pad(biases[0], (0, 48)).double())
    assert_near(SkinnyGemm(weights, biases, target)(x), expected)
