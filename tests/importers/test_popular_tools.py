"""Configs of TRL, Unsloth, Axolotl, LLaMA-Factory and verl."""

import json
import re
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import burnish
from burnish.config.fields import setting_names
from burnish.config.serialization import parse_yaml
from burnish.importers import axolotl, llama_factory, trl, verl
from burnish.importers.table import translate
from tests.helpers.importer_checks import lookup
from tests.helpers.paths import ROOT

AXOLOTL = "base_model: m\nlearning_rate: 1e-4\n"
ROWS = "datasets: [{path: rows.jsonl, type: chat_template}]\n"
FACTORY = "model_name_or_path: m\ndataset: a\ntemplate: qwen\n"
VERL = "python3 -m verl.trainer.main_ppo actor_rollout_ref.model.path=m data.train_files=t.parquet "
GRPO = "trl grpo --model_name_or_path m --dataset_name d --reward_funcs my.scores.length "
UNSLOTH = """
from unsloth import FastLanguageModel, is_bfloat16_supported
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
n = 4096
model, tokenizer = FastLanguageModel.from_pretrained("m", max_seq_length=n, token="neverprintme")
model = FastLanguageModel.get_peft_model(model, r=32)
rows = load_dataset("me/chats", split="train[:100]").map(tidy)
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    define(a={"file_name": "a.json"})


def define(**datasets):
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps(datasets))


def imported(content, *overrides, name="config"):
    Path(name).write_text(dedent(content))
    return burnish.import_config(name, overrides)


def check(result, expected):
    """`expected` is YAML, in which null stands for a setting that is left at Burnish's default."""
    wanted = parse_yaml(f"{{{expected}}}", "expected")
    assert {name: lookup(result.settings, name) for name in wanted} == wanted


def fields_with(result, fate):
    return {note.field for note in result.notes if note.fate == fate}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "trl sft --model_name_or_path m --dataset_name d --use_peft",
            "optimizer: {lr: 2e-5, schedule: linear}, method.train_on: everything,"
            "train: {epochs: 3, batch_size: 8, max_length: 1024, seed: 42}, data.truncate: token,"
            "model.lora: {rank: 16, alpha: 32, dropout: 0.05, target_modules: [q_proj, v_proj]}",
        ),
        (
            "torchrun --nproc_per_node 4 --nnodes 2 dpo.py --model_name_or_path m --use_peft \\\n"
            " --gradient_accumulation_steps 2 --loss_type ipo sft --loss_weights 2 0.5 --no_bf16",
            "train.batch_size: 128, parallel.processes: 8, model.lora.dropout: null,"
            "precision: fp32,"
            "method: {name: dpo, beta: 0.1, loss: ipo, sft_weight: 0.5, preference_weight: 2}",
        ),
        (
            "model_name_or_path: m\ndesirable_weight: 2\nmax_length: null\nmax_grad_norm: 0",
            "method.name: kto, data.shuffle: null, train.max_length: null,"
            "optimizer: {lr: 1e-6, schedule: linear, max_grad_norm: null}",
        ),
        (
            "model_name_or_path: m\npacking: true\nlr_scheduler_type: constant\nwarmup_steps: 9",
            "optimizer: {lr: 2e-5}",
        ),
        (
            "trl sft --model_name_or_path m --warmup_steps 0.1 --max_steps 200 --save_steps 0.1 "
            "--lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{\"min_lr\": 1e-5}'",
            "optimizer: {lr: 2e-5, schedule: cosine, min_lr_ratio: 0.5, warmup_ratio: 0.1},"
            "train.save_every: 20, train.epochs: null",
        ),
        (
            # 8 x 8 completions are 16 prompts, and make 4 updates in each of 2 passes.
            GRPO + "--gradient_accumulation_steps 2 --steps_per_generation 8 --num_generations 4 "
            "--num_iterations 2 --max_steps 80 --warmup_steps 8 --beta 0.04 --loss_type grpo",
            "train.batch_size: 16, train.steps: 10, optimizer.warmup_steps: 8,"
            "reward: [my/scores.py:length], method: {name: grpo, group_size: 4, updates: 4, "
            "epochs: 2, clip_dual: null, average: sequence, kl: {coef: 0.04, estimator: k2}}",
        ),
        (
            GRPO + "accuracy_reward --reward_weights 0.5 1 --loss_type cispo --scale_rewards False",
            "reward: [{source: 'my/scores.py:length', weight: 0.5}, math], method.clip_low: 1,"
            "method.clip_high: 4, method.divide_by_std: false, method.kl: null",
        ),
        (
            GRPO.replace("grpo", "rloo"),
            "method: {name: rloo, group_size: 2, average: sequence_sum,"
            " kl: {coef: 0.05, where: reward}}, train.batch_size: 4",
        ),
        (
            AXOLOTL + ROWS,
            "optimizer: {lr: 1e-4, schedule: cosine, warmup_ratio: 0.03}, method: {name: sft},"
            "train: {epochs: 1, batch_size: 1, max_length: 512, seed: 42}, data.truncate: never",
        ),
        (
            AXOLOTL + ROWS + "adapter: qlora\nlora_r: 4\nlora_alpha: 8\nlora_target_linear: true\n"
            "warmup_steps: 0\nval_set_size: 0.1\nevals_per_epoch: 4\ntrain_on_inputs: true\n"
            "optimizer: paged_adamw_8bit\nbf16: auto",
            "model.lora: {rank: 4, alpha: 8}, model.quantization: nf4, eval.every_epochs: 0.25,"
            "optimizer: {name: adamw8bit, lr: 1e-4, schedule: cosine}, precision: null,"
            "method.train_on: everything",
        ),
        (
            AXOLOTL + "datasets:\n- {path: me/d, name: en, split: extra, field_messages: turns}\n"
            "- {path: json, data_files: b.json, type: {field_instruction: q, field_output: a}}\n"
            "test_datasets: [{path: me/e, split: train}]",
            "data.train: [{path: me/d, config: en, split: extra, columns: {messages: turns}},"
            " {path: b.json, columns: {prompt: q, answer: a}}],"
            "data.eval: {path: me/e, split: train}",
        ),
        (
            AXOLOTL + ROWS + "rl: kto\nrl_beta: 0.5\nmicro_batch_size: 2",
            "method: {name: kto, beta: 0.5, desirable_weight: 1}, data.truncate: null",
        ),
        (AXOLOTL + ROWS + "rl: ipo", "method: {name: dpo, beta: 0.1, loss: ipo}"),
        (AXOLOTL + ROWS + "rl: simpo\nrl_beta: 2.5", "method: {name: simpo, beta: 2.5}"),
        (
            AXOLOTL + ROWS + "rl: grpo\nmicro_batch_size: 8\n"
            "trl: {num_generations: 4, beta: 0.01, reward_funcs: [r.f], temperature: 0.7}",
            "train.batch_size: 2, method.kl.coef: 0.01, reward: ['r.py:f'], train.max_length: null,"
            "sampling: {max_new_tokens: 512, temperature: 0.7}",
        ),
        (
            FACTORY,
            "model.lora: {rank: 8}, optimizer: {lr: 5e-5, schedule: linear}, precision: fp32,"
            "train: {epochs: 3, batch_size: 8, max_length: 2048, seed: 42}, method: {name: sft},"
            "data: {train: data/a.json, truncate: token}",
        ),
        (
            FACTORY + "stage: dpo\npref_ftx: 0.3\nlora_dropout: 0.1\nquantization_bit: 4",
            "method: {name: dpo, beta: 0.1, sft_weight: 0.3, sft_average: sequence},"
            "model.lora: {rank: 8}, model.quantization: nf4",
        ),
        (
            FACTORY + "stage: dpo\npref_loss: simpo\nfinetuning_type: full\nuse_muon: true",
            "method: {name: simpo, beta: 0.1}, model.lora: null, optimizer.name: muon",
        ),
        (FACTORY + "adapter_name_or_path: saves/a", "model.name: saves/a, model.lora: {}"),
        (
            VERL,
            "method: {name: ppo, group_size: 1, updates: 4, critic: {lr: 1e-5}},"
            "train: {epochs: 30, batch_size: 1024, max_length: 1024},"
            "optimizer: {lr: 1e-6, weight_decay: 0.01, no_decay: []}",
        ),
        (
            "FILES=\"['$DATA/a.parquet', '$DATA/b.parquet']\"\n" + VERL + "\\\n"
            ' data.val_files="$FILES" algorithm.adv_estimator=grpo'
            " actor_rollout_ref.rollout.n=5 \\\n"
            " actor_rollout_ref.actor.use_kl_loss=True"
            " actor_rollout_ref.actor.optim.lr_warmup_steps=10 "
            "custom_reward_function.path=r.py +reward_model.overlong_buffer.enable=True "
            "+reward_model.overlong_buffer.len=$((2 * 64)) trainer.n_gpus_per_node=8 $@",
            "data.eval: ['${env.DATA}/a.parquet', '${env.DATA}/b.parquet'], eval.temperature: 0,"
            "method: {name: grpo, group_size: 5, updates: 4, kl: {coef: 0.001, where: loss},"
            " importance: none, overlong_buffer: 128}, optimizer.warmup_steps: 40,"
            "reward: ['r.py:compute_score'], engine: {name: vllm, replicas: 4, tensor_parallel: 2}",
        ),
        (
            "actor_rollout_ref.model.path=m\nalgorithm.use_kl_in_reward=True\n"
            "algorithm.adv_estimator=reinforce_plus_plus\nactor_rollout_ref.model.lora_rank=32",
            "method.name: reinforce, method.kl: {coef: 0.001, where: reward},"
            "model.lora: {rank: 32, alpha: 16}",
        ),
        (
            UNSLOTH + "trainer = SFTTrainer(model, train_dataset=rows, args=SFTConfig(\n"
            "  bf16=is_bfloat16_supported()))\ntrainer = train_on_responses_only(trainer)",
            "model.lora: {rank: 32, alpha: 16}, model.quantization: nf4, method: {name: sft},"
            "train: {epochs: 3, batch_size: 8, max_length: 4096, seed: 3407},"
            "data.train: {path: me/chats, limit: 100},"
            "optimizer: {name: adamw8bit, lr: 5e-5, weight_decay: 0.001, schedule: linear,"
            " warmup_ratio: 0.1}",
        ),
        (
            UNSLOTH + "GRPOTrainer(model, args=GRPOConfig(loss_type='bnpo', warmup_ratio=0.2,\n"
            "  num_generations=6), reward_funcs=['me/judge'])",
            "train.batch_size: 2, method.kl.coef: 0.001, optimizer.warmup_ratio: 0.2,"
            "reward: ['model:me/judge']",
        ),
    ],
    ids=lambda text: re.sub(r"\W+", "-", text)[-24:],
)
def test_units_and_defaults(content, expected):
    result = imported(content)
    check(result, expected)
    assert not fields_with(result, "unknown")
    assert "neverprintme" not in result.as_yaml() + result.summary()


def test_the_defaults_are_those_of_the_installed_trl_and_peft():
    import peft
    import trl as library

    for method, prefix in {m: m.upper() for m in ("sft", "dpo", "kto", "grpo", "rloo")}.items():
        fields = library.ModelConfig.__dataclass_fields__.copy()
        fields |= getattr(library, f"{prefix}Config").__dataclass_fields__
        ours = {e.name: e.default for e in trl.table(method).entries if e.default is not None}
        theirs = {
            name: field.default_factory() if callable(field.default_factory) else field.default
            for name, field in fields.items()
            if name in ours
        }
        assert {name: ours[name] for name in theirs} == theirs
        assert len(theirs) > 12
    adapter = peft.LoraConfig()
    result = imported("from trl import *\nSFTTrainer('m', peft_config=LoraConfig())")
    check(result, f"model.lora.rank: {adapter.r}, model.lora.alpha: {adapter.lora_alpha}")


def test_what_changes_learning_is_named_and_speed_takes_one_line():
    result = imported(
        AXOLOTL + "datasets: [{path: a/b, split: 'train[5%:]', type: alpaca, train_on_eos: last}]\n"
        "sample_packing: true\nneftune_noise_alpha: 5\nload_in_8bit: false\nnum_epoch: 2\n"
        "adapter: lora\nlora_target_modules: 'layers.[0-3].q_proj'\nlr_scheduler: rex\n"
        "flash_attention: true\nlogging_steps: 1\ngradient_checkpointing: true"
    )
    lost = {"datasets", "datasets.train_on_eos", "neftune_noise_alpha", "lora_target_modules"}
    assert fields_with(result, "lost") == {*lost, "lr_scheduler"}
    assert fields_with(result, "differs") >= {"sample_packing", "datasets.type", "micro_batch_size"}
    assert "Did you mean 'num_epochs'?" in result.summary()
    assert "flash_attention, logging_steps, gradient_checkpointing: These only" in result.summary()


def test_a_limit_on_rows_is_carried_over():
    sliced = "datasets: [{path: a/b, split: 'extra[:5%]'}, {path: c.json, split: 'train[0:20]'}]"
    result = imported(AXOLOTL + sliced)
    check(result, "data.train: [{path: a/b, split: extra, limit: 5%}, {path: c.json, limit: 20}]")
    assert not fields_with(result, "lost")
    result = imported(FACTORY + "max_samples: 9\neval_dataset: a")
    check(result, "data.train: {path: data/a.json, limit: 9}, data.eval.limit: 9")
    result = imported(VERL + "data.train_max_samples=9")
    check(result, "data.train: {path: t.parquet, limit: 9}")
    assert "data.train_max_samples" in fields_with(result, "differs")
    check(imported(VERL + "data.train_max_samples=-1"), "data.train: t.parquet")


def test_gpus_that_share_their_rows_do_not_multiply_the_batch():
    config = (
        AXOLOTL + ROWS + "micro_batch_size: 3\ncontext_parallel_size: 2\ntensor_parallel_size: 2"
    )
    check(imported(config, "parallel.processes=8"), "train.batch_size: 6")
    check(imported(config), "train.batch_size: 3")
    with pytest.raises(burnish.InputError, match="does not divide the 6 processes"):
        imported(config, "parallel.processes=6")


def test_the_user_supplies_the_trainer_and_the_number_of_gpus():
    config = "model_name_or_path: m\nbeta: 0.3"
    with pytest.raises(burnish.InputError, match=r"may be for dpo, kto, .* method.name=dpo"):
        imported(config)
    check(imported(config, name="my_kto.yaml"), "method.name: kto")
    result = imported(config, "method.name=dpo", "parallel.processes=4")
    check(result, "method: {name: dpo, beta: 0.3}, train.batch_size: 32")
    result = imported(AXOLOTL + ROWS + "optimizer: adamw_8bit", "parallel.processes=2")
    check(result, "parallel: {processes: 2, shard: none}, train.batch_size: 2")


@pytest.mark.parametrize(
    ("config", "command"),
    [
        ("model_name_or_path: m", "trl sft --config own.yaml --learning_rate 0.5"),
        (AXOLOTL + ROWS, "axolotl train own.yaml --learning-rate=0.5"),
        (FACTORY, "FORCE_TORCHRUN=1 llamafactory-cli train own.yaml learning_rate=0.5"),
    ],
)
def test_a_command_overrides_its_config_file(config, command):
    Path("own.yaml").write_text(config)
    check(imported(command), "model.name: m, optimizer.lr: 0.5")


def test_dataset_definitions_give_sources_and_columns():
    define(
        a={"hf_hub_url": "me/a", "subset": "en", "columns": {"prompt": "q", "response": "r"}},
        b={"file_name": "b.json", "columns": {"messages": "turns", "audios": "sound"}},
    )
    config = FACTORY.replace(": a", ": a, b") + "mix_strategy: interleave_over\n"
    result = imported(config + "interleave_probs: 0.75,0.25")
    check(
        result,
        "data.train: [{path: me/a, config: en, weight: 0.75, columns: {prompt: q, answer: r}},"
        " {path: data/b.json, weight: 0.25, columns: {messages: turns}}]",
    )
    assert fields_with(result, "lost") == {"b.audios"}
    Path("data/dataset_info.json").unlink()
    assert [need.setting for need in imported(FACTORY).needs] == ["data.train"]


SCRIPT = """
import sys
from trl import DPOConfig, DPOTrainer
open("ran", "w")

def main(options, rank=4):
    if not options.ready:
        raise SystemExit
    model = AutoModelForCausalLM.from_pretrained("policy", revision="v2")
    other = AutoModelForCausalLM.from_pretrained("reference")
    rows = load_dataset("json", data_files={"train": "a.json", "test": "b.json"})
    common = dict(learning_rate=1e-5 * 2, max_steps=options.steps)
    config = DPOConfig("out", **common)
    config.beta = 0.3
    if options.small:
        BitsAndBytesConfig(load_in_4bit=True)
    with timer():
        DPOTrainer(model, args=config, train_dataset=rows["train"], eval_dataset=rows["test"],
                   peft_config=LoraConfig(r=rank, target_modules="all-linear")).train()

if __name__ == "__main__":
    %s
"""


@pytest.mark.parametrize("start", ["main(parse())", "fire.Fire(main)"])
def test_a_script_is_followed_but_not_run(start):
    result = imported(SCRIPT % start)
    check(
        result,
        "model: {name: policy, revision: v2, lora: {rank: 4, alpha: 8}}, output: out,"
        "data: {train: a.json, eval: b.json}, method: {name: dpo, beta: 0.3}, optimizer.lr: 2e-5",
    )
    assert fields_with(result, "lost") == {"max_steps", "line 16, BitsAndBytesConfig"}
    assert not Path("ran").exists()


def test_a_reward_in_the_training_script_is_asked_for_since_loading_it_would_train():
    Path("scores.py").write_text("def brevity(completions): return [1]")
    script = "from scores import brevity\ndef own(): pass\nGRPOTrainer('m', reward_funcs=[%s])"
    check(imported(script % "brevity"), "reward: ['scores.py:brevity']")
    result = imported(script % "own", "data.train=d")
    assert [(need.setting, "own" in need.text) for need in result.needs] == [("reward", True)]


def test_a_notebook_reads_as_its_code():
    code = [
        "%%capture\n!pip install x",
        UNSLOTH,
        "!nvidia-smi\nSFTTrainer(model, train_dataset=rows)",
    ]
    cells = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in code]
    cells.append({"cell_type": "markdown", "source": "It's done."})
    result = imported(json.dumps({"nbformat": 4, "cells": cells}))
    assert result.settings == imported(UNSLOTH + "SFTTrainer(model, train_dataset=rows)").settings
    assert "train_dataset" in fields_with(result, "differs")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AXOLOTL + ROWS + "rl: ebft", "rl: .* nothing like 'ebft'"),
        (AXOLOTL + ROWS + "optimizer: lion_8bit", "optimizer: .* nothing like 'lion_8bit'"),
        (AXOLOTL + "micro_batch_size: two", "micro_batch_size: expected"),
        (AXOLOTL + "datasets: [{type: alpaca}]", "datasets: each dataset needs a path"),
        (FACTORY + "stage: ppo", "stage: .* nothing like 'ppo'"),
        (FACTORY + "eval_dataset: b", "does not define 'b'"),
        (GRPO + "--num_generations 16", "does not divide the batch of 8 .* parallel.processes"),
        ("trl dpo --model_name_or_path m --loss_type apo_zero", "nothing like 'apo_zero'"),
        ("trl sft --config absent.yaml", "config file is not here"),
        (VERL + "algorithm.adv_estimator=remax", "nothing like 'remax'"),
        ("from trl import *\nSFTTrainer('m', args=parse())", "only running it would give"),
        ("from trl import *\nSFTTrainer('m')\nDPOTrainer('m')", "starts 2 trainings"),
        ("from trl import *\nGKDTrainer('m')", "only these trainers: SFT, DPO"),
    ],
)
def test_mistakes_are_named(content, message):
    with pytest.raises(burnish.InputError, match=f"^config(?s:.*){message}"):
        imported(content)


def test_a_script_without_a_trainer_is_not_called_bad_yaml():
    with pytest.raises(burnish.InputError, match="not a config of TRL"):
        imported("import os\ndef main():\n    size: int = 1\n", name="train.py")


KEYS = st.sampled_from(["path", "type", "split", "data_files", "field", "roles", "train"])
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 2, 0.5, "", "a", "a,b", "json", "cispo", "epoch"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
TABLES = [(trl.table(method), method) for method in ("sft", "dpo", "kto", "grpo")]
TABLES += [(axolotl.table("sft"), "sft"), (llama_factory.TABLE, "sft"), (verl.TABLE, "ppo")]


@pytest.mark.parametrize(("table", "method"), TABLES, ids=range(len(TABLES)))
def test_odd_values_give_settings_or_a_message(table, method):
    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(st.sampled_from([e.name for e in table.entries]), VALUES, max_size=2))
    def translates(config):
        try:
            outcome = translate(table, config, "config", {"method.name": method}).summary()
        except burnish.InputError as error:
            outcome = str(error)
        assert outcome.startswith(("Read a config", "config"))

    translates()


def test_the_page_of_names_has_only_real_ones():
    known = [
        setting_names(burnish.Recipe),
        {entry.name for method in trl.METHODS for entry in trl.table(method).entries},
        {entry.name.removeprefix("actor_rollout_ref.") for entry in verl.TABLE.entries},
    ]
    lines = (ROOT / "docs/trl-and-verl.md").read_text().splitlines()
    rows = [line.split("|")[1:4] for line in lines if line.startswith("| `")]
    for names, cells in zip(known, zip(*rows, strict=True), strict=True):
        assert {*re.findall(r"`(.+?)`", " ".join(cells))} <= names
