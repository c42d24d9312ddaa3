"""What a request's recipe may name."""

import collections.abc
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.config import Recipe, load_recipe
from burnish.config.fields import (
    Auto,
    Count,
    Location,
    OneOrMore,
    Positive,
    Text,
    sections_in,
    setting_names,
    walk_fields,
)
from burnish.config.loader import read_source
from burnish.config.markers import ServerRule, ServerSafe, server_choices
from burnish.config.methods import METHODS, MethodConfig
from burnish.config.overrides import assign
from burnish.server.allowlist import RULES, Registry, apply_allowlist
from burnish.server.settings import ServerSettings
from burnish.utils.errors import InputError
from burnish.utils.http_error import HTTPError
from tests.helpers.job_servers import GRPO

JUDGE = {"source": "judge", "url": "http://127.0.0.1:1/v1", "model": "judge"}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("upload") / "prompts").mkdir()
    for path in (folder / "train.jsonl", folder.parent / "beside.jsonl"):
        path.touch()
    settings = ServerSettings(
        dir=folder.parent,
        models={"tiny": "some/model", "big": "some/teacher"},
        datasets={"gsm8k": {"path": "openai/gsm8k", "config": "main"}, "sums": "task:chain_sum"},
        rewards={"mine": "rewards.py:mine", "judge": JUDGE},
    )
    return Registry(settings, {"default/prompts": folder}.get)


def changed(key, value):
    settings = read_source(GRPO)[2]
    assign(settings, key, value)
    return settings


def test_every_key_of_the_schema_has_a_rule():
    """A new setting that is not a number, a switch or a choice must declare its rule."""
    assert {key for key, rule in RULES.items() if rule} == setting_names(Recipe)


def test_no_key_whose_type_is_a_place_code_or_a_section_passes_unchecked():
    as_path = get_args(Location)[-1]

    def is_risky(kind):
        if kind is as_path or get_origin(kind) is collections.abc.Callable:
            return True
        return any(sections_in(kind)) or any(map(is_risky, get_args(kind)))

    risky = [
        (key, field)
        for key, field in walk_fields(Recipe)
        if any(map(is_risky, [field.annotation, *field.metadata]))
    ]
    assert {"model.name", "model.tokenizer", "method.advantage", "method.kl"} <= {*dict(risky)}
    assert not [key for key, field in risky if ServerRule() in (RULES[key], *field.metadata)]


class NewMethod(MethodConfig):
    name: Literal["new"]
    margin: Positive | None = None
    window: tuple[Count, Count] = (1, 2)
    strict: bool = False
    mode: OneOrMore[Literal["fast", "slow"]] | Auto = "auto"
    label: ServerSafe[Text] = "none"
    loss: Annotated[Text | collections.abc.Callable, server_choices("new")] = "new"
    note: Text | Auto = "auto"
    words: list[str] | None = None
    coef: Location | None = None  # Another method has a number under this key.
    hook: collections.abc.Callable[..., float] | None = None
    weights: dict[int, float] | None = None
    anything: Any = None


@pytest.fixture
def ask_new_method(registry, monkeypatch):
    monkeypatch.setitem(METHODS, "new", NewMethod)
    return lambda given: apply_allowlist({"method": {"name": "new", **given}}, registry)["method"]


def test_a_new_methods_numbers_switches_choices_and_declared_text_are_accepted(ask_new_method):
    given = {"margin": 0.5, "window": [3, 4], "strict": True, "mode": ["fast"]}
    given |= {"label": "any words", "loss": "new"}
    assert ask_new_method(given) == {"name": "new", **given}
    with pytest.raises(InputError, match=r"method\.loss: on this server it can only be new"):
        ask_new_method({"loss": "loss.py:mine"})


@pytest.mark.parametrize("key", ["note", "words", "coef", "hook", "weights", "anything"])
def test_undeclared_text_paths_code_and_mappings_are_refused(ask_new_method, key):
    with pytest.raises(InputError, match=rf"method\.{key}: a request cannot set this"):
        ask_new_method({key: "value"})


@pytest.mark.parametrize("method", METHODS)
def test_no_method_takes_a_loss_from_a_file(registry, method):
    asked = GRPO | {"method": {"name": method, "loss": "loss.py:mine"}}
    with pytest.raises(InputError, match=r"method\.loss: "):
        load_recipe(apply_allowlist(asked, registry))


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("model.name", "some/model", "no model 'some/model'"),
        ("model.name", "tinny", "Did you mean 'tiny'"),
        ("model.name", ["tiny"], "no model"),
        ("model.tokenizer", "./tokenizer", "no model"),
        ("model.revision", "main", "operator"),
        ("model.chat_template", "template.jinja", "can only be auto"),
        ("model.trust_remote_code", True, "can only be false"),
        ("model.config", {"auto_map": {"AutoModel": "a.B"}}, "only numbers"),
        ("model.processor", {"trust_remote_code": 1}, "only numbers"),
        ("method.loss", "loss.py:mine", "can only be ppo"),
        ("method.advantage", "mine.py:estimate", "run code"),
        ("method.teacher", "http://127.0.0.1:1", "no model"),
        ("method.critic", {"model": "runs/other"}, "no model"),
        ("method.pretrain", {"data": "text.jsonl"}, "no dataset"),
        ("data.train", "rows.jsonl", "no dataset"),
        ("data.train", "openai/gsm8k", "no dataset"),
        ("data.train", "http://127.0.0.1:1/rows.jsonl", "no dataset"),
        ("data.train", "task:chain_sum", "no dataset"),
        ("data.train", "default/prompts/missing.jsonl", "has no 'missing.jsonl'"),
        ("data.train", "default/prompts/../beside.jsonl", "not a plain path"),
        ("data.train", "default/prompts//beside.jsonl", "not a plain path"),
        ("data.train", [{"prompt": "a row", "image": "a.png"}], "Rows are uploaded"),
        ("data.train", ["default/prompts", {"path": "rows.jsonl"}], "no dataset"),
        ("data.train", {"path": "gsm8k", "config": "socratic"}, "operator"),
        ("data.eval", "rows.jsonl", "no dataset"),
        ("data.test", {"path": "rows.jsonl"}, "no dataset"),
        ("data.system_prompt", "${env.HOME}", "environment"),
        ("data.template_args", {"a": ["${env.HOME:=}"]}, "environment"),
        ("data.template_args", {"chat_template": "{{ 1 }}"}, "bring a template"),
        ("reward", "rewards.py:mine", "no reward"),
        ("reward", ["math", "http://127.0.0.1:1"], "no reward"),
        ("reward", {"source": ["http://127.0.0.1:1"]}, "no reward"),
        ("reward", "model:some/model", "no reward"),
        ("reward", "code", "no reward 'code'"),
        ("reward", "gym", "no reward 'gym'"),
        ("reward", {"source": "judge", "url": "http://127.0.0.1:2"}, "operator"),
        ("reward", {"source": "judge", "api_key_env": "HF_TOKEN"}, "operator"),
        ("reward", {"source": "mine", "pattern": "a"}, "operator"),
        ("reward", {"source": "format", "pattern": "a" * 1001}, "at most 1,000 characters"),
        ("environment", "mine.py:World", "has no environment"),
        ("eval.tasks", "task.yaml", "is a file"),
        ("eval.tasks", ["humaneval"], "downloads its data"),
        ("eval.tasks", {"name": "own", "base": "humaneval"}, "can only be held_out"),
        ("eval.tasks", {"name": "own", "data": "rows.jsonl"}, "no dataset"),
        ("eval.tasks", {"name": "held_out", "reward": "code"}, "no reward"),
        ("eval.tasks", {"name": "own", "prompt": "{{ row }}"}, "a template"),
        ("engine.name", "vllm", "can only be local"),
        ("engine.command", "serve.sh", "outside"),
        ("engine.url", "http://127.0.0.1:1", "outside"),
        ("tracking.to", "wandb", "outside"),
        ("tracking.dataset", "me/runs", "outside"),
        ("output", "elsewhere", "the server chooses"),
        ("train.batch_size", "1e12", "at most 65,536"),
        ("train.stepz", 1, "Did you mean 'train.steps'"),
        ("train", 5, "expected a section"),
    ],
)
def test_refused(registry, key, value, complaint):
    with pytest.raises((InputError, HTTPError), match=complaint):
        apply_allowlist(changed(key, value), registry)


def test_names_become_what_the_operator_registered(registry):
    asked = GRPO | {
        "method": {"name": "distill", "teacher": "big"},
        "data": {
            "train": ["default/prompts/train.jsonl", "sums"],
            "eval": {"path": "gsm8k", "split": "test"},
        },
        "reward": ["math", {"source": "mine", "weight": 0.5}, "judge"],
        "eval": {"tasks": ["task:addition", {"name": "own", "data": "gsm8k", "reward": "mine"}]},
    }
    recipe = load_recipe(apply_allowlist(asked, registry))
    assert (recipe.model.name, recipe.method.teacher) == ("some/model", "some/teacher")
    upload, sums = recipe.data.train
    assert Path(upload.path) == registry.locate_upload("default/prompts") / "train.jsonl"
    assert sums.path == "task:chain_sum"
    held_out = recipe.data.eval
    assert (held_out.path, held_out.config, held_out.split) == ("openai/gsm8k", "main", "test")
    assert recipe.model_dump()["reward"] == [
        "math",
        {"source": "rewards.py:mine", "weight": 0.5},
        JUDGE,
    ]
    assert recipe.eval.tasks[1].reward[0].source == "rewards.py:mine"


_WORDS = st.sampled_from(
    ["tiny", "name", "path", "source", "math", "default/prompts", "a.py:b", ""]
)
_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-1e300, 1e300)
    | _WORDS
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from(sorted(RULES)), _VALUES)
def test_any_value_is_admitted_or_explained(registry, key, value):
    try:
        recipe = load_recipe(apply_allowlist(changed(key, value), registry))
    except (InputError, HTTPError) as error:
        assert str(error)
    else:
        assert recipe.model.name == "some/model" and not recipe.model.trust_remote_code
