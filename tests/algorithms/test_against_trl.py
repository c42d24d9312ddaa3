"""The first five steps, beside TRL's on the same rows."""

import datasets
import peft
import pytest
import trl

import burnish
from tests.helpers import tiny
from tests.helpers.trl_runs import BATCH, CHATS, PAIRS, STEPS, TEMPLATE, assert_same

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("base"))
    tiny.tokenizer(TEMPLATE).save_pretrained(folder)
    return folder


def ours(model, rows, method, output, lora=None):
    recipe = {
        "model": {"name": model, "lora": lora},
        "method": method,
        "data": {"train": rows, "shuffle": False},
        "train": {"steps": STEPS, "batch_size": BATCH, "micro_batch_tokens": 40},
        "optimizer": {"lr": 1e-3},
        "device": "cpu",
        "precision": "fp32",
        "output": output,
    }
    return burnish.train(recipe).metrics


def theirs(kind, model, rows, output, accumulation=1, **settings):
    config = getattr(trl, f"{kind}Config")(
        output,
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=BATCH // accumulation,
        gradient_accumulation_steps=accumulation,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        max_steps=STEPS,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    rows, tokenizer = datasets.Dataset.from_list(rows), tiny.tokenizer(TEMPLATE)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=config, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train()
    return trainer.state.log_history[:STEPS]


@pytest.mark.parametrize("train_on", ["assistant", "everything"])
def test_sft(base, tmp_path, train_on):
    expected = theirs(
        "SFT", base, CHATS, tmp_path / "trl", 2, assistant_only_loss=train_on == "assistant"
    )
    assert_same(
        ours(base, CHATS, {"name": "sft", "train_on": train_on}, tmp_path / "run"), expected
    )


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"use_dora": True}], ids=["lora", "rslora", "dora"]
)
def test_sft_continuing_an_adapter(base, tmp_path, options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **options)
    model = peft.get_peft_model(tiny.plain(base), config)
    model.save_pretrained(tmp_path / "adapter")
    got = ours(tmp_path / "adapter", CHATS, {"name": "sft"}, tmp_path / "run", lora={})
    assert_same(got, theirs("SFT", model, CHATS, tmp_path / "trl", assistant_only_loss=True))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ({}, {}),
        ({"loss": "ipo", "beta": 0.5}, {"loss_type": "ipo", "beta": 0.5}),
        ({"loss": "hinge", "beta": 0.02}, {"loss_type": "hinge", "beta": 0.02}),
        ({"length_average": True}, {"loss_type": "sigmoid_norm"}),
        ({"sft_weight": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    ],
    ids=["sigmoid", "ipo", "hinge", "length-averaged", "with sft"],
)
def test_dpo(base, tmp_path, method, settings):
    expected = theirs("DPO", base, PAIRS, tmp_path / "trl", **settings)
    got = ours(base, PAIRS, {"name": "dpo", **method}, tmp_path / "run")
    assert_same(got, expected)
    if not method:
        margins = [line["rewards/margins"] for line in expected]
        assert [line["margin"] for line in got] == pytest.approx(margins, abs=1e-4)
