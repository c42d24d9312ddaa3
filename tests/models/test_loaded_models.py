"""Models that the caller has already loaded, against plain transformers and PEFT."""

import copy
import pickle
import shutil

import peft
import pytest
import torch
import transformers

from burnish import InputError
from burnish.batch import Episode, build_batch
from burnish.models import choose_hardware, load_frozen, load_policy, open_loaded, open_trained
from tests.helpers import tiny, vision
from tests.helpers.saving import save_policy

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[1, 20, 21, 22, 9, 8, 30, 2]])
BATCH = build_batch([Episode([1, *TOKENS[0, 1:].tolist()])])
SIZES = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    choose_hardware("cpu", "fp32")  # It loads the compiled kernels from the usual cache.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/burnish/snapshots"


@torch.no_grad()
def edited(folder, **options):
    model = tiny.plain(folder, **options)
    model.get_input_embeddings().weight.mul_(1.5)
    return model


@torch.no_grad()
def logprobs(model):
    logits = model(input_ids=TOKENS).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, TOKENS[0, 1:, None])[:, 0]


def load(spec, precision="fp32"):
    return load_policy(spec, choose_hardware("cpu", precision), 64)[0]


def train(policy):
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    (-policy.train()(BATCH).logprobs.sum()).backward()
    torch.optim.SGD(trained, lr=1e-3).step()
    return policy.eval()


def assert_scores(policy, expected):
    torch.testing.assert_close(policy(BATCH).logprobs.detach(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_the_object_is_trained_in_place_as_plain_torch_would(model_folder, tmp_path, kind):
    model = edited(model_folder(kind), attn_implementation="eager")
    frozen = model.get_input_embeddings().weight.requires_grad_(False)
    start, values, naive = logprobs(model), frozen.clone(), copy.deepcopy(model)
    (naive(TOKENS, labels=TOKENS).loss * (TOKENS.shape[1] - 1)).backward()
    torch.optim.SGD(naive.parameters(), lr=1e-3).step()

    spec = open_loaded(model, None, {})
    sent = pickle.dumps(spec)
    policy = train(load(spec))

    assert policy.supports_packing and torch.equal(frozen, values)
    assert logprobs(model).sum() > start.sum() + 0.1
    torch.testing.assert_close(logprobs(model), logprobs(naive), atol=1e-4, rtol=1e-4)
    prompts, options = TOKENS[:, :6].view(2, 3), {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.generate(prompts, **options), naive.generate(prompts, **options))
    for later in (load(spec), load(pickle.loads(sent))):
        assert_scores(later, start)
        assert not later.hf_model.get_input_embeddings().weight.requires_grad
    save_policy(policy, spec, tmp_path / "saved")
    assert_scores(load(spec.resumed_from(tmp_path / "saved")), logprobs(naive))


def test_a_new_adapter_names_a_base_with_the_edited_weights(model_folder, tmp_path):
    original = shutil.copytree(model_folder(), tmp_path / "original")
    model = edited(original)
    start, spec = logprobs(model), open_loaded(model, tiny.tokenizer(), {"lora": {"rank": 4}})
    policy, other_rank = load(spec), load(spec)
    assert all(map(torch.equal, policy.parameters(), other_rank.parameters()))
    save_policy(train(policy), spec, tmp_path / "adapter")
    shutil.rmtree(original)

    assert logprobs(model).sum() > start.sum()
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logprobs(saved), logprobs(model))
    assert_scores(load_frozen(open_trained(str(tmp_path / "adapter")), "cpu"), logprobs(model))
    with pytest.raises(InputError, match="has adapter layers"):
        open_loaded(model, tiny.tokenizer(), {})


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": False},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [20]},
    ],
    ids=str,
)
def test_a_peft_model_goes_on_training_its_adapter(model_folder, tmp_path, options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(edited(model_folder("qwen3")), config).eval()
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data.mul_(1.1)
    with model.disable_adapter():
        base = logprobs(model)
    start, spec = logprobs(model), open_loaded(model, None, {})
    save_policy(train(load(spec)), spec, tmp_path / "adapter")

    assert logprobs(model).sum() > start.sum()
    assert_scores(load(spec), start)
    torch.testing.assert_close(logprobs(tiny.plain(spec.base.name)), base)
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logprobs(saved), logprobs(model))
    with model.disable_adapter():
        assert torch.equal(logprobs(model), base)


def test_mixed_precision_keeps_the_exact_weights_as_masters(model_folder):
    model = edited(model_folder())
    exact = model.model.norm.weight.detach().clone()
    _, masters = load_policy(open_loaded(model, None, {}), choose_hardware("cpu", "bf16"), 64)
    assert torch.equal(masters["model.model.norm.weight"], exact)
    assert model.dtype == torch.bfloat16 and logprobs(model).isfinite().all()


def test_a_vision_language_model_keeps_its_processor(tmp_path_factory):
    folder = vision.model_folder("idefics3", tmp_path_factory)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    policy = load(open_loaded(model, None, {}))
    assert policy.vision and {*policy.parameters()} == {*model.parameters()}


def test_equal_models_share_a_snapshot(model_folder, cache):
    for model in (tiny.plain(model_folder()), tiny.plain(model_folder()), edited(model_folder())):
        open_loaded(model, None, {})
    assert len(list(cache.iterdir())) == 2


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]), **options)


def offloaded(model):
    model.model.norm.to("meta")
    return model


def shortened(model):
    del model.model.layers[1]
    return model


def quantized(model):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    return tiny.plain(model.name_or_path, quantization_config=config, device_map={"": "cpu"})


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda model: model.lm_head, {}, "Expected a transformers model"),
        (quantized, {}, "loaded quantized"),
        (offloaded, {}, "not on one device"),
        (shortened, {}, "starting with model.layers.1"),
        (lambda model: model.model, {}, "not the llama language model"),
        (lambda model: model.requires_grad_(False), {}, "All of the model is frozen"),
        (lambda model: type(model)(transformers.LlamaConfig(**SIZES)), {}, "Pass the model's tok"),
        (lambda model: model, {"quantization": "nf4"}, "model.quantization: it cannot apply"),
        (lambda model: model, {"lora": {"rnak": 2}}, "Did you mean 'lora.rank'"),
        (adapted, {"lora": {"rank": 2}}, "has an adapter already"),
        (lambda model: adapted(model, adapter_name="mine"), {}, "exactly one adapter"),
        (lambda model: adapted(model).requires_grad_(True), {}, "would not be saved"),
    ],
)
def test_what_cannot_be_trained_is_explained(model_folder, change, settings, message):
    with pytest.raises(InputError, match=message):
        open_loaded(change(tiny.plain(model_folder())), None, settings)
