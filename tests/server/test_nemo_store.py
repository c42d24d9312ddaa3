"""Datasets through huggingface_hub, and Customizer's other records through NVIDIA's SDK."""

import base64
import io
import json
import random
import tracemalloc
from pathlib import Path
from unittest import mock

import nemo_microservices
import pytest
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, errors
from hypothesis import given
from hypothesis import strategies as st

from burnish.data.readers import SUFFIXES
from burnish.server.nemo import commits, datasets
from burnish.server.uploads import FileChange, UploadStore
from burnish.utils.http_error import HTTPError
from tests.helpers.job_servers import local
from tests.helpers.nemo_clients import KEYS, hub_for, sdk_for

pytestmark = pytest.mark.slow

LIMIT = 24 * 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder):
    models = {"tiny": model_folder(), "meta/small@v2": "nobody/never-fetched"}
    settings = {"models": models, "keys": KEYS, "max_upload": LIMIT}
    with local(tmp_path_factory.mktemp("store"), None, listen=True, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def sdk(server):
    with sdk_for(server) as sdk:
        yield sdk


@pytest.fixture
def hub(server):
    return hub_for(server)


@pytest.fixture
def where(hub):
    """A repository with one file."""
    where = {"repo_id": "team/rows", "repo_type": "dataset"}
    hub.create_repo(**where)
    hub.upload_file(path_or_fileobj=b"old", path_in_repo="training/a.jsonl", **where)
    yield where
    hub.delete_repo(**where)


def contents(hub, where, cache):
    folder = Path(hub.snapshot_download(cache_dir=cache, **where))
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def line(key, **value):
    return json.dumps({"key": key, "value": value}).encode() + b"\n"


def added(path, content=b"new"):
    return line("file", content=base64.b64encode(content).decode(), path=path, encoding="base64")


def test_a_folder_comes_back_as_it_was_uploaded(hub, where, tmp_path):
    assert contents(hub, where, tmp_path / "cache") == {"training/a.jsonl": b"old"}
    files = {"README.md": b"# Rows", "training/größe 1%.jsonl": b"\xff\n", "validation/v.csv": b""}
    for path, content in files.items():
        (file := tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    commit = hub.upload_folder(folder_path=tmp_path / "data", delete_patterns="training/*", **where)
    assert contents(hub, where, tmp_path / "cache") == files
    assert hub.repo_info(**where).sha == commit.oid
    assert [entry.path for entry in hub.list_repo_tree(**where)] == [
        *("README.md", "training", "validation")
    ]
    hub.delete_folder("training", **where)
    hub.delete_file("README.md", **where)
    assert hub.list_repo_files(**where) == ["validation/v.csv"]


def test_a_replaced_file_of_the_same_size_is_not_taken_from_the_clients_cache(hub, where, tmp_path):
    for content in (b"one", b"two", b"six"):
        hub.upload_file(path_or_fileobj=content, path_in_repo="training/a.jsonl", **where)
        assert contents(hub, where, tmp_path) == {"training/a.jsonl": content}


def test_a_large_file_arrives_and_a_larger_is_refused_before_it_is_sent(hub, where, tmp_path):
    content = random.Random(0).randbytes(LIMIT - 100)
    hub.upload_file(path_or_fileobj=content, path_in_repo="large.parquet", **where)
    assert contents(hub, where, tmp_path)["large.parquet"] == content
    with pytest.raises(errors.HfHubHTTPError, match=f"the limit is {LIMIT:,}") as refusal:
        hub.upload_file(path_or_fileobj=content + bytes(101), path_in_repo="large.parquet", **where)
    assert "/preupload/" in str(refusal.value.response.url)
    with pytest.raises(errors.HfHubHTTPError, match="team/rows would hold"):
        hub.upload_file(path_or_fileobj=bytes(101), path_in_repo="more.parquet", **where)


def test_a_commit_is_never_whole_in_memory(tmp_path):
    body = io.BytesIO(added("large", bytes(32 * commits.CHUNK_BYTES)))
    tracemalloc.start()
    try:
        (change,), _ = commits.read_commit(body, tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert change.content.stat().st_size == 32 * commits.CHUNK_BYTES
    assert peak < 8 * commits.CHUNK_BYTES


@given(
    files=st.lists(st.binary(max_size=700), max_size=3),
    piece=st.integers(200, 260),
    order=st.permutations(["content", "path", "encoding"]),
    separators=st.sampled_from([(",", ":"), (", ", ": ")]),
    ending=st.sampled_from([b"\n", b"\r\n", b"\n\n"]),
)
def test_files_are_read_wherever_the_pieces_end(
    tmp_path_factory, files, piece, order, separators, ending
):
    lines = [line("header", summary='{"content": "not a file"}', parentCommit="abc").strip()]
    for number, content in enumerate(files):
        encoded = base64.b64encode(content).decode()
        value = {"content": encoded, "path": f'{number},"content":"', "encoding": "base64"}
        record = {"key": "file", "value": {key: value[key] for key in order}}
        lines.append(json.dumps(record, separators=separators).encode())
    with mock.patch.object(commits, "CHUNK_BYTES", piece):
        body = io.BytesIO(ending.join(lines))
        changes, parent = commits.read_commit(body, tmp_path_factory.mktemp("commit"))
    assert ([change.content.read_bytes() for change in changes], parent) == (files, "abc")


@given(st.integers(0, 120), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_commit_is_refused_or_read_as_json_would_read_it(
    tmp_path_factory, start, length, insertion
):
    whole = added("a/b.jsonl", b"some content")
    body = whole[:start] + insertion + whole[start + length :]
    try:
        changes, _ = commits.read_commit(io.BytesIO(body), tmp_path_factory.mktemp("commit"))
    except HTTPError as refusal:
        assert refusal.status == 400
    else:
        value = json.loads(body.strip())["value"]
        assert changes[0].content.read_bytes() == base64.b64decode(value["content"])


@pytest.mark.parametrize(
    ("second", "status"),
    [
        *((added(path), 400) for path in ("../b", "a/../../b", "/b", "a\\b", "", "b.arrow")),
        (line("deletedFolder", path=".."), 400),
        (line("deletedFile", path="absent"), 404),
        (added("training/a.jsonl/b"), 409),
        (added("b")[:40], 400),
        (line("file", content="not base64", path="b", encoding="base64"), 400),
        (line("lfsFile", path="b", oid="0"), 400),
        (line("header", parentCommit="0" * 40), 412),
    ],
)
def test_a_commit_with_one_wrong_change_changes_nothing(server, where, second, status):
    folder = server.service.settings.dir
    before = sorted(folder.rglob("*"))
    body = added("training/a.jsonl") + added("first") + second
    response = server.client.post("/v1/hf/api/datasets/team/rows/commit/main", content=body)
    assert (response.status_code, [*response.json()]) == (status, ["error"])
    assert sorted(folder.rglob("*")) == before
    assert (
        server.client.get("/v1/hf/datasets/team/rows/resolve/main/training/a.jsonl").text == "old"
    )


def test_a_commit_can_name_its_parent(hub, where, tmp_path):
    operations = [CommitOperationDelete("training/"), CommitOperationAdd("training", b"file")]
    parent = hub.repo_info(**where).sha
    hub.create_commit(operations=operations, commit_message="m", parent_commit=parent, **where)
    assert contents(hub, where, tmp_path) == {"training": b"file"}


@pytest.mark.parametrize("files_moved", [0, 1, 2])
def test_a_commit_that_a_crash_cut_off_is_finished_at_the_next_start(tmp_path, files_moved):
    (scratch := tmp_path / "scratch").mkdir()
    uploads = UploadStore(tmp_path / "uploads", scratch, LIMIT, claim=mock.Mock())
    (tmp_path / "old").write_bytes(b"1")
    uploads.add("team/rows", "part/old", tmp_path / "old")
    changes = [FileChange("part", None), *(FileChange(f"part/{n}", tmp_path / n) for n in "abc")]
    for _, content in changes[1:]:
        content.write_bytes(b"22")
    move, part = Path.replace, tmp_path / "uploads/team/rows/part"

    def dying(source, target):
        if target.parent == part and len([*part.iterdir()]) == files_moved:
            raise SystemExit
        return move(source, target)

    with mock.patch.object(Path, "replace", dying), pytest.raises(SystemExit):
        uploads.commit("team/rows", changes)
    again = UploadStore(tmp_path / "uploads", scratch, LIMIT, claim=mock.Mock())
    assert again.names() == ["team/rows"]
    assert again.listing("team/rows").sizes == {"part/a": 2, "part/b": 2, "part/c": 2}


def test_the_hubs_client_gets_the_errors_that_it_knows(hub, where, tmp_path):
    assert hub.create_repo(exist_ok=True, **where).repo_id == "team/rows"
    assert not hub.repo_exists("team/absent", repo_type="dataset")
    assert not hub.file_exists(filename="absent", **where)
    hub.delete_repo("team/absent", repo_type="dataset", missing_ok=True)
    with pytest.raises(errors.HfHubHTTPError, match="exists already"):
        hub.create_repo(**where)
    with pytest.raises(errors.HfHubHTTPError, match="Only datasets"):
        hub.create_repo("team/weights")
    with pytest.raises(errors.RevisionNotFoundError):
        hub.snapshot_download(revision="v2", cache_dir=tmp_path, **where)
    with pytest.raises(errors.RepositoryNotFoundError):
        hub.snapshot_download("default/tiny", cache_dir=tmp_path)
    with pytest.raises(errors.BadRequestError, match="no pull requests"):
        hub.upload_file(path_or_fileobj=b"", path_in_repo="a", create_pr=True, **where)


def test_only_a_repositorys_own_files_are_served_and_never_as_a_page(server, where):
    server.upload("team/rows", b"<p>text</p>", "page.html")
    files = "/v1/hf/datasets/team/rows/resolve/main"
    headers = server.client.get(f"{files}/page.html").headers
    assert headers["content-type"] == "application/octet-stream"
    assert server.client.get(f"{files}/..%2F..%2Fdefault/chats/train.jsonl").status_code == 404


def test_the_server_takes_the_files_that_training_reads():
    assert {f".{suffix}" for suffix in datasets.SUFFIXES} == {*SUFFIXES}


def test_datasets_are_registered_changed_listed_and_deleted(sdk):
    for name in ("beta", "alpha", "gamma"):
        url = f"hf://datasets/team/{name}"
        sdk.datasets.create(name=name, namespace="team", files_url=url, project=name[-2:])
    changed = sdk.datasets.update("beta", namespace="team", description="Second.")
    assert (changed.description, changed.files_url) == ("Second.", "hf://datasets/team/beta")
    assert sdk.datasets.retrieve("beta", namespace="team") == changed

    def names(**query):
        return [dataset.name for dataset in sdk.datasets.list(page_size=2, **query)]

    assert names() == ["beta", "alpha", "gamma"]
    assert names(sort="-name") == ["gamma", "beta", "alpha"]
    assert names(filter={"project": "ha"}) == ["alpha"]
    assert names(search={"name": ["ET", "mm"]}) == ["beta", "gamma"]
    with pytest.raises(nemo_microservices.ConflictError):
        sdk.datasets.create(name="beta", namespace="team", files_url=url)
    assert sdk.datasets.delete("beta", namespace="team").id == changed.id
    with pytest.raises(nemo_microservices.NotFoundError):
        sdk.datasets.retrieve("beta", namespace="team")
    with pytest.raises(nemo_microservices.UnprocessableEntityError, match="files_url"):
        sdk.datasets.create(name="local", files_url="file://rows.jsonl")


def test_namespaces_and_projects_are_kept(server, sdk):
    assert sdk.namespaces.create(id="team").id == "team"
    assert sdk.namespaces.update("team", description="Ours.").description == "Ours."
    assert [namespace.id for namespace in sdk.namespaces.list()] == ["default", "team"]
    assert sdk.namespaces.delete("team").id == "team"
    with pytest.raises(nemo_microservices.NotFoundError):
        sdk.namespaces.retrieve("team")
    made = server.client.post("/v1/datastore/namespaces", data={"namespace": "team"})
    assert (made.status_code, made.json()) == (201, {"namespace": "team"})
    assert server.client.delete("/v1/datastore/namespaces/team").status_code == 200
    project = sdk.projects.create(name="first", custom_fields={"budget": 3})
    assert [*sdk.projects.list(filter={"namespace": "default"})] == [project]


def test_each_registered_model_is_a_config_and_only_the_operator_adds_one(sdk):
    configs = sdk.customization.configs
    assert [(c.namespace, c.name, c.max_seq_length) for c in configs.list()] == [
        ("default", "tiny", 512),
        ("meta", "small@v2", 0),
    ]
    wanted = {"namespace": "meta", "training_type": "grpo", "target_enabled": True}
    assert [*configs.list(filter=wanted)] == [configs.retrieve("small@v2", namespace="meta")]
    assert not [*configs.list(filter={"finetuning_type": "p_tuning"})]
    with pytest.raises(nemo_microservices.NotFoundError, match="default/tiny"):
        configs.retrieve("tinny", namespace="default")
    with pytest.raises(nemo_microservices.PermissionDeniedError, match="--model"):
        configs.create(max_seq_length=8, training_options=[], target="tiny")
    with pytest.raises(nemo_microservices.PermissionDeniedError, match="delete its job"):
        sdk.models.delete("tiny", namespace="default")
