"""Jobs that start from another job's model."""

import json
from dataclasses import replace

import pytest
import torch

from burnish.server.jobs import Submission
from burnish.utils.http_error import HTTPError
from tests.helpers import tiny
from tests.helpers.job_requests import JOBS, downloaded
from tests.helpers.job_servers import DPO, SFT, local
from tests.helpers.staged_server import staged

pytestmark = pytest.mark.slow

LORA = {"lora": {}}


def on(name, recipe=SFT, **model):
    return recipe | {"model": {"name": name, **model}}


def complete(server, *arguments, **fields):
    job = server.service.get(server.submit(*arguments, **fields)["id"])
    server.turn()
    for model in (server.service.folder(job).run.model, server.service.folder(job).merged):
        model.mkdir(parents=True)
    server.puppets[-1].finish()
    assert server.turn()[-1] == "completed"
    return job.id


def delete(server, job):
    return server.client.delete(f"{JOBS}/{job}")


def test_dpo_follows_sft_and_its_model_can_be_downloaded(tmp_path, model_folder):
    with local(tmp_path, model_folder()) as server:
        first = server.finished(output_model="team/tuned@v1")
        second = server.finished(on("team/tuned", DPO, **LORA))
        (warning,) = (text for text in second["warnings"] if "depend" in text)
        assert f"the model of {first['id']}" in warning
        base = server.service.model_folder(server.service.get(first["id"]))
        config = downloaded(server, second, tmp_path / "adapter") / "adapter_config.json"
        assert json.loads(config.read_text())["base_model_name_or_path"] == f"./{first['id']}"

        data = {"dataset_id": "pairs", "batch_size": 4}
        training = {"n_epochs": 1, "data_config": data, "optimizer_config": {"lr": 1e-7}}
        training["dtype"] = "fp32"  # Rounding to bf16 would move the weights more than this rate.
        body = {"job_uuid": "third", "finetuned_model": second["id"], "training_config": training}
        created = server.client.post("/v1/post-training/preference-optimize", json=body)
        third = server.run(created.raise_for_status().json()["id"])
        places = downloaded(server, third, tmp_path / "whole"), base, model_folder()
        last, tuned, original = (tiny.plain(place).lm_head.weight for place in places)
        assert torch.dist(last, tuned) < torch.dist(last, original) / 10


def test_a_downloaded_adapter_with_overrides_names_its_own_base(tmp_path, model_folder):
    with local(tmp_path, model_folder()) as server:
        name = SFT["model"]["name"]
        job = server.finished(on(name, config={"rope_theta": 50}, **LORA))
        folder = downloaded(server, job, tmp_path / "adapter")
    config, trained_on = (
        json.loads((folder / file).read_text())
        for file in ("adapter_config.json", "base_model.json")
    )
    assert config["base_model_name_or_path"] == f"./{name}"
    assert trained_on["config"] == {"rope_theta": 50} and "links" not in trained_on


def test_a_name_is_resolved_once_and_a_registered_one_wins(tmp_path):
    with staged(tmp_path) as server:
        first = complete(server, output_model="tuned")
        later = server.submit(output_model="tuned")["id"]
        assert "since its status is queued" in server.post(on(later)).text
        assert server.submit(on("tuned"))["bases"] == {"tuned": first}
        server.service.store.change(later, lambda job: job.with_status("completed", "Completed."))
    with staged(tmp_path, models={"tuned": tmp_path}) as server:
        server.turn()
        assert server.puppets[-1].recipe["model"]["name"].endswith(f"{first}/run/model")
        assert server.submit(on("tuned"))["bases"] == {}


def test_a_finished_version_of_a_registered_name_is_not_taken_for_it(tmp_path):
    with staged(tmp_path) as server:
        first = complete(server, output_model="default/tiny@v1")
        for config, bases in (("tiny@v1", [first]), ("tiny@v2", []), ("default/tiny", [])):
            body = {"dataset": "chats", "hyperparameters": {"finetuning_type": "lora"}}
            job = server.client.post("/v1/customization/jobs", json=body | {"config": config})
            assert [*server.job(job.json()["id"])["bases"].values()] == bases


def test_a_job_stays_while_unfinished_jobs_or_adapters_need_it(tmp_path):
    with staged(tmp_path) as server:
        whole = complete(server)
        adapter = complete(server, on(whole, **LORA))
        continued = complete(server, on(adapter, **LORA))
        complete(server, on(whole, **LORA), merge=True)
        student = server.submit(SFT | {"method": {"name": "distill", "teacher": whole}})["id"]
        refused = delete(server, whole)
        assert refused.status_code == 409
        assert f": {adapter}, {continued}, {student}. " in refused.text
        server.client.post(f"{JOBS}/{student}/cancel")
        statuses = [delete(server, job).status_code for job in (adapter, whole, continued, whole)]
        assert statuses == [200, 409, 200, 200]


def test_a_base_that_is_deleted_during_the_check_makes_no_job(tmp_path):
    with staged(tmp_path) as server:
        job = server.service.get(server.submit()["id"])
        orphan = replace(job, id="job-new", bases={"tuned": "job-gone"})
        with pytest.raises(HTTPError, match="'tuned' has just been deleted"):
            server.service.store.add(orphan, Submission(SFT))
