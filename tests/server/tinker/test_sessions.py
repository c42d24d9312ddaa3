"""Who owns sessions and checkpoints, how long they last, and how they share the machine."""

import time

import httpx
import pytest
import tinker
import torch
from tinker import types

from burnish.server.jobs import ResourceRequest
from burnish.server.tinker import host, routes, sessions
from burnish.server.tinker.checkpoints import FOLDER
from tests.helpers.job_servers import wait_until
from tests.helpers.tinker_clients import (
    ADAM,
    KEYS,
    new_client,
    rest_for,
    service_for,
    supervised,
    tinker_server,
    train,
    weights_of,
)
from tests.helpers.tiny import save_model

pytestmark = pytest.mark.slow


def paths(name="ada"):
    return [
        each.tinker_path for each in rest_for(name).list_user_checkpoints().result().checkpoints
    ]


def test_checkpoints_are_listed_downloaded_and_deleted(server, service):
    client, rest = new_client(service, user_metadata={"renderer_name": "a"}), rest_for()
    state = client.save_state("a", user_metadata={"step": "1"}).result().path
    with pytest.raises(tinker.RequestFailedError, match="overwrite=True"):
        client.save_state("a").result()
    client.save_state("a", overwrite=True, ttl_seconds=3600).result()
    external = client.save_weights_external("b").result().path
    assert state == f"tinker://{client.model_id}/weights/a"
    listed = rest.list_checkpoints(client.model_id).result().checkpoints
    assert [(c.tinker_path, bool(c.expires_at)) for c in listed] == [(external, 0), (state, 1)]
    run = rest.get_training_run_by_tinker_path(state).result()
    assert (run.user_metadata, run.last_checkpoint) == ({"renderer_name": "a"}, listed[1])
    assert rest.list_training_runs().result().training_runs[0] == run
    assert rest.get_weights_info_by_tinker_path(state).result().lora_rank == 4
    assert client.get_info().model_data.tokenizer_id is None

    urls = rest.get_external_weights_urls(external).result().urls
    assert httpx.get(url := urls["adapter_config.json"]).json()["r"] == 4
    assert not any(server.model.encode() in httpx.get(each).content for each in urls.values())
    assert httpx.get(url.replace("-", "-9", 1)).status_code == 404
    rest.delete_checkpoint_from_tinker_path(external).result()
    assert httpx.get(url).status_code == 404
    rest.set_checkpoint_ttl_from_tinker_path(state, 1).result()
    wait_until(lambda: state not in paths())
    server.service.for_key("ada").checkpoints.delete_expired()
    assert len([*(server.service.settings.dir / FOLDER).iterdir()]) == len(paths())
    with pytest.raises(tinker.BadRequestError, match="Download it"):
        rest.publish_checkpoint_from_tinker_path(state).result()


def test_another_key_reaches_nothing(server, service):
    client = new_client(service)
    path = client.save_state("mine").result().path
    sampler = client.save_weights_and_get_sampling_client().result()._sampling_session_id
    assert path in paths() and paths("bob") == []
    with service_for("bob") as other:
        for attempt in (
            other.create_training_client_from_state,
            other.create_sampling_client,
            rest_for("bob").get_training_run_by_tinker_path,
            rest_for("bob").delete_checkpoint_from_tinker_path,
        ):
            with pytest.raises(tinker.NotFoundError):
                attempt(path).result()

    def post(route, **body):
        return httpx.post(
            f"{server.url}/api/v1/{route}", json=body, headers={"x-api-key": KEYS["bob"]}
        )

    asked = {"seq_id": 0, "prompt": {"chunks": []}, "sampling_params": {}}
    assert post("asample", sampling_session_id=sampler, **asked).status_code == 404
    assert post("optim_step", model_id=client.model_id, seq_id=3).status_code == 404
    finish = f"sessions/{service.holder.get_session_id()}/finish"
    assert post(finish, reason={"type": "success"}).status_code == 404
    assert "not known" in post("retrieve_future", request_id=f"{client.model_id}:1").json()["error"]
    chat = {"model": path, "messages": [{"role": "user", "content": "a"}]}
    headers = {"authorization": f"Bearer {KEYS['bob']}"}
    assert server.client.post("/v1/chat/completions", json=chat, headers=headers).status_code == 404
    refused = httpx.post(f"{server.url}/api/v1/client/config", headers={"x-api-key": "tml-wrong"})
    assert refused.status_code == 401


def test_limits(tmp_path, model_folder, monkeypatch):
    limits = {"tinker_clients": 1, "quota": "200KB", "max_body": 4000}
    with tinker_server(tmp_path, model_folder(), **limits) as server, service_for() as service:
        client = new_client(service)
        with pytest.raises(tinker.RequestFailedError, match="--tinker-clients"):
            new_client(service)
        first = client.save_state("a").result().path
        with pytest.raises(tinker.RequestFailedError, match="disk quota"):
            client.save_state("b").result()
        rest_for().delete_checkpoint_from_tinker_path(first).result()
        client.save_state("b").result()
        monkeypatch.setattr(routes, "MAX_BODY", 5000)
        for size, status in ((5000, 422), (5001, 413)):
            sent = server.client.post("/api/v1/forward_backward", content=bytes(size))
            assert sent.status_code == status


def test_a_silent_session_is_saved_and_freed(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(sessions, "_SWEEP_SECONDS", 0.05)
    with tinker_server(tmp_path, model_folder(), tinker_timeout=30) as server:
        with service_for() as closed:
            train(new_client(closed))
        train(client := new_client(service := service_for()))
        before, saved = weights_of(server, client, tmp_path), paths()
        session = server.app.state.tinker._sessions[service.holder.get_session_id()]
        autosave = f"tinker://{client.model_id}/weights/autosave"
        wait_until(
            lambda: setattr(session, "last_seen", time.monotonic() - 31) or autosave in paths()
        )
        assert paths() == [autosave, *saved]
        with pytest.raises(tinker.NotFoundError, match="autosave"):
            train(client)
        with service_for() as again:
            resumed = again.create_training_client_from_state_with_optimizer(autosave).result()
            assert torch.equal(weights_of(server, resumed, tmp_path), before)
        train(stopped := new_client(service_for()))
        for each in (client, stopped):  # It ends their heartbeats, and tells the server nothing.
            each.holder.close()
    with tinker_server(tmp_path, model_folder()):
        assert paths()[0] == f"tinker://{stopped.model_id}/weights/autosave"


def test_sessions_and_jobs_take_turns(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(host, "TURN_SECONDS", 0.0)
    with tinker_server(tmp_path, model_folder()) as server, service_for() as service:
        pool, tiny = server.service.resources, server.app.state.tinker.hosts["tiny"]
        job = ResourceRequest("cpu", 0, 1, 1, pool.memory - 2**29)
        running = pool.reserve(job)  # The process starts beside it, but the model does not fit.
        creating = service.create_lora_training_client("tiny", 4, 0)
        wait_until(lambda: tiny.is_paused)
        running.release()
        client, unbroken = creating.result(), new_client(service)
        for each in (client, unbroken):
            train(each)
            each.forward_backward(supervised(), "cross_entropy").result()
        unbroken.optim_step(ADAM).result()
        sampler = client.save_weights_and_get_sampling_client().result()
        prompt = types.ModelInput.from_ints([5, 6, 7])
        scored = sampler.compute_logprobs(prompt).result()

        running = wait_until(lambda: pool.reserve(job))
        step = client.optim_step(ADAM)
        wait_until(lambda: tiny.is_paused)
        time.sleep(0.3)
        running.release()
        assert pool.reserve(job) is None  # The session goes before the next job.
        step.result()
        assert torch.equal(*(weights_of(server, each, tmp_path) for each in (client, unbroken)))
        assert sampler.compute_logprobs(prompt).result() == scored


def test_a_step_behind_a_refused_batch_of_two_pieces_does_not_wait_for_ever(server):
    client = new_client(service := service_for())
    finish = f"/api/v1/sessions/{service.holder.get_session_id()}/finish"
    server.client.post(finish, json={"reason": {"type": "success"}})
    client.forward_backward(supervised()[:1] * 1025, "cross_entropy")
    with pytest.raises(tinker.NotFoundError):
        client.optim_step(ADAM).result(timeout=10)
    service.holder.close()


def fill_memory(pool):
    """Borrow all that is free, as a job would."""
    return pool.borrow(0, pool.memory - sum(each.needs.memory for each in pool.allocations))


def test_a_finished_samples_memory_goes_to_the_next_client(tmp_path, model_folder):
    with tinker_server(tmp_path, model_folder()) as server, service_for() as service:
        sampler = service.create_sampling_client(base_model="tiny").result()
        params = types.SamplingParams(stop=[*range(1000)])  # It may fill the context, but does not.
        sampler.sample(types.ModelInput.from_ints([5]), 64, params).result()
        assert fill_memory(server.service.resources)
        train(new_client(service))


def test_an_autosave_replaces_no_checkpoint(server, tmp_path):
    with pytest.raises(ZeroDivisionError), service_for() as service:
        path = (client := new_client(service)).save_state("autosave").result().path
        train(client)
        raise ZeroDivisionError
    wait_until(lambda: f"{path}_" in paths(), 10)
    listed = rest_for().list_checkpoints(client.model_id).result().checkpoints
    assert [each.tinker_path for each in listed if not each.expires_at] == [path]


def test_runs_cannot_be_listed_by_project(server):
    with pytest.raises(tinker.BadRequestError, match="keeps no projects"):
        rest_for().list_training_runs(project_id="old").result()


def test_a_checkpoint_is_refused_once_its_models_name_stands_for_another(tmp_path, model_folder):
    with tinker_server(tmp_path, model_folder()), service_for() as service:
        path = new_client(service).save_state("a").result().path
    other = save_model(tmp_path / "other", initializer_range=0.3)
    with tinker_server(tmp_path, other), service_for() as service:
        with pytest.raises(tinker.RequestFailedError, match="other weights than tiny"):
            service.create_training_client_from_state(path).result()
        sampler = service.create_sampling_client(path).result()
        with pytest.raises(tinker.RequestFailedError, match="other weights than tiny"):
            sampler.compute_logprobs(types.ModelInput.from_ints([5, 6])).result()


def test_a_sequence_that_the_memory_cannot_hold_is_refused(tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=8192)
    with tinker_server(tmp_path, model) as server, service_for() as service:
        client, long = new_client(service), supervised([([5] * 3000, [6])])
        held = fill_memory(server.service.resources)
        with pytest.raises(tinker.RequestFailedError, match="A sequence of 3,000 tokens needs"):
            client.forward_backward(long, "cross_entropy").result()
        train(client)
        held.release()
        train(client, long)
