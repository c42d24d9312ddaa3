"""What earlier versions stored. The RL run of the same folder is resumed in test_resume.py."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import burnish
from burnish.models import open_trained
from tests.helpers.paths import FIXTURES_DIR
from tests.helpers.training import lines


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES_DIR / "format-1", tmp_path / "copy"))


def test_a_dpo_run_resumes_with_its_stored_reference(monkeypatch):
    before = lines("dpo-run/metrics.jsonl")
    monkeypatch.setattr("burnish.algorithms.common.preference.pair_logprobs", lambda *_: 1 / 0)
    metrics = burnish.train("dpo-run/recipe.yaml", ["train.steps=3"]).metrics
    assert metrics[:2] == before and metrics[2]["margin"] > 0


def test_a_sharded_ppo_run_resumes_with_its_critic_and_its_pending_rollout():
    """It had reached step 4, and its checkpoint is of step 2."""
    before = lines("ppo-run/metrics.jsonl")
    metrics = burnish.train("ppo-run/recipe.yaml", ["parallel.processes=1"]).metrics
    assert metrics[:2] == before[:2]
    for key in ("grad_norm", "critic_grad_norm", "kl_coef", "stale_updates"):
        assert metrics[3][key] == pytest.approx(before[3][key], rel=1e-3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_format_2_loads():
    """Two ranks wrote it in bf16, under ZeRO, which cut a weight in the middle of a row."""
    checkpoint, trainer = (
        FIXTURES_DIR / "format-2/step-2",
        burnish.Trainer("base", precision="bf16"),
    )
    trainer.load_state(checkpoint)
    optimizer = trainer.worker.optimizer
    moments = {key: torch.empty_like(moment) for key, moment in optimizer.moments.items()}
    dcp.load(moments, storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint)))
    masters = {
        f"model.{k}": v for k, v in load_file(checkpoint / "masters/model.safetensors").items()
    }
    torch.testing.assert_close(optimizer.moments, moments, rtol=0, atol=0)
    torch.testing.assert_close(optimizer.masters, masters, rtol=0, atol=0)
    assert trainer.weight_version == 2


def test_an_exported_adapter_opens_with_its_base_and_prompting():
    assert open_trained("export").tokens.prompting.system_prompt == "be brief"
    assert burnish.export("export", "merged", merge=True).logit_error < 1e-5
