"""Vision-language models on the tuned path, against their stock forward pass."""

import math
from pickle import dumps, loads
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from burnish.batch import Image, build_batch, split_episodes
from burnish.config.model import ModelConfig
from burnish.models import choose_hardware, load_frozen, load_policy, open_model, open_trained
from burnish.models.logprobs import score_each
from burnish.models.memory import MemoryEstimate, Workload
from burnish.models.shape import measure_shape
from burnish.models.vision.encoder import ImageEncoder
from burnish.sampling import LocalEngine, Request, SamplingParams
from burnish.sampling.local import decode_step
from burnish.sampling.local.model_runner import ModelRunner
from burnish.utils.errors import InputError
from tests.helpers import reference, tiny, vision
from tests.helpers.reference import episode_of
from tests.helpers.saving import save_policy
from tests.helpers.vision import PLACEHOLDER, noise
from tests.helpers.workers import CROSS_ENTROPY, backward, update, worker_for

pytestmark = pytest.mark.slow

RESPONSES = [(7, 8, 9), (7, 8, 10, 11), (PLACEHOLDER, PLACEHOLDER, 5, 6)]


@pytest.fixture(params=vision.FAMILIES + vision.RECENT)
def folder(request, tmp_path_factory):
    return vision.model_folder(request.param, tmp_path_factory)


def spec_for(folder, value_head=False, **settings):
    return open_model(ModelConfig(name=folder, **settings), value_head=value_head).for_images()


def load(folder, **settings):
    return tiny.load(folder, images=True, **settings)[0]


def prompts_for(folder):
    """Equal tokens with other images, several images of several sizes, and none."""
    return [
        vision.encode(folder, "<image>what?", noise(0)),
        vision.encode(folder, "<image>what?", noise(1)),
        vision.encode(
            folder, "a<image><image>b <image>", noise(2, 8, 32), noise(3, 16), noise(2, 8, 32)
        ),
        vision.encode(folder, "what?"),
    ]


def episodes_for(prompts):
    return [
        episode_of(prompt.tokens, response, prompt.images).with_values(weight=0.1)
        for prompt in prompts
        for response in RESPONSES
    ]


def accumulate(policy, episodes, budget, **options):
    worker = worker_for(policy, budget=budget, **options)
    with policy.reuse_image_features():
        result = backward(worker, episodes)
    return result, worker.gradients.by_name


_shown = st.lists(st.one_of(st.integers(0, 1), st.sampled_from("ab")), min_size=1, max_size=5)


@given(st.lists(_shown, min_size=1, max_size=6), st.integers(1, 30))
def test_a_prefix_is_shared_exactly_when_its_tokens_and_images_are_equal(prompts, budget):
    episodes, expected = [], {}
    for prompt in prompts:
        images = tuple(Image(ord(item), "", 9, 2) for item in prompt if isinstance(item, str))
        spelled = [x for item in prompt for x in ([item] * 2 if isinstance(item, str) else [item])]
        tokens = [9 if isinstance(item, str) else item for item in spelled]
        episodes.append(episode_of(tokens, [9, 1], images))
        expected[episodes[-1]] = (*spelled, 9)
    for part in split_episodes(episodes, budget):
        tree = build_batch(part).tree
        seen = tree.tokens.astype(object)
        for image, places in tree.images:
            seen[places] = chr(image.digest)
        wanted = [expected[episode] for episode in part]
        assert [tuple(seen[path]) for path in tree.paths] == wanted
        assert len(tree) == len({w[: n + 1] for w in wanted for n in range(len(w))})
        assert len(tree) <= budget or len(part) == 1
        assert sum(len(places) for _, places in tree.images) == sum(
            isinstance(x, str) for x in seen
        )


@pytest.mark.parametrize("frozen", [False, True], ids=["unfrozen", "frozen"])
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_gradients_of_mixed_rows_at_every_micro_batch_size(folder, lora, frozen, caplog):
    policy = load(folder, lora=lora, freeze_vision=frozen)
    assert "keeps its own" not in caplog.text
    plain, prompts = vision.plain_model(folder, policy), prompts_for(folder)
    rows = [vision.plain_logprobs(plain, folder, p, r) for p in prompts for r in RESPONSES]
    loss = -0.1 * torch.cat(rows).sum()
    loss.backward()
    expected = {
        name: gradient
        for name, gradient in reference.gradients_of(plain).items()
        if not any(part in name for part in ("audio", *("vis", "connector", "projector") * frozen))
    }
    assert any("vis" in name for name in expected) != frozen
    for budget, checkpointing in [(4096, False), (60, False), (1, True)]:
        result, gradients = accumulate(
            policy, episodes_for(prompts), budget, checkpointing=checkpointing
        )
        assert result.loss == pytest.approx(loss.item(), rel=1e-4)
        reference.assert_gradients_close(gradients, expected)


def test_a_step_of_text_alone_gives_the_tower_a_zero_gradient(folder):
    _, gradients = accumulate(load(folder), episodes_for(prompts_for(folder)[3:]), 4096)
    assert {bool(g.any()) for name, g in gradients.items() if "vis" in name} == {False}
    assert all(g.any() for name, g in gradients.items() if "embed_tokens" in name)
    assert not any("audio" in name for name in gradients)


@pytest.mark.parametrize("frozen", [False, True], ids=["unfrozen", "frozen"])
def test_an_image_is_encoded_once_for_its_group(folder, frozen):
    policy = load(folder, freeze_vision=frozen)
    prompts, passes = prompts_for(folder)[:2], vision.count_tower_passes(policy)
    with LocalEngine(policy, slots=3, prefill_tokens=64).serving(0) as sample:
        sample([Request(p.tokens, (1, 2, 3, 4), p.images) for p in prompts], SamplingParams(3))
    assert len(passes) == 2
    accumulate(policy, episodes_for(prompts), budget=1)
    assert len(passes) == (2 if frozen else 4)


@pytest.mark.parametrize("replayed", [True, False])
def test_the_sampler_agrees_with_the_stock_model_and_the_trainer(folder, replayed, monkeypatch):
    policy = load(folder)
    if not replayed:
        monkeypatch.setattr(decode_step, "may_capture", lambda *_: False)
    elif policy.hardware.matmul.native and "moe" not in folder:  # Routing depends on the data.
        assert decode_step.may_capture(policy)
    prompts, plain = prompts_for(folder), vision.plain_model(folder)
    requests = [Request(p.tokens, (n, n + 10, n + 20), p.images) for n, p in enumerate(prompts)]
    with LocalEngine(policy, slots=4, prefill_tokens=200).serving(0) as sample:
        # Prompts then find part of their tokens cached, or all of them.
        earlier = [
            Request(prompts[0].tokens[:2], (0,)),
            Request((*prompts[1].tokens, 5), (0,), prompts[1].images),
        ]
        sample(earlier, SamplingParams(1))
        groups = sample(requests, SamplingParams(8, frozenset(range(4, 10))))
    pairs = [(p, response) for p, group in zip(prompts, groups, strict=True) for response in group]
    episodes = [episode_of(p.tokens, r.tokens, p.images) for p, r in pairs]
    for (prompt, response), ours in zip(pairs, score_each(policy, episodes, 90), strict=True):
        hf_model = vision.plain_logprobs(plain, folder, prompt, response.tokens)
        assert response.logprobs == pytest.approx(hf_model.tolist(), abs=2e-4)
        assert response.logprobs == pytest.approx(ours.tolist(), abs=2e-4)


def test_a_later_turn_shows_another_image_and_the_cache_holds_half_of_one(folder):
    policy, plain = load(folder), vision.plain_model(folder)
    first = vision.encode(folder, "a" * 18 + "<image>what?", noise(0))
    second = vision.encode(folder, "<image>and?", noise(1, 16, 24))
    engine, params = LocalEngine(policy, slots=2, prefill_tokens=400), SamplingParams(4)
    with engine.serving(0) as sample:
        ((reply,),) = sample([Request(first.tokens, (0,), first.images)], params)
        said = tuple(token for token in reply.tokens if token != PLACEHOLDER)
        later = second._replace(
            tokens=first.tokens + said + second.tokens, images=first.images + second.images
        )
        ((response,),) = sample([Request(later.tokens, (1,), later.images)], params)
    expected = vision.plain_logprobs(plain, folder, later, response.tokens)
    assert response.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    (trained,) = score_each(policy, [episode_of(later.tokens, response.tokens, later.images)], 512)
    assert response.logprobs == pytest.approx(trained.tolist(), abs=1e-4)

    middle, match = first.tokens.index(PLACEHOLDER) + 2, ModelRunner._match
    with engine.serving(0) as sample:
        sample([Request(first.tokens, (0,), first.images)], params)
        # This is what is left of a prompt whose later pages were evicted.
        with patch.object(ModelRunner, "_match", lambda *a: match(a[0], a[1], a[2][:middle])):
            ((again,),) = sample([Request(later.tokens, (1,), later.images)], params)
    assert again.logprobs == pytest.approx(response.logprobs, abs=1e-4)


def test_the_tokens_are_the_stock_processors_in_any_process(folder):
    processor = loads(dumps(spec_for(folder).processor))
    prompt = vision.encode(folder, "a<image>\n<image>b", noise(0), noise(1, 8, 32))
    images = [[image.open() for image in prompt.images]]
    stock = processor.hf_processor(text=[prompt.text], images=images, add_special_tokens=False)
    assert [*map(int, stock["input_ids"][0])] == list(prompt.tokens)


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_a_scalar_head_reads_the_same_model_and_is_saved(folder, lora, tmp_path):
    if "gemma4" in folder or "moe" in folder:
        pytest.skip("transformers has no scoring head for it")
    source = spec_for(folder, value_head=True, lora=lora)
    critic, _ = load_policy(source, choose_hardware("cpu", "fp32"), 512)
    episodes = episodes_for(prompts_for(folder))
    tree = build_batch(episodes).tree
    torch.testing.assert_close(critic.read(tree), tiny.load(folder)[0].read(tree))
    update(worker_for(critic), episodes, CROSS_ENTROPY, lr=1e-2)
    save_policy(critic, source, tmp_path)
    values = torch.cat(score_each(critic, episodes, 4096))
    resumed, _ = load_policy(source.resumed_from(tmp_path), critic.hardware, 512, seed=1)
    for loaded in (resumed, load_frozen(open_trained(str(tmp_path)), "cpu")):
        assert torch.equal(torch.cat(score_each(loaded, episodes, 4096)), values)


def test_a_model_that_the_shortcuts_do_not_reproduce_is_refused(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(ImageEncoder, "_position_offsets", lambda *_: None)
    with pytest.raises(InputError, match="cannot train qwen2_5_vl models"):
        tiny.load(vision.model_folder("qwen2_5_vl", tmp_path_factory))


def test_a_model_whose_images_are_read_causally_by_mistake_is_refused(
    tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(ImageEncoder, "looks_ahead", lambda *_: False)
    with pytest.raises(InputError, match="cannot train gemma3 models"):
        load(vision.model_folder("gemma3", tmp_path_factory))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (None, {"freeze_vision": True}, "model.freeze_vision: .* reads only text"),
        (None, {"processor": {"max_pixels": 9}}, "model.processor: .* reads only text"),
        ("qwen2_5_vl", {"processor": {"max_pixel": 9}}, "processor.max_pixel: .*max_pixels"),
        ("qwen2_5_vl", {"processor": {"crop_size": 9}}, "processor.crop_size: .*no such"),
        ("gemma3", {"processor": {"do_pan_and_scan": True}}, "do_pan_and_scan: .*no such"),
        ("gemma4", {"processor": {"image_seq_length": 70}}, "image_seq_length: .*no such"),
        ("gemma4", {"processor": {"max_soft_tokens": 71}}, "model.processor: .*must be one of"),
        ("idefics3", {"processor": {"image_seq_len": 5}}, "model.processor: .*sizes agree"),
        (
            "idefics3",
            {"freeze_vision": True, "lora": {"target_modules": ["fc1"]}},
            "'fc1' is in the vision tower",
        ),
    ],
)
def test_settings_that_cannot_act_are_refused(
    kind, settings, message, model_folder, tmp_path_factory
):
    with pytest.raises(InputError, match=message):
        tiny.load(
            vision.model_folder(kind, tmp_path_factory) if kind else model_folder(), **settings
        )


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_the_prediction_counts_the_tower(folder, lora):
    activations = []
    for frozen in (True, False):
        policy = load(folder, lora=lora, freeze_vision=frozen)
        shape = measure_shape(spec_for(folder, lora=lora, freeze_vision=frozen))
        trained = (math.prod(p.shape) for p in policy.parameters() if p.requires_grad)
        assert shape.trainable == sum(trained) and shape.fusable
        footprint = MemoryEstimate(shape, policy.hardware, "none")
        activations.append(footprint.parts(Workload(512, 64, False))["activations"])
    assert activations[1] > 1.5 * activations[0]
