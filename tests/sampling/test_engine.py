"""The local engine's scheduling and its cache, against plain transformers and PEFT in float64."""

import copy
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import chain

import peft
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from burnish.chat.engine import ChatEngine
from burnish.chat.model import ChatModel
from burnish.models import choose_hardware
from burnish.models.matmul import Matmul
from burnish.sampling import Adapter, LocalEngine, Request, SamplingParams
from burnish.sampling.local import (
    block_manager,
    decode_step,
    engine,
    paged_attention,
    recurrence,
    token_sampler,
)
from burnish.utils import interrupt
from burnish.utils.errors import Interrupted, NonFiniteError
from tests.helpers import reference, tiny
from tests.helpers.sampling_checks import REQUESTS, SETTINGS, count_reads, sample

STOPS = frozenset({2, 9})
TARGETS = {"a": (2, ["q_proj", "down_proj"]), "b": (3, ["q_proj", "v_proj", "lm_head"])}


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(block_manager, "PAGE_TOKENS", 4)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Hardware that runs ahead of the host, with plain torch in place of each compiled kernel."""
    monkeypatch.setattr(token_sampler, "_compiled", token_sampler._plainly)
    for module in (paged_attention, recurrence):
        monkeypatch.setattr(module, "_triton_passes_check", lambda *_: False)
    monkeypatch.setattr(engine, "_STEPS_PER_READ", 5)

    def load(folder):
        hardware = replace(choose_hardware("cpu", "fp32"), matmul=Matmul())
        policy, _ = tiny.load(folder, hardware=hardware)
        policy.hardware = replace(hardware, compiles=True)
        return policy

    return load


@cache
def with_adapter(folder, name):
    """Return PEFT's model, and the same adapter for the engine."""
    if name is None:
        return reference.plain_model(folder), None
    torch.manual_seed(ord(name))
    rank, targets = TARGETS[name]
    config = peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(reference.plain_model(folder), config).double()
    layers = {
        path: (m.lora_A.default.weight.data, m.lora_B.default.weight.data * m.scaling["default"])
        for path, m in model.get_base_model().named_modules()
        if hasattr(m, "lora_A")
    }
    return model, Adapter(layers)


def edit_weights(model):
    (layer,) = (m for name, m in model.named_modules() if name.endswith("layers.0.mlp.up_proj"))
    layer.weight.data.neg_()


# Few distinct tokens make many prompts begin alike.
TOKENS = st.lists(st.sampled_from([5, 6, 7]), min_size=1, max_size=14).map(tuple)
ADAPTERS = st.sampled_from([None, *TARGETS])
ACTIONS = st.one_of(
    st.tuples(st.just("submit"), TOKENS, ADAPTERS, st.integers(1, 3), st.integers(1, 11)),
    st.tuples(st.just("continue"), TOKENS, ADAPTERS, st.integers(0, 99), st.integers(1, 11)),
    st.tuples(st.just("step"), st.integers(1, 8)),
    st.tuples(st.just("cancel"), st.integers(0, 99)),
    st.tuples(st.just("update")),
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize("route", ["native", "as on a GPU"])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_text"])
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(actions=st.lists(ACTIONS, min_size=10, max_size=30), slots=st.integers(1, 6))
def test_greedy_equals_transformers_whatever_happens(
    model_folder, as_on_a_gpu, kind, route, actions, slots
):
    folder = model_folder(kind)
    policy = tiny.load(folder)[0] if route == "native" else as_on_a_gpu(folder)
    models = {name: copy.deepcopy(with_adapter(folder, name)[0]) for name in (None, *TARGETS)}
    adapters = {name: with_adapter(folder, name)[1] for name in models}
    local = LocalEngine(policy, slots, prefill_tokens=20)
    local.set_adapters([adapters[name] for name in TARGETS])
    submitted, checked, version = [], {}, 0

    def submit(prompt, name, count, limit):
        params = SamplingParams(limit, STOPS, temperature=0)
        request = Request(prompt, tuple(range(count)))
        submitted.append((name, local.submit(request, params, adapters[name])))

    @torch.no_grad()
    def check_new_tokens():
        for name, row in ((name, row) for name, g in submitted for row in g.rows):
            start, checked[row] = checked.get(row, 0), len(row.tokens)
            if start < len(row.tokens):
                logits = models[name](torch.tensor([row.context[:-1]])).logits[0]
                best, tokens = logits[len(row.request.prompt) - 1 + start :].log_softmax(-1).max(-1)
                assert row.tokens[start:] == tokens.tolist()
                assert row.logprobs[start:] == pytest.approx(best.tolist(), abs=1e-4)
                assert start or row.weight_version == version

    with ExitStack() as serving:
        serving.enter_context(local.serving(version, keep_cache=True))
        for action in actions:
            match action:
                case "submit", *arguments:
                    submit(*arguments)
                case "continue", tokens, name, which, limit if submitted:
                    submit(
                        submitted[which % len(submitted)][1].rows[0].context + tokens,
                        name,
                        1,
                        limit,
                    )
                case "step", count:
                    for _ in range(count):
                        local.step()
                case "cancel", which if submitted:
                    submitted[which % len(submitted)][1].cancel()
                case ("update",):
                    serving.close()
                    check_new_tokens()
                    for model in (policy, *models.values()):
                        edit_weights(model)
                    serving.enter_context(local.serving(version := version + 1, keep_cache=True))
        while not all(generation.done() for _, generation in submitted):
            local.step()
        local.step()
    check_new_tokens()
    for row in checked:
        assert row.cancelled or row.stopped or len(row.tokens) == row.params.max_new_tokens
        assert not STOPS & {*row.tokens[:-1]}
    blocks = local._runner.blocks
    assert len(blocks._free) + len(blocks._unused) == blocks.size <= blocks.budget


@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_nothing_is_read_twice(model_folder, kind, monkeypatch):
    policy, _ = tiny.load(model_folder(kind))
    read, params = count_reads(policy, monkeypatch), SamplingParams(3)
    system = tuple(range(4, 15))
    with LocalEngine(policy, 2, 64, cache_tokens=400).serving(0) as draw:
        # Siblings that start later need no pass, and neither does a prompt that comes again.
        for cost in (11 + 2, 0):
            draw([Request((*system, 20, 21), tuple(range(5)))], params)
            assert sum(read) == cost + 5 * 2
            read.clear()
        prompt = (*system, 30)
        for turn in range(10):
            ((response,),) = draw([Request(prompt, (turn,))], params)
            first = len(prompt) if policy.is_recurrent else 1  # No snapshot ends with `system`.
            assert read == [1 + 5 if turn else first, 1, 1]
            prompt += (*response.tokens, 4, 5, 6, 7, 8)
            read.clear()


@pytest.mark.usefixtures("small_pages")
def test_a_full_cache_evicts_what_was_used_longest_ago(model_folder, monkeypatch):
    policy, _ = tiny.load(model_folder())
    read, local = count_reads(policy, monkeypatch), LocalEngine(policy, 1, 64, cache_tokens=32)
    with local.serving(0) as draw:
        for token in (5, 6, 7, 5, 8, 9, 5, 6):
            draw([Request((token,) * 8, (0,))], SamplingParams(1))
        assert local.cache_bytes == 32 * 2 * 2 * 2 * 32 * 4
    assert read == [8] * 6  # Only 5 was used often enough to stay.
    assert local.cache_bytes == 0


def test_running_ahead_of_the_host_gives_the_same_responses(model_folder, as_on_a_gpu):
    params = replace(SETTINGS, top_p=0.9, top_k=20, repetition_penalty=1.3)
    expected = sample(tiny.load(model_folder("gemma2"))[0], settings=params)
    actual = sample(as_on_a_gpu(model_folder("gemma2")), settings=params)
    for ours, theirs in zip(chain(*actual), chain(*expected), strict=True):
        assert (ours.tokens, ours.stop_reason) == (theirs.tokens, theirs.stop_reason)
        assert ours.entropy == pytest.approx(theirs.entropy, abs=1e-3)


def test_rows_with_different_settings_share_a_batch(model_folder):
    policy, _ = tiny.load(model_folder())
    changes = {"temperature": 0}, {"top_p": 0.5}, {"top_k": 3}, {"repetition_penalty": 2.0}, {}
    variants = [replace(SETTINGS, **change) for change in changes]
    alone = [sample(policy, REQUESTS[4:5], params)[0] for params in variants]
    with (local := LocalEngine(policy, 64, 64)).serving(7):
        together = [g.result() for g in [local.submit(REQUESTS[4], p) for p in variants]]
    assert [[r.tokens for r in g] for g in together] == [[r.tokens for r in g] for g in alone]


def test_threads_submit_and_wait_at_any_time(model_folder):
    policy, _ = tiny.load(model_folder())
    expected = [[response.tokens for response in group] for group in sample(policy)]
    with (local := LocalEngine(policy, 6, 50)).serving(0), ThreadPoolExecutor(4) as pool:
        groups = pool.map(lambda request: local.submit(request, SETTINGS).result(), REQUESTS)
        assert [[response.tokens for response in group] for group in groups] == expected


def test_one_request_fails_or_is_cancelled_alone(model_folder):
    policy, _ = tiny.load(model_folder())
    broken = Adapter(
        {"model.layers.0.mlp.up_proj": (torch.full((1, 64), torch.inf), torch.ones(96, 1))}
    )
    request, params = Request((1, 5, 6), (0,)), SamplingParams(9)
    ((expected,),) = sample(policy, [request], params)
    local = LocalEngine(policy, 8, 64)
    local.set_adapters([broken])
    with local.serving(0):
        failing = {
            NonFiniteError: local.submit(request, params, broken),
            ZeroDivisionError: local.submit(request, params, None, lambda tokens: 1 / 0),
            CancelledError: local.submit(request, params),
        }
        healthy, stream = local.submit(request, params), failing[CancelledError].stream()
        assert len(next(stream)[0].tokens) == 1
        stream.close()
        assert healthy.result()[0].tokens == expected.tokens
        for error, generation in failing.items():
            with pytest.raises(error):
                generation.result()


def test_an_interrupted_call_leaves_nothing_running(model_folder, monkeypatch):
    policy, _ = tiny.load(model_folder())
    read = count_reads(policy, monkeypatch)

    def stop():
        if len(read) > 2:
            raise Interrupted("stop")

    with LocalEngine(policy, 4, 64).serving(0) as draw:
        with interrupt.checking_with(stop), pytest.raises(Interrupted):
            draw(REQUESTS, SamplingParams(20))
        read.clear()
        draw([Request((40, 41), (0,))], SamplingParams(3))
    assert read == [2, 1, 1]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_text"])
def test_graphs_that_are_kept_follow_new_weights_and_a_new_cache(model_folder, kind, monkeypatch):
    """The CPU's graphs stand for CUDA's, which are kept like this."""
    policy, _ = tiny.load(model_folder(kind))
    if not policy.hardware.matmul.native:
        pytest.skip("only the native kernels are recorded")
    captured, record = [], decode_step.CpuGraph
    monkeypatch.setattr(decode_step, "_KEEPS_GRAPHS", ("cpu",))
    monkeypatch.setattr(decode_step, "CpuGraph", lambda f: captured.append(f) or record(f))
    local, params = LocalEngine(policy, 4, 64), SamplingParams(6)

    def check(version, length):
        prompt = (5,) * length
        with local.serving(version) as draw:
            (group,) = draw([Request(prompt, (0, 1, 2))], params)
        plain = reference.plain_model(model_folder(kind), policy)
        expected = reference.logprobs(plain, [(prompt, response.tokens) for response in group])
        for response, exact in zip(group, expected, strict=True):
            assert response.logprobs == pytest.approx(exact.tolist(), abs=1e-4)

    for version, length in enumerate([3, 30, 200]):
        check(version, length)
        edit_weights(policy)
    assert len(captured) == 1
    for parameter in policy.parameters():  # As offloading does.
        parameter.data = parameter.data.clone()
    check(3, 3)
    assert len(captured) == 2


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("kind", "options", "is_shared"),
    [
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True}, True),
        ("gpt2", {"target_modules": ["c_attn"], "rank_pattern": {"0.attn.c_attn": 5}}, True),
        ("qwen2", {"use_dora": True}, False),
        ("qwen2", {"bias": "all"}, False),
        ("qwen2", {"modules_to_save": ["norm"]}, False),
        ("qwen2", {"target_modules": ["embed_tokens"]}, False),
        ("qwen2", {"init_lora_weights": "pissa"}, False),
    ],
)
def test_a_stored_adapter_shares_its_base_if_that_gives_pefts_results(
    model_folder, tmp_path, kind, options, is_shared
):
    config = peft.LoraConfig(**{"r": 2, "init_lora_weights": False} | options)
    adapted = peft.get_peft_model(tiny.plain(model_folder(kind)), config).eval()
    adapted.save_pretrained(tmp_path)
    model, base = ChatModel(tmp_path, device="cpu"), ChatModel(model_folder(kind), device="cpu")
    assert (model.base_key == base.base_key) == is_shared
    if is_shared:
        chat, prompt = ChatEngine(base), (1, 5, 6)
        chat.serve(model)
        (response,) = chat.submit(model, Request(prompt, (0,)), SamplingParams(6)).result()
        (expected,) = reference.logprobs(adapted, [(prompt, response.tokens)])
        assert response.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_adapter_that_is_not_finite_shares_no_batch(model_folder, tmp_path):
    adapted = peft.get_peft_model(tiny.plain(model_folder()), peft.LoraConfig(r=2))
    next(p for name, p in adapted.named_parameters() if "lora_B" in name).data[0] = torch.inf
    adapted.save_pretrained(tmp_path)
    assert ChatModel(tmp_path, device="cpu").adapter is None


def test_a_prompt_that_runs_out_of_memory_fails_alone(model_folder, monkeypatch):
    policy, _ = tiny.load(model_folder())
    hidden, local, params = policy.hidden, LocalEngine(policy, 8, 64), SamplingParams(4)

    def cramped(tokens, *rest):
        if len(tokens) > 50:
            raise torch.OutOfMemoryError
        return hidden(tokens, *rest)

    monkeypatch.setattr(policy, "hidden", cramped)
    with local.serving(0):
        first, large, last = (local.submit(Request((5,) * n, (0,)), params) for n in (3, 99, 4))
        assert len(first.result()[0].tokens) == len(last.result()[0].tokens) == 4
        with pytest.raises(torch.OutOfMemoryError):
            large.result()
    assert local.slots == 8
