"""A server's bearer key goes to that server, and nowhere else."""

from pathlib import Path

import pytest

import burnish
from burnish.utils.errors import ServiceUnavailable
from burnish.utils.secrets import SECRETS_VARIABLE
from tests.helpers.engine_runs import on
from tests.helpers.fake_engines import Refusal, StandInEngine

pytestmark = pytest.mark.slow

KEY, NAMED = "open-sesame", "engine.api_key_env=DOOR"  # Neither looks like a secret.
SHORT = ["train.steps=1", "sampling.max_new_tokens=2"]


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv(SECRETS_VARIABLE, "")
    monkeypatch.setenv("DOOR", f"{KEY}\n")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def test_the_named_key_is_sent_and_never_written(recipe, vllm, monkeypatch, caplog):
    def quoting_it_once(route, body):
        vllm.before = lambda route, body: None
        raise Refusal(503, f"busy, with the header Bearer {KEY}")

    vllm.key, vllm.before = KEY, quoting_it_once
    with StandInEngine("vllm", vllm.folder) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert len(burnish.train(recipe, [*on(vllm), NAMED, *SHORT]).metrics) == 1
    assert not proxy.routes and "Bearer ***" in caplog.text and KEY not in caplog.text
    files = [file for file in Path("run").rglob("*") if file.is_file()]
    assert len(files) > 5 and not any(KEY.encode() in file.read_bytes() for file in files)


def test_a_401_says_whether_a_key_was_sent(recipe, vllm):
    vllm.key = "another-key"
    with pytest.raises(ServiceUnavailable, match=r"401.*was sent none.*engine\.api_key_env"):
        burnish.train(recipe, [*on(vllm), *SHORT])
    with pytest.raises(ServiceUnavailable, match=r"401.*refused the key in DOOR"):
        burnish.train(recipe, [*on(vllm), NAMED, *SHORT])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("engine.api_key_env=sk-123", "not the key"),
        ("engine.api_key_env=NOT_SET_HERE", "NOT_SET_HERE, which is not set"),
        ("engine.api_key_env=TWO_LINES", "TWO_LINES holds more than a key"),
        ("engine.url=[]", "get their own key"),
        ("engine.url=http://me:word@127.0.0.1:1", "a login in url"),
    ],
)
def test_a_key_that_cannot_be_sent_is_refused(recipe, vllm, monkeypatch, setting, message):
    monkeypatch.setenv("TWO_LINES", f"{KEY}\nmore")
    with pytest.raises(burnish.InputError, match=message) as raised:
        burnish.train(recipe, [*on(vllm), NAMED, *SHORT, setting])
    assert KEY not in str(raised.value) and "sk-123" not in str(raised.value)


def test_a_teacher_is_sent_its_own_key_and_not_the_engines(recipe, vllm, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with StandInEngine("vllm", vllm.folder) as teacher:
        vllm.key = teacher.key = KEY
        settings = ["method.name=distill", f"method.teacher={teacher.url}", *on(vllm), NAMED]
        with pytest.raises(burnish.InputError, match=r"401.*was sent none.*method\.api_key_env"):
            burnish.train(recipe, [*settings, *SHORT])
        (line,) = burnish.train(recipe, [*settings, *SHORT, "method.api_key_env=DOOR"]).metrics
    assert line["teacher_failures"] == 0
    with pytest.raises(burnish.InputError, match=r"needs method\.teacher to be a URL"):
        burnish.plan(
            recipe, [*settings, f"method.teacher={vllm.folder}", "method.api_key_env=DOOR"]
        )
