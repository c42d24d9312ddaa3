"""The optimizers and their low-precision state, against torch and bitsandbytes."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import burnish
from burnish.config.schema import OptimizerConfig
from burnish.models import Hardware
from burnish.models.matmul import Matmul
from burnish.models.nf4 import import_bitsandbytes
from burnish.trainer.optimizer import Optimizer, check_optimizer
from tests.helpers import reference, tiny
from tests.helpers.compiling import no_device_reads
from tests.helpers.training import outcome, write_rows


@pytest.mark.parametrize("rounded", ["moment_dtype", "gradient_dtype"])
def test_rounded_state_equals_torchs_adamw_rounded_by_hand(rounded):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 8, bias=False)
    own = Optimizer(layer, {}, OptimizerConfig(**{rounded: "bf16"}))
    by_hand, exact = (layer.weight.detach().clone().requires_grad_() for _ in range(2))
    theirs = torch.optim.AdamW([by_hand, exact], lr=0.1, weight_decay=0, fused=True)
    for _ in range(5):
        exact.grad = gradient = torch.randn(8, 64)
        own.step({"weight": gradient.clone()}, 0.1, 1.0)
        by_hand.grad = gradient.bfloat16().float() if rounded == "gradient_dtype" else gradient
        theirs.step()
        for key in ("exp_avg", "exp_avg_sq") if rounded == "moment_dtype" else ():
            unrounded, stored = theirs.state[by_hand][key], own.moments[f"weight.{key}"].float()
            torch.testing.assert_close(stored, unrounded, rtol=2**-7, atol=0)  # Either neighbour.
            unrounded.copy_(stored)
    torch.testing.assert_close(layer.weight, by_hand, atol=1e-6, rtol=0)
    assert (layer.weight - exact).abs().max() > 1e-4
    assert {m.itemsize for m in own.moments.values()} == {2 if rounded == "moment_dtype" else 4}


def test_a_step_reads_no_value_and_buckets_change_no_bit(monkeypatch):
    def stepped(bucket):
        monkeypatch.setattr("burnish.trainer.optimizer._BUCKET", bucket)
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).bfloat16()
        masters = {name: p.detach().float() for name, p in model.named_parameters()}
        optimizer = Optimizer(model, masters, OptimizerConfig())
        with no_device_reads(monkeypatch):
            optimizer.step({name: torch.randn_like(m) for name, m in masters.items()}, 0.1, 3.0)
        return masters, model.state_dict()

    torch.testing.assert_close(stepped(1), stepped(2**26), atol=0, rtol=0)


def test_sgd_is_torchs():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 8)
    plain = copy.deepcopy(layer)
    own = Optimizer(layer, {}, OptimizerConfig(name="sgd", lr=0.1, weight_decay=0.3))
    groups = [{"params": [plain.weight], "weight_decay": 0.3}, {"params": [plain.bias]}]
    theirs = torch.optim.SGD(groups, lr=0.1)
    for _ in range(3):
        plain.weight.grad, plain.bias.grad = torch.randn(8, 64), torch.randn(8)
        own.step({name: 4 * p.grad for name, p in plain.named_parameters()}, 0.1, divisor=4.0)
        theirs.step()
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("setting", "share"), [("moment_dtype=bf16", 0.5), ("name=sgd", 0)])
def test_smaller_state_is_planned_for_and_resumes_exactly(recipe, setting, share):
    small = f"optimizer.{setting}"
    whole, less = (burnish.plan(recipe, own).memory.get("optimizer", 0) for own in ([], [small]))
    assert less == share * whole < whole
    burnish.train(recipe, [small, "output=straight"])
    burnish.train(recipe, [small, "train.steps=2"])
    burnish.train(recipe, [small])
    assert outcome("run") == outcome("straight")


def test_a_critic_under_sgd_needs_its_own_rate(recipe):
    settings = ["method.name=ppo", "optimizer.name=sgd"]
    with pytest.raises(burnish.InputError, match=r"method\.critic\.lr"):
        burnish.load_recipe(recipe, settings)
    assert burnish.load_recipe(recipe, [*settings, "method.critic.lr=0.1"]).method.critic.lr == 0.1


def test_bf16_moments_decay_with_the_default_betas(offline):
    """A character that only the first row has leaves its embedding's second moment to decay."""
    write_rows("texts.jsonl", [{"text": "zzz"}] + [{"text": "abab"}] * 40)
    settings = [f"model.name={tiny.save_model('untied', tie_word_embeddings=False)}"]
    settings += ["data={train: texts.jsonl, shuffle: false}", "train.batch_size=1"]
    moments = []
    for steps in (1, 41):
        burnish.train(offline(), [*settings, "optimizer.moment_dtype=bf16", f"train.steps={steps}"])
        stored = load_file(Path(f"run/checkpoints/step-{steps}/optimizer.safetensors"))
        (table,) = (v for k, v in stored.items() if k.endswith("embed_tokens.weight.exp_avg_sq"))
        moments.append(table[tiny.VOCABULARY.index("z")].double())
    assert (moments[1] / moments[0]).mean() == pytest.approx(0.999**40, abs=0.005)


NEW = ["adamw8bit", "muon"]
ADAM = {"lr": 1e-3, "eps": 1e-4, "betas": (0.8, 0.99), "weight_decay": 0.5}
PAIRS = reference.random_pairs()
EPISODES = [episode.with_values(weight=0.1) for episode in reference.episodes_of(PAIRS)]


def library_optimizers(name, model):
    """Set them up as their own documentation and transformers' Trainer do."""
    named = dict(model.named_parameters())
    if name == "muon":
        hidden = [p for key, p in named.items() if ".layers." in key and p.ndim == 2]
        muon = torch.optim.Muon(hidden, 1e-3, 0.5, adjust_lr_fn="match_rms_adamw")
        return [muon, torch.optim.AdamW([*{*named.values()} - {*hidden}], **ADAM)]
    import_bitsandbytes()
    from bitsandbytes.optim import AdamW8bit

    table = named.pop("model.embed_tokens.weight")
    return [AdamW8bit(named.values(), **ADAM), torch.optim.AdamW([table], **ADAM)]


def assert_moved_alike(ours, theirs, start):
    """Rounding to 8 bits, or Muon's to bf16, turns a last-digit difference into a larger one."""
    for key, before in start.items():
        assert (ours[key] - theirs[key]).norm() < 0.05 * (theirs[key] - before).norm(), key


@pytest.mark.parametrize("name", NEW)
def test_training_equals_the_librarys_optimizer_on_plain_transformers(name, tmp_path):
    folder = tiny.save_model(tmp_path, tie_word_embeddings=False, vocab_size=128)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    fed, start = copy.deepcopy(plain), copy.deepcopy(plain.state_dict())
    settings = {"name": name, **ADAM, "no_decay": [], "max_grad_norm": 2.0}
    trainer = burnish.Trainer(folder, optimizer=settings, precision="fp32")
    optimizers = [*library_optimizers(name, plain), *library_optimizers(name, fed)]
    for _ in range(4):
        plain.zero_grad()
        (-0.1 * torch.cat(reference.logprobs(plain, PAIRS)).sum()).backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 2.0) > 2.0
        trainer.forward_backward(EPISODES)
        gradients = copy.deepcopy(trainer.worker.gradients.by_name)
        norm = trainer.optim_step().grad_norm
        for key, weight in fed.named_parameters():
            weight.grad = gradients[f"model.{key}"] / (norm / 2.0)
        for optimizer in optimizers:
            optimizer.step()
    ours = trainer.worker.policy.hf_model.state_dict()
    torch.testing.assert_close(ours, fed.state_dict(), atol=1e-6, rtol=0)
    assert_moved_alike(ours, plain.state_dict(), start)


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_text", "gpt2"])
def test_muon_orthogonalizes_each_hidden_matrix_and_each_expert(model_folder, kind):
    trainer = burnish.Trainer(model_folder(kind), optimizer={"name": "muon"}, precision="fp32")
    weights = trainer.worker.optimizer.parameters
    start = {key: weight.detach().clone() for key, weight in weights.items()}
    gradients = {key: torch.randn_like(weight) for key, weight in start.items()}
    trainer.worker.optimizer.step(gradients, 0.1, 1.0)
    for key, weight in weights.items():
        is_hidden = any(part in key for part in ("_proj", "c_attn", "c_fc")) and weight.ndim > 1
        assert (f"{key}.momentum" in trainer.worker.optimizer.moments) == is_hidden, key
        if is_hidden:
            last = start[key].view(-1, *weight.shape[-2:])[-1]
            last.grad = gradients[key].view(-1, *last.shape)[-1]
            torch.optim.Muon([last], 0.1, 0.0, adjust_lr_fn="match_rms_adamw").step()
            assert torch.equal(weight.view(-1, *last.shape)[-1], last), key


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"precision": "fp32", "value_head": True}),
        ("llama", {"precision": "bf16"}),
        ("llama", {"precision": "bf16-pure"}),
        ("llama", {"precision": "fp16", "lora": {"rank": 64}}),
        ("llama", {"precision": "fp32", "lora": {"rank": 64}, "quantization": "nf4"}),
        ("mxfp4", {"precision": "bf16", "lora": {"rank": 64}}),
    ],
)
def test_a_trainer_learns_and_resumes_exactly(model_folder, tmp_path, name, kind, options):
    def losses(trainer):
        found = []
        for _ in range(3):
            found.append(trainer.forward_backward(EPISODES).loss)
            assert not trainer.optim_step(1e-3).skipped
        return found

    make = partial(burnish.Trainer, model_folder(kind), **options)
    first, second = (make(optimizer={"name": name}) for _ in range(2))
    early = losses(first)
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    assert (late := losses(first)) == losses(second)
    assert late[-1] < early[-1] < early[0]
    moments = [trainer.worker.optimizer.moments for trainer in (first, second)]
    torch.testing.assert_close(*moments, atol=0, rtol=0)
    assert any(key.endswith(("momentum", "absmax1")) for key in moments[0])
    with pytest.raises(burnish.InputError, match="was not trained with adamw,"):
        make().load_state(tmp_path / "state")


@pytest.mark.parametrize("name", NEW)
def test_the_state_is_planned_for_and_a_run_resumes_exactly(offline, name):
    recipe, chosen = offline(), f"optimizer.name={name}"
    burnish.train(recipe, [chosen, "output=straight"])
    burnish.train(recipe, [chosen, "train.steps=2"])
    burnish.train(recipe, [chosen])
    for path in ("model/model.safetensors", "checkpoints/step-4/optimizer.safetensors"):
        assert Path("run", path).read_bytes() == Path("straight", path).read_bytes()
    stored = sum(state.nbytes for state in load_file(Path("run", path)).values())
    planned = burnish.plan(recipe, [chosen, "output=other"]).memory["optimizer"]
    assert planned == pytest.approx(stored, rel=0.02)
    assert planned < 0.6 * burnish.plan(recipe, ["output=other"]).memory["optimizer"]


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("parallel={processes: 2, shard: full}", "{} needs each weight whole"),
        ("parallel={processes: 2, strategy: deepspeed, stage: 1}", "{} needs each weight whole"),
        ("optimizer.moment_dtype=bf16", "setting of adamw, not of {}"),
    ],
)
def test_what_cannot_work_is_refused_by_name(offline, name, setting, message):
    with pytest.raises(burnish.InputError, match=message.format(name)):
        burnish.load_recipe(offline(), [f"optimizer.name={name}", setting])


def test_8_bits_are_refused_on_mps():
    hardware = Hardware(torch.device("mps"), "fp32", Matmul())
    with pytest.raises(burnish.InputError, match="no adamw8bit for mps"):
        check_optimizer(OptimizerConfig(name="adamw8bit"), hardware)


def trained_with_each(model, folder, parallel):
    for name in NEW:
        options = {"optimizer": {"name": name, **ADAM}, "precision": "fp32"}
        if parallel:
            with pytest.raises(burnish.InputError, match=f"{name} needs each weight whole"):
                burnish.Trainer(model, parallel={"shard": "full"}, **options)
        for resumes in (False, True):
            with burnish.Trainer(model, parallel=parallel, **options) as trainer:
                if resumes:
                    trainer.load_state(folder / name)
                trainer.forward_backward(EPISODES)
                trainer.optim_step()
                trainer.save_state(folder / name)


@pytest.mark.slow
def test_unsharded_processes_give_what_one_process_gives(model_folder, tmp_path):
    model, alone, shared = Path(model_folder()), tmp_path / "one", tmp_path / "two"
    trained_with_each(model, alone, None)
    burnish.launch(partial(trained_with_each, model, shared, {"shard": "none"}), 2, device="cpu")
    for name in NEW:
        folders = shared / name, alone / name, model
        assert_moved_alike(*(load_file(folder / "model.safetensors") for folder in folders))
