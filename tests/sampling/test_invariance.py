"""An episode's tokens and log-probabilities have the same bits, whatever else the engine does."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from burnish.models import choose_hardware
from burnish.models.cpu_kernels.decode import skinny_gemm_target
from burnish.sampling import Job, LocalEngine, Request, SamplingParams
from burnish.sampling.local import block_manager
from burnish.sampling.local.invariance import ACTIVATIONS, ROWWISE, UNIFORM, InvariantOps
from tests.helpers import reference, tiny, vision
from tests.helpers.instruction_sets import TARGETS, each_target

pytestmark = pytest.mark.skipif(not TARGETS, reason="it needs Burnish's CPU kernels")

LORA = {"lora": {"rank": 4}}
WITHOUT_KERNEL = ("gemma2", "kimi_linear", "deepseek_v3")  # Capped scores, and latent attention.
FAMILIES = [
    *tiny.ARCHITECTURES,
    *tiny.MIXTURES,
    *tiny.RECENT,
    *("granite", "phi", "cohere2"),
]


def play(engine, episodes, chance=None):
    """Return each episode's three replies. With a `chance`, turns come late and caches are lost."""
    lengths = random.Random(0)
    prompts = {e: (5, 6, 7) * lengths.randrange(1, 30) + (8 + e % 3,) for e in range(9)}
    params = [SamplingParams(6, temperature=0.8, top_p=0.9), SamplingParams(3)]
    replies, jobs = {episode: [] for episode in episodes}, {}
    with engine.serving(0) as session:
        while ready := [episode for episode, done in replies.items() if len(done) < 3]:
            for e in (e for e in ready if e not in jobs and not (chance and chance.random() < 0.6)):
                jobs[e] = Job([Request(prompts[e], (e,))], params[e % 2], episodes=len(episodes))
                session.submit([jobs[e]])
            if chance and chance.random() < 0.1:
                engine.clear()
            session.step()
            for e in [e for e, job in jobs.items() if job.future.done()]:
                ((response,),) = jobs.pop(e).future.result()
                replies[e].append((prompts[e], replace(response, routing=None)))
                prompts[e] += (*response.tokens, *range(10, 12 + e))
    return replies


def assert_invariant(policy):
    engine = LocalEngine(policy, 16, 2048)
    assert not engine.session.needs_lockstep
    together = play(engine, range(9))
    assert play(LocalEngine(policy, 3, 16), range(9), random.Random(1)) == together
    assert play(engine, [4]) == {4: together[4]}
    return together


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind not in WITHOUT_KERNEL])
def test_no_bit_depends_on_neighbours_timing_or_the_cache(model_folder, kind):
    """fp32 shows any change in the order of a sum, which bf16 would mostly round away."""
    pairs = assert_invariant(tiny.load(model_folder(kind))[0])[4]
    plain = reference.plain_model(model_folder(kind))
    expected = reference.logprobs(plain, [(prompt, r.tokens) for prompt, r in pairs], 0.8)
    for (_, response), exact in zip(pairs, expected, strict=True):
        assert response.logprobs == pytest.approx(exact.tolist(), abs=2e-4)


@pytest.mark.slow
@each_target
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe_text"])
def test_with_an_adapter_and_small_pages(model_folder, monkeypatch, kind, precision, target):
    monkeypatch.setattr(block_manager, "PAGE_TOKENS", 4)
    hardware = choose_hardware("cpu", precision)
    matmul = replace(hardware.matmul, native=target)
    matmul = matmul if skinny_gemm_target(matmul, hardware.dtype) else replace(matmul, widen=True)
    policy, _ = tiny.load(model_folder(kind), hardware=replace(hardware, matmul=matmul), **LORA)
    assert_invariant(policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in (*WITHOUT_KERNEL, "bloom")),
        ("mxfp4", LORA),
        ("llama", LORA | {"quantization": "nf4"}),
    ],
)
def test_other_models_take_turns_in_lockstep(model_folder, kind, settings):
    policy, _ = tiny.load(model_folder(kind), **settings)
    assert LocalEngine(policy, 4, 64).session.needs_lockstep


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3"])
def test_with_an_image_of_which_any_part_is_cached(tmp_path, monkeypatch, family):
    monkeypatch.setattr(block_manager, "PAGE_TOKENS", 2)
    folder = vision.save_model(tmp_path, family)
    engine = LocalEngine(tiny.load(folder, images=True)[0], 4, 256)
    prompt = vision.encode(folder, "ab <image> cd", vision.noise(0))
    request, replies = Request(prompt.tokens, (0,), prompt.images), set()
    with engine.serving(0) as session:
        for evicted in range(len(prompt.tokens) // 2):
            session.submit([job := Job([request], SamplingParams(2), episodes=1)])
            while session.step():
                pass
            replies.add(job.future.result()[0][0])
            blocks = engine._runner.blocks
            blocks.budget, blocks._free = 0, []
            for _ in range(min(evicted, len(blocks._unused))):
                blocks._allocate()
    assert len(replies) == 1 and not session.needs_lockstep


def test_a_model_whose_calls_cannot_be_replaced_keeps_lockstep(model_folder):
    policy, _ = tiny.load(model_folder("gemma"))
    policy.layers[0].register_forward_hook(lambda _, __, x: x + 0 * F.linear(x, x[0, 0])[..., None])
    assert LocalEngine(policy, 4, 64).session.needs_lockstep


def test_sums_take_numpys_names_too():
    x = torch.arange(12.0).view(3, 4)
    with InvariantOps(TARGETS[0]):
        found = x.sum(axis=0), x.mean(-1, keepdims=True)
    assert [each.tolist() for each in found] == [[12, 15, 18, 21], [[1.5], [5.5], [9.5]]]


def test_single_turns_are_not_changed_by_episodes_before_them(model_folder):
    policy, _ = tiny.load(model_folder("llama"))
    requests, params = [Request((5, 6, 7) * 30, (0, 1))], SamplingParams(8)
    with LocalEngine(policy, 4, 128).serving(0) as session:
        expected = session(requests, params)
    with LocalEngine(policy, 4, 128).serving(0) as session:
        session.submit([Job(requests, params, episodes=1)])
        while session.step():
            pass
        assert session(requests, params) == expected


@pytest.fixture
def three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", sorted({*ACTIVATIONS, *UNIFORM, *ROWWISE, "layer_norm"}))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(50, 37), (4, 50021)])
def test_torchs_operators_are_as_invariant_as_is_assumed(three_threads, name, dtype, shape):
    x = (3 * torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.1).to(dtype)
    function = getattr(F, name, None) if name in ("gelu", "silu", "softplus") else None
    function = function or getattr(torch, name.lstrip("_"))
    rest = [-1] if name in ROWWISE else {"pow": [0.3], "layer_norm": [shape[1:]]}.get(name, [])
    with InvariantOps(TARGETS[0]):
        together, alone = function(x, *rest), [function(row, *rest) for row in x.split(1)]
    assert torch.equal(together, torch.cat(alone))
    torch.testing.assert_close(together, function(x, *rest))
