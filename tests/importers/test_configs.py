import json
import re
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import burnish
from burnish.cli.app import app
from burnish.config.serialization import parse_yaml
from burnish.config.study import load_study
from burnish.data.prompts import PromptTemplate
from burnish.importers import (
    axolotl,
    easyr1,
    lightrft,
    llama_factory,
    llama_stack,
    precision_study,
    smolfactory,
    trl,
)
from burnish.importers.detect import TABLES
from tests.helpers.importer_checks import idle_fields, lookup, unknown_settings
from tests.helpers.paths import FIXTURES_DIR, ROOT

CONFIGS = FIXTURES_DIR / "configs"
ACTOR = "worker.actor."


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def imported(content, *overrides):
    Path("config").write_text(content if isinstance(content, str) else json.dumps(content))
    return burnish.import_config("config", overrides)


def picked(result, *names):
    return [lookup(result.settings, name) for name in names]


def fields_with(result, fate):
    return {note.field for note in result.notes if note.fate == fate}


def test_the_page_is_current():
    page = runpy.run_path(ROOT / "docs/migrating.py")["render"]()
    assert page == (ROOT / "docs/migrating.md").read_text(), "Run: python docs/migrating.py"


ALL_TABLES = [*TABLES, llama_factory.TABLE, *(trl.table(m, *trl.SCRIPT_ONLY) for m in trl.METHODS)]
ALL_TABLES += map(axolotl.table, ("sft", "dpo", "grpo"))


@pytest.mark.parametrize("table", ALL_TABLES, ids=lambda table: table.tool)
def test_each_mapped_setting_exists_and_each_other_field_has_a_reason(table):
    assert unknown_settings(table) == []
    unmapped = [entry for entry in table.entries if not entry.to]
    assert [e.name for e in unmapped if not (e.doc or (e.convert and e.convert.__doc__))] == []
    names = [name for entry in table.entries for name in entry.names]
    assert len(names) == len(set(names))


CHANGED_IN = [
    (
        smolfactory.TABLE,
        [
            {"use_lora": True, "use_quantization": True, "enable_tracking": True}
            | {"eval_ratio": 0.1, "metric_for_best_model": "loss", "filter_bad_entries": True}
            | {"scheduler": "cosine_with_min_lr", "learning_rate": 4.0, "dataset_name": "d"},
            {"trainer_type": "dpo"},
        ],
        {
            "optimizer": ["adamw_torch", "sgd"],
            "scheduler": ["linear", "cosine"],
            "model_kwargs.max_memory": [{0: "1GB"}, {0: "2GB"}],
        },
    ),
    (
        lightrft.TABLE,
        [
            {"nproc_per_node": 16, "zero_stage": 3, "overlong_buffer": True, "lora_rank": 2}
            | {"reward_running_norm": True, "prompt_data": "a,b", "eval_steps": 5}
            | {"use_wandb": "key", "generate_max_len": 64, "pretrain_data": "text"},
            {"advantage_estimator": "gae", "fsdp": True},
            {"advantage_estimator": "on_policy_distillation"},
        ],
        {"advantage_estimator": ["gae", "rloo"], "prompt_data_probs": ["1,2", "2,1"]},
    ),
    (
        easyr1.TABLE,
        [
            {"trainer.n_gpus_per_node": 8, "algorithm.adv_estimator": "gae", "data.val_files": "v"}
            | {"algorithm.kl_type": "adaptive", "algorithm.online_filtering": True}
            | {f"{ACTOR}loss_type": "sapo", f"{ACTOR}optim.lr_scheduler_type": "cosine"}
            | {f"{ACTOR}model.model_path": "a-VL", f"{ACTOR}model.lora.rank": 2}
            | {"trainer.logger": "wandb", "worker.reward.reward_function": "r.py:f"},
            {},
        ],
        {
            "algorithm.adv_estimator": ["gae", "rloo"],
            "algorithm.kl_penalty": ["abs", "mse"],
            "algorithm.kl_type": ["fixed", "adaptive"],
            "trainer.logger": ["wandb", "tensorboard"],
            "worker.rollout.name": ["vllm", None],
            "worker.reward.compute_score": ["math", None],
            "worker.reward.reward_function": ["a.py:f", "b.py:f"],
            "worker.reward.reward_type": ["batch", "sequential"],
            f"{ACTOR}loss_type": ["gspo", "cispo"],
            f"{ACTOR}loss_avg_mode": ["seq", "token"],
            f"{ACTOR}kl_loss_type": ["abs", "mse"],
            f"{ACTOR}optim.strategy": ["adamw", "adamw_bf16"],
        },
    ),
    (
        precision_study.STUDY,
        [{"micro_batch_size": 2, "grad_accumulation_steps": 2}],
        {"rl_algorithm": ["grpo", "dapo"], "eval_tasks_config_path": ["tasks.json", "absent"]},
    ),
    (precision_study.ARM, [{"use_amp": True}], {}),
    (precision_study.TASK, [{}], {}),
]


@pytest.mark.parametrize(("table", "configs", "values"), CHANGED_IN, ids=range(len(CHANGED_IN)))
def test_changing_a_mapped_field_changes_its_setting(table, configs, values):
    Path("tasks.json").write_text('[{"name": "own", "dataset_path": "rows.json"}]')
    idle = idle_fields(table, configs, values)
    if table is easyr1.TABLE:  # The early names act under the early defaults.
        idle = {*idle} & {*idle_fields(table.with_defaults(easyr1.EARLY_KL), configs, values)}
    assert not idle


SECTIONS = {"ModelConfig": "model.", "OptimConfig": "optim.", "FSDPConfig": "fsdp."}
SECTIONS = {name: ACTOR + path for name, path in SECTIONS.items()}
SECTIONS |= {"OffloadConfig": f"{ACTOR}offload.", "ActorConfig": ACTOR, "RefConfig": "worker.ref."}
SOURCES = {
    "easyr1_actor.py": [easyr1.TABLE],
    "lightrft_strategy.py": [lightrft.TABLE],
    "llama_stack_nvidia.py": [llama_stack.PROVIDER],
    "rlvr_precision_study.py": [precision_study.STUDY, precision_study.ARM, precision_study.TASK],
    "smolfactory_gpt_oss.py": [smolfactory.TABLE],
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_field_of_the_tools_own_configs_is_in_a_table(shared, name):
    path = shared(f"source-configs/{name}")
    known = {n for table in SOURCES[name] for e in table.entries for n in e.names}
    known |= {n[:at] for n in known for at, mark in enumerate(n) if mark == "."}
    classes = re.findall(r"^class (\w+)(.*?)(?=^    def |^\S|\Z)", path.read_text(), re.M | re.S)
    declared = r"^    (\w+): "
    fields = {
        SECTIONS.get(c, "") + f for c, body in classes for f in re.findall(declared, body, re.M)
    }
    assert len(fields) >= 20
    assert fields - known == set()
    result = burnish.import_config(path)
    assert not fields_with(result, "unknown") | fields_with(result, "lost")


def test_smolfactory():
    result = burnish.import_config(CONFIGS / "smolfactory.py.txt")
    assert result.settings == {
        "model": {
            "name": "${env.BASE_MODEL:=acme/small}",
            "lora": {"rank": 2, "alpha": 6, "target_parameters": []},
        },
        "method": {"name": "sft", "train_on": "everything"},
        "data": {
            "train": "chats.jsonl",
            "columns": {"prompt": "question", "answer": "answer"},
            "truncate": "token",
        },
        "train": {"steps": 2, "batch_size": 6, "max_length": 128, "seed": 42},
        "optimizer": {"lr": 4e-4, "schedule": "cosine", "min_lr_ratio": 0.25},
        "precision": "fp32",
    }
    assert fields_with(result, "differs") == {"batch_size", "$PIECES"}


def test_smolfactory_pairs():
    config = {"trainer_type": "dpo", "max_iters": 3, "dpo_beta": 0.3, "input_field": "q"}
    result = imported(config | {"chosen_field": "good", "rejected_field": "bad"})
    columns = {"prompt": "q", "chosen": "good", "rejected": "bad"}
    assert picked(result, "method", "data.columns") == [{"name": "dpo", "beta": 0.3}, columns]


def test_smolfactory_warms_up_by_its_ratio_unless_it_has_steps():
    config = {"trainer_type": "sft", "max_iters": 30, "warmup_ratio": 0.1}
    found = [imported(config | {"warmup_steps": n}).settings["optimizer"] for n in (0, 5)]
    assert found == [{"warmup_ratio": 0.1}, {"warmup_steps": 5}]


def test_a_section_without_its_switch_is_on():
    config = {"trainer_type": "sft", "max_iters": 3, "lora_config": {"r": 4}}
    result = imported(config | {"quantization_config": {"load_in_4bit": True}})
    assert picked(result, "model.lora.rank", "model.quantization") == [4, "nf4"]
    assert "model" not in imported(config | {"use_lora": False}).settings


def test_a_precision_study():
    result = burnish.import_config(CONFIGS / "precision.py.txt")
    study = load_study(parse_yaml(result.as_yaml(), "printed"))
    recipes = {arm: study.recipe_of(arm) for arm in study.arms}
    assert {arm: (r.precision, r.optimizer.moment_dtype) for arm, r in recipes.items()} == {
        "fp32": ("fp32", "fp32"),
        "mixed": ("fp16", "fp32"),
        "bf16": ("bf16", "bf16"),
        "bf16-pure": ("bf16-pure", "bf16"),
    }
    assert (study.seeds, study.checkpoints, study.diff.eta) == ([7, 8], [0, 2], 0.002)
    # The config's temperature, and not that of the bundled task with the same name.
    assert [(t.name, t.limit, t.temperature) for t in study.tasks] == [
        ("sums", 4, 0.7),
        ("humaneval", None, 0.7),
    ]
    assert recipes["fp32"].method.kl.coef == 0.02


def test_a_lightrft_script():
    result = burnish.import_config(CONFIGS / "lightrft.sh")
    assert result.settings == {
        "model": {"name": "${env.MODEL:=acme/small}"},
        "method": {
            "name": "grpo",
            "group_size": 4,
            "updates": 2,
            "clip_dual": None,
            "average": "sequence",
            "advantage_clip": 3,
            "kl": {"coef": 0.01, "where": "loss", "estimator": "k3"},
        },
        "data": {
            "train": [
                {"path": "sums.jsonl", "weight": 0.75},
                {"path": "words.jsonl", "weight": 0.25},
            ],
            "system_prompt": "Put the answer in \\boxed{}.",
        },
        "reward": [{"source": "http://localhost:5000/score", "protocol": "lightrft"}],
        "sampling": {"max_new_tokens": 1024},
        "train": {"batch_size": 32, "max_length": 2048, "seed": 42, "keep_checkpoints": 3},
        "optimizer": {
            "lr": 1e-6,
            "betas": [0.8, 0.9],
            "schedule": "cosine",
            "min_lr_ratio": 0.1,
            "warmup_ratio": 0.03,
        },
        "precision": "bf16",
        "parallel": {
            "strategy": "deepspeed",
            "processes": 4,
            "stage": 3,
            "adam_offload": True,
            "secondary_size": 2,
        },
        "engine": {"name": "vllm", "replicas": 2, "tensor_parallel": 2, "sleep": True},
        "tracking": {"to": ["wandb"]},
    }
    assert fields_with(result, "lost") == {"wandb_run_name"}
    assert fields_with(result, "unknown") == {"made_up"}


DUMP = {"train_batch_size": 96, "n_samples_per_prompt": 4, "fsdp": True, "remote_rm_url": None}
DUMP |= {"adam_betas": (0.8, 0.9), "advantage_estimator": "rloo"}
EXTRA = {"pretrain": "acme/small", "rollout_batch_size": 48}
WHOLE = DUMP | {"extra_args": EXTRA}
DUMPS = {
    "json": json.dumps(WHOLE),
    "yaml": "".join(f"{key}: {json.dumps(value)}\n" for key, value in WHOLE.items()),
    "dict": repr(WHOLE),
    "repr": f"StrategyConfig({', '.join(f'{k}={v!r}' for k, v in WHOLE.items())})",
    "namespace": f"Namespace({', '.join(f'{k}={v!r}' for k, v in (DUMP | EXTRA).items())})",
    "summary": "loading: done\nStrategyConfig Configuration Verification Result\nSome Parameters:\n"
    + "".join(f"  {key}: {value} (Overridden)\n" for key, value in DUMP.items())
    + "".join(f"  {key}: {value}\n" for key, value in EXTRA.items())
    + "Configuration verification completed!\n  step: 1\n",
}


@pytest.mark.parametrize("form", DUMPS)
def test_every_form_of_a_lightrft_dump_gives_the_same_recipe(form):
    result = imported(DUMPS[form])
    names = "model.name", "method.name", "method.whiten", "train.batch_size", "method.updates"
    assert picked(result, *names) == ["acme/small", "rloo", True, 48, 2]
    assert result == imported(DUMPS["json"])


def test_lightrft_flags_have_the_launchers_defaults_and_may_stand_on_lines_of_their_own():
    result = imported("--train_batch_size 64\n--n_samples_per_prompt 4\n--system_prompt ''\n")
    names = "method.name", "method.gae_lambda", "method.kl.where", "train.batch_size", "precision"
    assert picked(result, *names) == ["ppo", 0.95, "reward", 16, "fp32"]
    assert [need.setting for need in result.needs] == ["model.name", "data.train", "reward"]


@pytest.mark.parametrize("template", ["Q: {}\\nIn \\boxed{{}}", "{{{}}} {{% if {{{{ {{# x"])
def test_an_input_template_words_a_prompt_as_pythons_format_does(template):
    jinja = imported({"pretrain": "m", "input_template": template}).settings["data"]["prompt"]
    assert PromptTemplate(jinja, chat=False)({}, "why?") == template.replace("\\n", "\n").format(
        "why?"
    )


@pytest.mark.parametrize(
    ("flags", "template"),
    [("", None), ("--input_template Q:{}", "none"), ("--apply_chat_template", None)],
)
def test_a_prompt_that_lightrft_words_itself_gets_no_chat_template(flags, template):
    result = imported(f"--prompt_data rows.jsonl {flags}")
    assert picked(result, "model.chat_template") == [template]
    assert ("apply_chat_template" in fields_with(result, "differs")) == (not flags)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"zero_stage": 2, "use_kl_loss": False}, "before a group's baseline"),
        ({"zero_stage": 2, "temperature": 0.7}, "scores them at 1"),
        ({"engine_type": "sglang"}, "method.importance=none"),
        ({"worker": {"rollout": {"name": "vllm"}}}, "method.importance=none"),
        ({"worker": {}, "data": {"train_files": "${oc.env:ROWS}"}}, "Check data.train"),
    ],
)
def test_what_will_act_otherwise_is_said(config, said):
    assert said in imported(config).summary()
    assert said not in imported({"zero_stage": 2, "use_kl_loss": True}).summary()


def test_sharding_without_a_number_of_processes_asks_for_it():
    needs = {need.setting for need in imported({"zero_stage": 3}).needs}
    assert "parallel.processes" in needs
    assert "parallel" not in imported({"zero_stage": 2}).settings


def test_lightrft_distillation_takes_the_reward_server_as_its_teacher():
    config = {"advantage_estimator": "on_policy_distillation", "use_task_reward": False}
    result = imported(config | {"remote_rm_url": "http://localhost:1/generate", "opd_kl_coef": 0.5})
    names = "method.teacher", "method.coef", "method.task_reward", "reward"
    assert picked(result, *names) == ["http://localhost:1", 0.5, False, None]


def test_easyr1_in_its_early_names():
    assert burnish.import_config(CONFIGS / "easyr1_early.yaml").settings == {
        "model": {"name": "acme/small"},
        "method": {
            "name": "grpo",
            "group_size": 6,
            "updates": 3,
            "clip_dual": None,
            "entropy_bonus": 1e-3,
            "kl": {"coef": 5e-3, "where": "loss", "estimator": "low_var_k3"},
        },
        "data": {"train": {"path": "acme/sums", "split": "train"}},
        "reward": ["math"],
        "sampling": {"max_new_tokens": 28},
        "train": {
            "epochs": 2,
            "batch_size": 48,
            "max_length": 128,
            "seed": 1,
            "keep_checkpoints": "all",
            "gradient_checkpointing": True,
        },
        "optimizer": {"lr": 1e-6, "weight_decay": 0.01, "no_decay": [], "warmup_ratio": 0.1},
        "precision": "bf16",
        "parallel": {
            "processes": 4,
            "sequence": 2,
            "offload_while_sampling": ["weights", "reference"],
        },
        "engine": {"name": "vllm", "replicas": 2, "tensor_parallel": 2, "memory_share": 0.6},
    }


def test_easyr1_names_from_between_the_two_releases_keep_their_own_defaults():
    result = imported({"actor": {"use_kl_loss": True, "kl_loss_coef": 0.5, "clip_ratio_low": 0.1}})
    names = "kl.coef", "kl.where", "clip_low", "clip_high", "entropy_bonus"
    assert picked(result, *(f"method.{name}" for name in names)) == [0.5, "loss", 0.1, 0.3, None]


def test_easyr1_in_its_present_names_and_from_a_script():
    Path("wording.jinja").write_text("{{ content | trim }}\nMind the content.\n")
    result = burnish.import_config(CONFIGS / "easyr1.yaml")
    assert result.settings["method"] == {
        "name": "rloo",
        "group_size": 3,
        "updates": 2,
        "clip_high": 0.3,
        "average": "sequence",
        "kl": {"coef": 0.02, "where": "loss", "estimator": "k2"},
    }
    assert result.settings["data"]["prompt"] == "{{ prompt | trim }}\nMind the content."
    words = f"config={CONFIGS}/easyr1.yaml worker.rollout.n=$N trainer.logger='[wandb]'"
    result = imported(f"N=5\npython -m verl.trainer.main \\\n  {words} trainer.max_steps=null\n")
    names = "method.group_size", "tracking.to", "train.epochs", "method.name"
    assert picked(result, *names) == [5, ["wandb"], 15, "rloo"]


@pytest.mark.parametrize(
    ("field", "value", "fate"),
    [("param", "fp32", "lost"), ("param", "bfloat16", "needless"), ("buffer", "bf16", "lost")],
)
def test_a_reference_that_computes_otherwise_than_the_actor_is_reported(field, value, fate):
    result = imported({"worker": {"actor": {}, "ref": {"fsdp": {f"mp_{field}_dtype": value}}}})
    assert f"worker.ref.fsdp.mp_{field}_dtype" in fields_with(result, fate)


def test_a_mean_without_running_normalisation_is_said_to_be_idle():
    result = imported({"advantage_estimator": "gae", "reward_running_norm_minus_mean": True})
    assert "reward_running_norm_minus_mean" in fields_with(result, "needless")


def test_the_printed_recipe_is_the_settings_and_overrides_meet_needs():
    Path("flags").write_text("--advantage_estimator reinforce --system_prompt 'a: #b\nc' --l2 1e-7")
    overrides = ["model.name=m", "data.train.path=d"]
    done = CliRunner().invoke(app, ["import", "flags", *overrides])
    assert parse_yaml(done.stdout, "printed") == burnish.import_config("flags", overrides).settings
    assert re.findall(r"# Supply (\S+):", done.stdout) == ["reward"]
    assert "You must still supply:\n  reward: " in done.stderr
    Path("recipe.yaml").write_text(done.stdout)
    assert burnish.load_recipe("recipe.yaml", ["reward=math"]).data.system_prompt == "a: #b\nc"


@pytest.mark.parametrize(
    "content",
    [
        (CONFIGS / "lightrft.sh").read_text(),
        (CONFIGS / "smolfactory.py.txt").read_text(),
        "--pretrain m --use_wandb neverprintme --hub_login neverprintme",
        "--pretrain m --remote_rm_url http://me:neverprintme@localhost/a?token=neverprintme",
        'RM_TOKEN=neverprintme\ntrain --pretrain m --remote_rm_url "http://localhost/$RM_TOKEN"',
        "train --pretrain m --remote_rm_url http://localhost/${RM_TOKEN:-neverprintme}",
        "train --pretrain m --remote_rm_url ${SCORER:-http://me:neverprintme@localhost}",
        "--pretrain m --seed http://me:neverprintme@localhost",
        "worker.reward: {score_function: a.py, score_function_kwargs: {api_key: neverprintme}}",
        "worker.reward: {score_function: a.py, score_function_kwargs: {openai_key: neverprintme,\n"
        " hubToken: neverprintme, headers: {X-Api-Key: neverprintme}, k: sk-neverprintme12345678}}",
        "class C:\n max_iters: int = 1\n trackio_url: str = os.getenv('A_TOKEN', 'neverprintme')\n"
        " enable_tracking: bool = True",
        "HF_TOKEN = 'neverprintme'\nc = dict(max_iters=1, trackio_url='', model_name=HF_TOKEN)",
        "import os\nhf_token = 'neverprintme' 1\n",
        '{"customizer_url": "http://localhost", "api_key": ["neverprintme"]}',
    ],
)
def test_secrets_are_never_printed(content):
    Path("config").write_text(content)
    done = CliRunner().invoke(app, ["import", "config"])
    assert done.exit_code in (0, 2)
    assert done.output
    assert "neverprintme" not in done.output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a config of TRL"),
        ("Dear reader, it's prose.", "not a config of TRL"),
        ("worker: &a {actor: *a}", "aliases stand for too many"),
        pytest.param(
            "worker: &a0 1\n" + "".join(f"a{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "aliases stand for too many",
            id="aliases",
        ),
        pytest.param('{"answer": "<<x/2=24>>"}\n' * 50_000, "not valid JSON", id="rows"),
        ("method: {name: sft}", "Burnish's own already"),
        ("worker:\n  actor: [\n", r"line \d: not valid YAML"),
        ('{"zero_stage": 1,\n"seed": }', "not valid JSON: .* line 2"),
        ('{"zero_stage": 1, "zero_stage": 2}', "appears twice"),
        ("class Config:\n  a = (\n", "line 2: not valid Python"),
        ("train \\\n --pretrain 'm\n", "line 2: a quote is never closed"),
        ("a --pretrain m\nb --pretrain n", "starts 2 trainings"),
        ("--zero_stage two --seed", r"zero_stage: expected a valid integer.*\n.*seed: expected"),
        ("worker: {actor: 3}", "worker.actor: expected a mapping"),
        ("worker: {actor: {ulysses_size: 1, ulysses_sequence_parallel_size: 2}}", "two names"),
        ("worker: {}\nalgorithm: {adv_estimator: remax}", "adv_estimator: .* nothing like 'remax'"),
        ("--advantage_estimator group_norm", "as a recipe: method.group_size: .* at least 2"),
        ("python -m verl.trainer.main config=absent.yaml", "config file is not here"),
    ],
)
def test_mistakes_are_named(content, message):
    with pytest.raises(burnish.InputError, match=f"^config(?s:.*){message}"):
        imported(content)


@pytest.mark.parametrize("name", ["lightrft.sh", "smolfactory.py.txt", "easyr1_early.yaml"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(name, encoding):
    Path("saved").write_text((CONFIGS / name).read_text(), encoding, newline="\r\n")
    assert burnish.import_config("saved") == burnish.import_config(CONFIGS / name)
