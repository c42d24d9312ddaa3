"""The queue, with workers that do what the test says."""

import asyncio
import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from burnish.server import database, scheduler
from burnish.server.job_files import JobFolder, MetricsCache
from burnish.server.jobs import ResourceRequest, Submission
from burnish.server.resources import ResourcePool
from burnish.server.settings import ServerSettings
from burnish.server.store import FILTERS
from burnish.server.worker_tasks import ResourceEstimate
from burnish.utils.child_process import ChildCrashed
from burnish.utils.errors import InputError, NonFiniteError, ServiceUnavailable
from burnish.utils.http_error import HTTPError
from tests.helpers.job_requests import JOBS
from tests.helpers.job_servers import (
    SFT,
    CannedPlanner,
    unplanned,
    wait_until,
)
from tests.helpers.paths import FIXTURES_DIR
from tests.helpers.staged_server import Puppets, staged


def test_jobs_run_in_order_with_checkpoints_and_the_servers_folder(tmp_path):
    with staged(tmp_path) as server:
        first, _ = server.submit(), server.submit()
        assert server.turn() == ["running", "queued"]
        recipe = server.puppets[-1].recipe
        assert recipe["output"] == str(tmp_path / "server" / "jobs" / first["id"] / "run")
        assert recipe["train"] == SFT["train"] | {"save_minutes": 10}
        server.puppets[-1].hear(f"{recipe['data']['train']}/train.jsonl has a flaw")
        server.puppets[-1].finish()
        assert server.turn() == ["completed", "running"]
        assert "\ndefault/chats/train.jsonl has a flaw\n" in server.log(first["id"])


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (ChildCrashed("Killed."), 3),
        (ServiceUnavailable("Down."), 3),
        (InputError("Bad."), 1),
        (NonFiniteError("NaN."), 1),
    ],
)
def test_only_what_may_pass_is_retried_and_only_so_often(tmp_path, error, attempts):
    with staged(tmp_path, retries=2) as server:
        job = server.submit()["id"]
        while server.turn() == ["running"]:
            server.puppets[-1].finish(error)
        failed = server.wait(job, "failed")
        assert failed["attempts"] == attempts and failed["error"].startswith(str(error))
        assert all(puppet.was_ended for puppet in server.puppets)


def test_a_new_checkpoint_earns_new_retries(tmp_path):
    with staged(tmp_path, retries=1) as server:
        checkpoints = server.service.folder(
            server.service.get(server.submit()["id"])
        ).run.checkpoints
        for step in (1, 2, 3, 3):
            assert server.turn() == ["running"]
            checkpoints.path(step).mkdir(parents=True, exist_ok=True)
            server.puppets[-1].finish(ChildCrashed("Killed."))
        assert server.turn() == ["failed"]


def test_a_job_that_always_takes_the_server_down_fails_in_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_SERVER_CRASHES", 2)
    for life, status in enumerate(["running", "running", "running", "failed"]):
        with staged(tmp_path, retries=0) as server:
            server.service.scheduler.recover()
            job = server.submit(headers={"idempotency-key": "same"})
            assert (job["attempts"], server.turn()) == (life, [status])


def test_a_stopped_server_requeues_its_jobs_at_no_cost_to_them(tmp_path):
    with staged(tmp_path, retries=0, train=True) as server:
        job = server.wait(server.submit()["id"], "running")["id"]
    with staged(tmp_path) as server:
        assert (server.service.get(job).status, server.service.get(job).crashes) == ("queued", 0)


def test_a_clean_stop_on_a_signal_uses_no_retry_but_cannot_go_on_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_STOPS", 2)
    with staged(tmp_path, retries=0) as server:
        job = server.service.get(server.submit()["id"])
        for step in (1, 1, 2, 2, 2):
            assert server.turn() == ["running"]
            server.service.folder(job).run.checkpoints.path(step).mkdir(parents=True, exist_ok=True)
            server.puppets[-1].ask_to_stop()
        assert server.turn() == ["failed"]
        assert "stopped it. It was tried 3 times without progress" in server.job(job.id)["error"]


def test_a_time_limit_counts_all_attempts(tmp_path):
    with staged(tmp_path, time_limit=1000) as server:
        job = server.submit(time_limit=500)["id"]
        assert server.submit()["time_limit"] == 1000
        server.service.store.change(job, lambda job: replace(job, seconds=500.5))
        assert [server.turn(), server.turn()] == [["running", "queued"], ["failed", "running"]]
        assert (
            "time limit of 500 seconds" in server.job(job)["error"] and server.puppets[0].was_ended
        )


def test_the_operators_time_limit_is_a_ceiling_also_for_earlier_jobs(tmp_path):
    with staged(tmp_path, time_limit=1000) as server:
        refused = server.post(time_limit=1001)
        assert refused.status_code == 422 and "at most 1000 seconds" in refused.text
        job = server.submit(time_limit=1000)["id"]
        server.service.store.change(job, lambda job: replace(job, seconds=100.5))
    with staged(tmp_path, time_limit=100) as server:
        assert [server.turn(), server.turn()] == [["running"], ["failed"]]
        assert "time limit of 100 seconds" in server.job(job)["error"]


def test_cancel_and_delete(tmp_path):
    with staged(tmp_path) as server:
        client, folder = server.client, server.service.settings.dir
        running, queued, last = (f"{JOBS}/{server.submit()['id']}" for _ in range(3))
        server.turn()
        assert "Cancel it" in client.delete(running).json()["detail"]
        for _ in range(2):
            statuses = [client.post(f"{job}/cancel").json()["status"] for job in (running, queued)]
            assert statuses == ["cancelling", "cancelled"]
        assert (
            server.turn() == ["cancelled", "cancelled", "running"] and server.puppets[0].was_ended
        )
        server.puppets[-1].finish()
        server.turn()
        late = client.post(f"{last}/cancel")
        assert (late.status_code, late.headers["x-should-retry"]) == (409, "false")
        assert [client.get(f"{job}/model").status_code for job in (running, last)] == [409, 410]
        for job in (running, queued, last):
            assert any((folder / "snapshots").iterdir())
            assert [client.delete(job).status_code, client.get(job).status_code] == [200, 404]
        assert not [*folder.glob("jobs/*"), *folder.glob("snapshots/*"), *folder.glob("scratch/*")]


def test_a_job_keeps_its_data_but_not_a_model_that_is_withdrawn(tmp_path):
    with staged(tmp_path, models={"tiny": tmp_path, "old": tmp_path}) as server:
        old = server.submit(SFT | {"model": {"name": "old"}})["id"]
        server.submit()
        before = (tmp_path / "server/uploads/default/chats/train.jsonl").read_bytes()
        server.upload("default/chats", b"changed")
        server.client.delete("/api/v1/datasets/default/chats").raise_for_status()
        assert "no dataset 'default/chats'" in server.post().text
    with staged(tmp_path) as server:
        assert (
            server.turn() == ["failed", "running"] and "no model 'old'" in server.job(old)["error"]
        )
        assert (
            Path(server.puppets[-1].recipe["data"]["train"], "train.jsonl").read_bytes() == before
        )


def test_the_queue_outlasts_a_failure_of_its_own_and_health_tells(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_RECORD_SECONDS", 0.05)
    with staged(tmp_path, train=True) as server:
        with monkeypatch.context() as broken:
            broken.setattr(Puppets, "acquire", lambda *_: open(tmp_path / "missing").close())
            job = server.submit()["id"]
            wait_until(lambda: server.client.get("/health").status_code == 503)
        server.wait(job, "running")
        wait_until(lambda: server.client.get("/health").status_code == 200)


class Gated(CannedPlanner):
    gate, plans = threading.Event(), 0

    def _attempt(self, call):
        assert self.gate.wait(600)
        self.plans += 1
        return super()._attempt(call)


def test_racing_repeats_make_one_job_from_one_plan(tmp_path):
    Gated.gate.clear()
    with unplanned(tmp_path, listen=True, planner=Gated) as server, ThreadPoolExecutor(60) as pool:
        keys = [{"idempotency-key": str(n % 6)} for n in range(60)]
        answers = pool.map(lambda key: server.submit(headers=key)["id"], keys)
        wait_until(lambda: server.service._intake._being_checked == 60)
        assert server.client.get("/api/v1/registry").status_code == 200  # They hold no thread.
        Gated.gate.set()
        ids = list(answers)
        assert ids == ids[:6] * 10 and server.client.get(JOBS).json()["total"] == len({*ids}) == 6
        assert server.service.planner.plans == 1
        assert server.post(headers=keys[0], name="another").status_code == 409


def test_an_alias_names_one_job_and_a_client_that_hung_up_gets_none(tmp_path):
    async def gone():
        return True

    async def submit_twice(service):
        named = Submission(SFT, alias="mine")
        return await asyncio.gather(service.submit(named, gone), service.submit(named))

    with unplanned(tmp_path) as server:
        one, other = asyncio.run(submit_twice(service := server.service))
        assert one.id == other.id == service.get("mine").id
        with pytest.raises(HTTPError, match="'mine' belongs to"):
            asyncio.run(service.submit(Submission(SFT, alias="mine", name="another")))
        with pytest.raises(HTTPError, match="hung up"):
            asyncio.run(service.submit(Submission(SFT), gone))
        assert service.store.count({}) == 1


def test_lists_are_paged_and_filtered_by_an_index(tmp_path):
    with staged(tmp_path) as server:
        ids = [server.submit(project=f"p{n % 2}")["id"] for n in range(5)]
        server.turn()

        def listed(query):
            page = server.client.get(f"{JOBS}?{query}").json()
            return [ids.index(job["id"]) for job in page["jobs"]], page["total"]

        assert listed("offset=1&limit=2") == ([3, 2], 5)
        assert listed("project=p0&status=queued") == ([4, 2], 2)
        assert listed("status=running&status=failed") == ([0], 1)
        assert listed(f"offset={10**30}") == ([], 5)
        assert server.service.store.count({"batch_size": 4, "finetuning_type": "all_weights"}) == 5
        for name in FILTERS:
            query = f"EXPLAIN QUERY PLAN SELECT count(*) FROM jobs WHERE {name} = 'a'"
            assert "INDEX" in server.service.store._database.read(query)[0][-1]


def test_the_list_of_models_reads_each_job_once_and_follows_deletions(tmp_path):
    with staged(tmp_path) as server:
        store = server.service.store

        def listed():
            return [model["id"] for model in server.client.get("/v1/models").json()["data"]]

        old, new = (server.submit(output_model="team/a@v1")["id"] for _ in range(2))
        store.change(old, lambda job: job.with_status("completed", "Completed."))
        assert listed() == ["tiny", "team/a@v1"]
        store.change(new, lambda job: job.with_status("completed", "Completed."))
        with mock.patch.object(store, "get", wraps=store.get) as get:
            assert listed() == listed() == ["tiny", f"team/a@{old}", "team/a@v1"]
        get.assert_called_once_with(new)
        server.client.delete(f"{JOBS}/{new}").raise_for_status()
        assert listed() == ["tiny", "team/a@v1"]


def test_jobs_get_gpus_of_their_own_and_a_large_one_is_not_overtaken(tmp_path):
    def on(count):
        return SFT | {"device": "cuda", "parallel": {"processes": count}}

    with staged(tmp_path, max_running=None) as server:
        service = server.service
        service.resources = ResourcePool(service.settings, 12, ["4", "5", "GPU-6"], 2**36)
        assert "needs 4 GPUs, and this server has 3" in server.post(on(4)).text
        jobs = [server.submit(recipe) for recipe in (on(2), on(2), on(1), SFT)]
        assert [job["needs"]["threads"] for job in jobs] == [4, 4, 4, 8]
        assert server.turn() == ["running", "queued", "queued", "running"]
        next(puppet for puppet in server.puppets if puppet.gpus).finish()
        assert server.turn() == ["completed", "running", "running", "running"]
        assert [puppet.gpus for puppet in server.puppets[-2:]] == [["4", "5"], ["GPU-6"]]


def test_cores_and_memory_bound_the_jobs_and_other_allocations_give_way(tmp_path):
    resources = ResourcePool(ServerSettings(dir=tmp_path, models={"a": "b"}, threads=2), 4, [], 100)
    small = resources.request_for(ResourceEstimate("cpu", 1, 30, 1, 1, []))
    assert small == ResourceRequest("cpu", 0, 1, 2, 30)
    first, second = resources.reserve(small), resources.reserve(small)
    assert first and second and not resources.reserve(small)
    second.release()
    assert not resources.reserve(small._replace(memory=71))
    chat = resources.borrow(0, 50)
    assert not resources.borrow(1, 0) and not chat.is_recalled
    assert not resources.reserve(small) and chat.is_recalled
    chat.release()
    assert resources.reserve(small)
    with pytest.raises(InputError, match="this server gives jobs"):
        resources.check(small._replace(memory=101))


def test_growing_files_are_read_in_whole_lines_and_anew_after_a_resume(tmp_path):
    folder, cache = JobFolder(tmp_path), MetricsCache()
    assert (folder.read_log(), folder.read_samples(None, 5)) == (("", 0), ([], 0))
    folder.log.write_bytes("één\ntwo\nthr".encode())
    assert [folder.read_log(n) for n in (0, 6, -9)] == [("één\ntwo\n", 10), *[("two\n", 10)] * 2]
    folder.run.path.mkdir()
    journal = folder.run.samples
    journal.append(rows := [{"step": 1 + n // 2, "n": n} for n in range(6)])
    assert cache.read(journal.path) == rows
    with journal.path.open("a") as file:
        file.write('{"step": 4')
    first, offset = folder.read_samples(0, 4)
    assert first + folder.read_samples(offset, 9)[0] == cache.read(journal.path) == rows
    assert [folder.read_samples(None, 2, step)[0] for step in (None, 2)] == [rows[4:], rows[2:4]]
    journal.rewind(1)
    journal.append(again := [{"step": 2, "n": 1000 + n} for n in range(9)])
    assert cache.read(journal.path) == rows[:2] + again


@pytest.fixture
def stored(tmp_path):
    """A data folder as the first release wrote it."""
    fixture = FIXTURES_DIR / "format-1" / "server"
    folder = shutil.copytree(fixture, tmp_path / "server")
    with closing(sqlite3.connect(folder / "server.sqlite")) as connection:
        connection.executescript((folder / "server.sql").read_text())
    return folder


def test_a_stored_folder_opens_and_its_running_job_resumes(stored):
    with staged(stored.parent) as server:
        server.service.scheduler.recover()
        assert server.turn() == ["completed", "running", "queued"]
        done, resumed, _ = server.service.store.find({})
        assert (done.name, done.step, resumed.attempts) == ("first", 3, 2)
        assert [line["step"] for line in server.service.metrics(done)] == [1, 2, 3]
        assert server.log(done.id).endswith("Completed.\n")
        rows = Path(server.puppets[-1].recipe["data"]["train"], "train.jsonl").read_text()
        assert json.loads(rows.splitlines()[0])["prompt"] == "row 0"
        assert server.submit(name="first", headers={"idempotency-key": "first"})["id"] == done.id
        assert server.service.entities.get("project", "default", "demo").body == {"note": "kept"}


def test_a_migration_happens_whole_or_not_at_all(stored, monkeypatch):
    known, step = database.MIGRATIONS, "ALTER TABLE jobs ADD COLUMN priority INTEGER DEFAULT 7;"
    monkeypatch.setattr(database, "MIGRATIONS", [*known, f"{step} NONSENSE;"])
    with pytest.raises(InputError, match="cannot be opened"):
        database.Database(stored / "server.sqlite")
    monkeypatch.setattr(database, "MIGRATIONS", [*known, step])
    with closing(database.Database(stored / "server.sqlite")) as opened:
        assert opened.read("SELECT priority FROM jobs") == [(7,)] * 3
    monkeypatch.setattr(database, "MIGRATIONS", known)
    with pytest.raises(InputError, match="newer Burnish"):
        database.Database(stored / "server.sqlite")


@pytest.mark.parametrize(
    ("path", "complaint"), [("server.sqlite", "cannot be opened"), ("scratch/mine", "for its own")]
)
def test_a_folder_that_is_not_a_servers_is_left_alone(tmp_path, path, complaint):
    (file := tmp_path / "server" / path).parent.mkdir(parents=True)
    file.write_text("my notes " * 200)
    with pytest.raises(InputError, match=complaint), unplanned(tmp_path):
        pass
    assert file.read_text().startswith("my notes")
