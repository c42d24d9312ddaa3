"""One YAML file, trained for five steps by TRL and, once imported, by Burnish."""

import json

import datasets
import pytest
import trl
import yaml

import burnish
from tests.helpers import tiny
from tests.helpers.trl_runs import CHATS, PAIRS, STEPS, TEMPLATE, assert_same

pytestmark = pytest.mark.slow

LABELED = [
    {
        "prompt": pair["prompt"],
        "completion": pair["chosen" if n % 3 else "rejected"],
        "label": n % 3 > 0,
    }
    for n, pair in enumerate(PAIRS)
]
# The schedule, the clipping and the tokens that are trained are left to TRL's defaults.
SHARED = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": STEPS,
    "learning_rate": 1e-3,
    "weight_decay": 0.5,
    "adam_beta2": 0.9,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}
IN_ORDER = {"train_sampling_strategy": "sequential"}
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, **IN_ORDER}
CASES = {
    "sft": (CHATS, ACCUMULATED),
    "dpo": (PAIRS, ACCUMULATED | {"beta": 0.3, "lr_scheduler_type": "cosine"}),
    "kto": (LABELED, {"per_device_train_batch_size": 4, "undesirable_weight": 1.5}),
}


@pytest.mark.parametrize("method", CASES)
def test_an_imported_config_gives_trls_losses(tmp_path, method):
    rows, own = CASES[method]
    model = tiny.save_model(tmp_path / "base", max_position_embeddings=1024)
    tiny.tokenizer(TEMPLATE).save_pretrained(model)
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {"model_name_or_path": model, "dataset_name": str(data), **SHARED, **own}
    config["output_dir"] = str(tmp_path / "theirs")
    (file := tmp_path / f"{method}.yaml").write_text(yaml.safe_dump(config))

    classes = (trl.ScriptArguments, trl.ModelConfig, getattr(trl, f"{method.upper()}Config"))
    *_, arguments = trl.TrlParser(classes).parse_args_and_config(["--config", str(file)])
    trainer = getattr(trl, f"{method.upper()}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(TEMPLATE),
    )
    trainer.train()

    overrides = [f"output={tmp_path / 'ours'}"]
    if method == "kto":  # Both tools always shuffle these, so Burnish gets them in TRL's order.
        datasets.Dataset.from_list(rows).shuffle(seed=arguments.seed).to_json(data)
        overrides.append("data.shuffle=false")
    imported = burnish.import_config(file, overrides)
    assert_same(burnish.train(imported.settings).metrics, trainer.state.log_history[:STEPS])
