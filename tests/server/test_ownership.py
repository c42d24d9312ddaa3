"""What is made on a server belongs to its key, or without keys to the user who started it."""

import io
import json
import os
import shutil
import stat
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest
from huggingface_hub import HfApi, errors
from openai import NotFoundError, OpenAI
from typer.testing import CliRunner

from burnish import InputError, JobClient
from burnish.cli.app import app
from tests.helpers import tiny
from tests.helpers.job_servers import GRPO, ROWS, SFT, jsonl, local, unplanned
from tests.helpers.keyed_requests import ADDITION, DATASETS, JOBS, KEYS, bearer, call, llama_job

pytestmark = pytest.mark.slow

ADAPTER = SFT | {"model": {"name": "tiny", "lora": {"rank": 2}}}
NEMO_JOB = {"config": "tiny", "dataset": "chats", "hyperparameters": {"finetuning_type": "lora"}}
NOBODY = 65534
FAILING_REWARD = """
def grade(completions, answer, login, **_):
    if "3" in answer:
        raise ValueError(f"{login} was refused, see {__file__}")
    return [len(text) for text in completions]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder):
    """Its own client has the key of ada, who has uploaded the usual datasets."""
    with local(tmp_path_factory.mktemp("keys"), model_folder(), listen=True, keys=KEYS) as server:
        yield server


@pytest.fixture(scope="module")
def job(server):
    return server.finished(output_model="team/tuned")["id"]


@pytest.fixture
def shared(server, job):
    call(server, "ada", f"PUT {JOBS}/{job}/readers/bob").raise_for_status()
    yield job
    call(server, "ada", f"DELETE {JOBS}/{job}/readers/bob").raise_for_status()


READING_A_JOB = [
    *(f"GET {JOBS}/ID{part}" for part in ("", "/metrics", "/logs", "/samples", "/model")),
    *(f"GET /v1/customization/jobs/ID{part}" for part in ("", "/status", "/container-logs")),
    *(f"GET /v1/post-training/job/{part}?job_uuid=ID" for part in ("status", "artifacts")),
    "GET /v1alpha/post-training/jobs/ID/status",
    "GET /v1/models/ID",
    "GET /v1/models/team/tuned@ID",
    "GET /v1/hf/api/models/team/tuned/revision/ID",
    "GET /v1/hf/api/models/team/tuned/tree/ID",
    "GET /v1/hf/team/tuned/resolve/ID/model.safetensors",
    "GET /page/jobs/ID/copy",
    "GET /page/jobs/ID/episodes",
    "GET /page/jobs/ID/summary",
    "POST /page/jobs/ID/ticket",
]
CHANGING_A_JOB = [
    f"DELETE {JOBS}/ID",
    f"POST {JOBS}/ID/cancel",
    f"PUT {JOBS}/ID/readers/eve",
    "POST /v1/customization/jobs/ID/cancel",
    "POST /v1/post-training/jobs/ID/cancel",
]
LISTS_OF_JOBS = [JOBS, "/v1/customization/jobs", "/v1/post-training/jobs", "/v1/models"]


@pytest.mark.parametrize("route", READING_A_JOB + CHANGING_A_JOB)
def test_another_keys_job_does_not_exist(server, job, route):
    assert call(server, "bob", route.replace("ID", job)).status_code == 404


@pytest.mark.parametrize("route", READING_A_JOB + CHANGING_A_JOB)
def test_a_shared_job_can_be_read_but_not_changed(server, shared, route):
    answers = [call(server, name, route.replace("ID", shared)) for name in ("bob", "eve")]
    expected = 200 if route in READING_A_JOB else 403
    assert [answer.status_code for answer in answers] == [expected, 404]


@pytest.mark.parametrize("route", LISTS_OF_JOBS)
def test_lists_hold_only_what_the_key_can_read(server, job, route):
    assert [job in call(server, name, f"GET {route}").text for name in KEYS] == [True, False, False]


def test_sharing_with_every_key_can_be_taken_back(server, job):
    for method, is_listed in [("PUT", True), ("DELETE", False)]:
        call(server, "ada", f"{method} {JOBS}/{job}/readers/*").raise_for_status()
        for route in LISTS_OF_JOBS:
            assert (job in call(server, "eve", f"GET {route}").text) == is_listed
    assert "Did you mean 'bob'" in call(server, "ada", f"PUT {JOBS}/{job}/readers/bobb").text


@pytest.mark.parametrize(
    "route",
    [
        f"GET {DATASETS}/default/chats",
        f"GET {DATASETS}/ada.default/chats",
        f"DELETE {DATASETS}/default/chats",
        f"PUT {DATASETS}/default/chats/readers/bob",
        "GET /v1/hf/api/datasets/default/chats",
        "GET /v1/hf/api/datasets/default/chats/tree/main",
        "GET /v1/hf/datasets/default/chats/resolve/main/train.jsonl",
        "POST /v1/hf/api/datasets/default/chats/commit/main",
    ],
)
def test_another_keys_dataset_does_not_exist(server, route):
    assert call(server, "bob", route).status_code == 404
    assert "chats" not in call(server, "bob", "GET /api/v1/registry").text


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"name": "ID"}},
        {"model": {"name": "team/tuned"}},
        {"model": {"name": "tiny", "tokenizer": "ID"}},
        {"method": {"name": "distill", "teacher": "ID"}},
        {"method": {"name": "ppo", "critic": {"model": "ID"}}, "reward": "math"},
        {"data": {"train": "default/chats"}},
        {"data": {"train": "task:addition", "eval": "ada.default/chats/train.jsonl"}},
        {"eval": {"tasks": [{"name": "own", "data": "default/prompts", "reward": "math"}]}},
    ],
    ids=str,
)
def test_a_recipe_cannot_name_another_keys_model_or_data(server, job, settings):
    recipe = json.loads(json.dumps(ADDITION | settings).replace("ID", job))
    answer = server.post(recipe, bearer("bob"))
    assert answer.status_code == 422 and "this server has no" in answer.text


def test_the_other_apis_cannot_name_them_either(server, job):
    nemo, llama = "POST /v1/customization/jobs", "POST /v1/post-training/supervised-fine-tune"
    for route, body in [
        (nemo, NEMO_JOB),
        (nemo, NEMO_JOB | {"dataset": {"files_url": "hf://datasets/default/chats"}}),
        (nemo, NEMO_JOB | {"dataset": "task:addition", "config": f"team/tuned@{job}"}),
        (llama, llama_job("on-data")),
        (llama, llama_job("on-a-model", job, "task:addition")),
    ]:
        answer = call(server, "bob", route, json=body)
        assert answer.is_client_error and "this server has no" in answer.text


def test_openais_client_chats_only_with_models_that_its_key_can_read(server, shared):
    def ask(name, model):
        with OpenAI(base_url=f"{server.url}/v1", api_key=KEYS[name], max_retries=0) as client:
            messages = [{"role": "user", "content": "Hello"}]
            return client.chat.completions.create(model=model, messages=messages, max_tokens=1)

    for name, model in [("eve", shared), ("eve", "team/tuned"), ("bob", "team/tuned")]:
        with pytest.raises(NotFoundError):
            ask(name, model)
    assert ask("bob", shared).usage.completion_tokens == 1


def test_a_shared_model_can_be_trained_further_and_stays_while_an_adapter_needs_it(server, shared):
    recipe = ADDITION | {"model": {"name": shared, "lora": {"rank": 2}}}
    adapter = server.submit(recipe, headers=bearer("bob"))
    assert (adapter["owner"], adapter["adapter_base"]) == ("bob", shared)
    refusal = call(server, "ada", f"DELETE {JOBS}/{shared}")
    assert refusal.status_code == 409 and "bob" in refusal.text
    assert adapter["id"] not in refusal.text
    call(server, "bob", f"DELETE {JOBS}/{adapter['id']}").raise_for_status()


def test_two_keys_keep_different_files_under_one_name_on_the_hub(server, tmp_path):
    where = {"repo_id": "team/same", "repo_type": "dataset"}
    ada, bob, eve = (HfApi(endpoint=f"{server.url}/v1/hf", token=key) for key in KEYS.values())
    for hub, content in [(ada, b"first"), (bob, b"second")]:
        hub.create_repo(**where, exist_ok=True)
        hub.upload_file(path_or_fileobj=content, path_in_repo="train.csv", **where)
    bob.delete_repo(**where)
    file = ada.hf_hub_download(filename="train.csv", cache_dir=tmp_path, **where)
    assert Path(file).read_bytes() == b"first"
    with pytest.raises(errors.RepositoryNotFoundError):
        eve.repo_info(**where)


def test_two_keys_can_choose_the_same_job_uuid_and_record_names(tmp_path):
    with unplanned(tmp_path, keys=KEYS) as server:
        for name in ("ada", "bob"):
            body = llama_job("experiment-1", dataset="task:addition")
            made = call(server, name, "POST /v1/post-training/supervised-fine-tune", json=body)
            found = call(server, name, f"GET {JOBS}/experiment-1").json()
            assert (found["id"], found["owner"]) == (made.json()["id"], name)
            call(server, name, "POST /v1/projects", json={"name": "p", "description": name})
        projects = [call(server, name, "GET /v1/projects").json()["data"] for name in KEYS]
        assert [[p["description"] for p in own] for own in projects] == [["ada"], ["bob"], []]


def test_the_command_shares_a_dataset_which_its_reader_can_only_read(server, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setenv("NVIDIA_API_KEY", KEYS[name])
        return CliRunner().invoke(app, ["jobs", *arguments, "--url", server.url])

    server.upload("team/lent", ROWS["default/chats"])
    assert "as ada.team/lent" in run("ada", "share", "--dataset", "team/lent", "bob").stdout
    assert ["ada.team/lent" in run(name, "datasets").stdout for name in KEYS] == [0, 1, 0]
    recipe = SFT | {"data": {"train": "ada.team/lent"}}
    assert server.post(recipe, bearer("bob")).status_code == 201
    assert call(server, "bob", f"PUT {DATASETS}/ada.team/lent/files/a.csv").status_code == 403
    assert "only be read" in run("bob", "delete", "--dataset", "ada.team/lent").stderr
    assert "not shared" in run("ada", "share", "--dataset", "team/lent", "bob", "--revoke").stdout
    assert server.post(recipe, bearer("bob")).status_code == 422


def test_a_dataset_that_is_deleted_and_uploaded_again_is_not_shared(server):
    server.upload("team/again", b"shared")
    with JobClient(server.url, api_key=KEYS["ada"]) as client:
        assert client.share_dataset("team/again", "*").readers == ("*",)
        client.delete_dataset("team/again")
    server.upload("team/again", b"private")
    assert call(server, "bob", f"GET {DATASETS}/ada.team/again").status_code == 404


def test_an_upload_cannot_take_the_name_of_a_registered_dataset(tmp_path):
    with unplanned(tmp_path, datasets={"team/sums": "task:addition"}) as server:
        assert "is a registered dataset" in server.upload("team/sums", b"rows").text


def test_a_deleted_job_leaves_nothing_of_its_rows(tmp_path, model_folder, monkeypatch):
    def files():
        places = tmp_path.rglob("*")
        return {p for p in places if p.is_file() and not p.name.startswith(("server.", "kernels"))}

    with local(tmp_path, model_folder()) as server:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        before = files()
        server.upload("team/secret", ROWS["default/chats"])
        recipe = SFT | {"data": {"train": "team/secret"}}
        first, second = (server.submit(recipe)["id"] for _ in range(2))
        assert server.post(recipe | {"train": {"max_length": 2}}).status_code == 422
        server.client.delete(f"{DATASETS}/team/secret").raise_for_status()
        server.client.delete(f"{JOBS}/{first}").raise_for_status()
        server.run(second)
        assert any(path.name == "rows.bin" for path in files())
        server.client.delete(f"{JOBS}/{second}").raise_for_status()
        assert files() == before


@pytest.fixture(scope="module")
def adapter(server):
    return server.finished(ADAPTER, output_model="team/adapter")["id"]


def test_nothing_that_a_client_reads_names_a_path_of_the_server(server, adapter, tmp_path_factory):
    whole = server.finished(GRPO)["id"]
    stacked = server.finished(SFT | {"model": {"name": whole, "lora": {"rank": 2}}})["id"]
    merged = server.finished(ADAPTER, merge=True)["id"]
    read = {}
    for job in (adapter, whole, stacked, merged):
        for route in READING_A_JOB:
            read[route, job] = call(server, "ada", route.replace("ID", job)).content
        with tarfile.open(fileobj=io.BytesIO(read.pop((f"GET {JOBS}/ID/model", job)))) as archive:
            read |= {(file.name, job): archive.extractfile(file).read() for file in archive}
    root = str(tmp_path_factory.getbasetemp()).encode()
    assert [place for place, content in read.items() if root in content] == []
    configs = (json.loads(read["adapter_config.json", job]) for job in (adapter, stacked))
    assert [config["base_model_name_or_path"] for config in configs] == ["./tiny", f"./{whole}"]
    on_the_hub = server.client.get("/v1/hf/team/adapter/resolve/main/adapter_config.json")
    assert on_the_hub.content == read["adapter_config.json", adapter]


def test_a_failing_reward_shows_neither_its_folder_nor_its_secret(
    tmp_path, model_folder, monkeypatch
):
    (tmp_path / "grading.py").write_text(FAILING_REWARD)
    monkeypatch.setenv("MY_AUTH", "open-sesame")
    reward = {"source": f"{tmp_path}/grading.py:grade", "args": {"login": "${env.MY_AUTH}"}}
    with local(tmp_path, model_folder(), rewards={"house": reward}) as server:
        job = server.finished(GRPO | {"reward": "house", "train": {"steps": 1, "batch_size": 12}})
        for path in (f"{JOBS}/ID/logs", f"{JOBS}/ID/samples", "/page/jobs/ID/episodes?limit=99"):
            text = server.client.get(path.replace("ID", job["id"])).text
            assert "was refused" in text and "grading.py" in text
            assert str(tmp_path) not in text and "open-sesame" not in text


def test_a_downloaded_adapter_loads_in_peft_on_the_users_copy_of_its_base(
    server, adapter, model_folder, tmp_path, caplog
):
    from peft import AutoPeftModelForCausalLM

    copy = shutil.copytree(model_folder(), tmp_path / "my-copy")
    with JobClient(server.url, api_key=KEYS["ada"]) as client:
        with pytest.raises(InputError, match="there is no folder"):
            client.download(adapter, tmp_path / "wrong", base=tmp_path / "absent")
        loaded = AutoPeftModelForCausalLM.from_pretrained(
            client.download(adapter, tmp_path / "pointed", base=copy)
        )
        assert not caplog.text.count("--base") and not (tmp_path / "wrong").exists()
        client.download(adapter, tmp_path / "plain")
        assert "expects at ./tiny" in caplog.text
    assert loaded.lm_head.weight.equal(tiny.plain(copy).lm_head.weight)
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)


def test_the_data_folder_is_closed_to_other_users(tmp_path):
    (tmp_path / "server").mkdir(mode=0o755)
    with unplanned(tmp_path):
        assert stat.S_IMODE((tmp_path / "server").stat().st_mode) == 0o700


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_without_keys_only_the_servers_own_user_is_answered(tmp_path, monkeypatch, platform):
    """Only Linux is asked who owns a socket. Elsewhere, the user's processes are searched."""
    with unplanned(tmp_path, listen=True) as server, monkeypatch.context() as patch:
        patch.setattr("sys.platform", platform)
        assert httpx.get(f"{server.url}{DATASETS}").status_code == 200
        patch.setattr(os, "geteuid", lambda: NOBODY - 1)
        refusal = httpx.get(f"{server.url}{DATASETS}")
        assert refusal.status_code == 403 and "--keys" in refusal.text


@pytest.mark.skipif(os.geteuid() or not shutil.which("curl"), reason="it runs curl as another user")
def test_another_user_of_the_host_needs_a_key(tmp_path):
    def status(server):
        options = ["-qs", "--noproxy", "*", "-w", "\n%{http_code}", "--oauth2-bearer", KEYS["ada"]]
        curl = ["curl", *options, f"{server.url}{DATASETS}/default/chats"]
        return subprocess.check_output(curl, user=NOBODY, text=True).splitlines()[-1]

    for keys, expected in [({}, "403"), (KEYS, "200")]:
        with unplanned(tmp_path, listen=True, keys=keys) as server:
            assert status(server) == expected


def test_what_was_made_without_keys_goes_to_the_first_key(tmp_path):
    with unplanned(tmp_path) as server:
        job = server.submit(headers={"idempotency-key": "once"})["id"]
    with unplanned(tmp_path, keys=KEYS) as server:
        assert server.submit(headers={"idempotency-key": "once"})["id"] == job
        file = "GET /v1/hf/datasets/default/chats/resolve/main/train.jsonl"
        assert call(server, "ada", file).content == jsonl(ROWS["default/chats"])
        assert call(server, "bob", file).status_code == 404
        assert call(server, "bob", f"GET {JOBS}").json()["total"] == 0
