"""Weights that are written a layer at a time are those that transformers and PEFT write."""

import json
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save

import burnish
from burnish.models import saved_weights
from burnish.models.files.writer import TYPE_NAMES, TensorWriter
from burnish.models.save import write_model
from burnish.utils.errors import NonFiniteError, WriteError
from tests.helpers import tiny

CASES = [(kind, None) for kind in ("llama", "gpt2", "qwen3_moe", "gpt_oss", *tiny.RECENT)]
CASES += [
    ("llama", {"rank": 2, "dora": True, "train_tokens": ["a"]}),
    ("qwen2", {"rank": 2, "bias": "all"}),
    ("qwen3_moe", {"rank": 2, "target_parameters": ["down_proj"]}),
]


@pytest.mark.parametrize(("kind", "lora"), CASES)
def test_a_streamed_model_has_the_librarys_bytes(model_folder, tmp_path, kind, lora):
    trainer = burnish.Trainer(model_folder(kind), lora=lora, precision="bf16", device="cpu")
    worker = trainer.worker
    trainer.save_model(tmp_path / "streamed")
    write_model(worker.policy.model, tmp_path / "plain")
    (path,) = (tmp_path / "plain").glob("*.safetensors")
    assert (tmp_path / "streamed" / path.name).read_bytes() == path.read_bytes()
    streamed = dict(worker.stream_weights())
    torch.testing.assert_close(streamed, load_file(path), rtol=0, atol=0)
    assert [*worker.saved_weights().tensors] == [*streamed]


def test_a_large_model_is_cut_into_files_with_an_index(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_weights, "_LARGEST_FILE", 100_000)
    burnish.Trainer(model_folder("qwen3_moe"), precision="fp32").save_model(tmp_path / "cut")
    index = json.loads((tmp_path / "cut/model.safetensors.index.json").read_text())
    assert len({*index["weight_map"].values()}) > 1
    plain = tiny.plain(model_folder("qwen3_moe"))
    loaded = type(plain).from_pretrained(tmp_path / "cut")
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_not_saved(model_folder, tmp_path, value):
    trainer = burnish.Trainer(model_folder(), precision="bf16", device="cpu")
    trainer.worker.policy.hf_model.model.layers[1].mlp.up_proj.weight.data[3, 5] = value
    for write in (trainer.save_model, trainer.save_state):
        with pytest.raises(NonFiniteError):
            write(tmp_path / "saved")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("staging_bytes", [0, 40, 10**6])
def test_the_writer_keeps_the_values_that_it_was_given(tmp_path, staging_bytes):
    tensors = {name: torch.arange(6.0).view(2, 3).to(dtype) for dtype, name in TYPE_NAMES.items()}
    tensors |= {
        "scalar": torch.tensor(2.0),
        "empty": torch.empty(0, 3),
        "turned": torch.rand(2, 3).T,
    }
    tensors["one"] = torch.rand(3, 3)[:1, 0]
    expected = save(
        {k: v.clone().flatten().clone().view(v.shape) for k, v in tensors.items()}, {"format": "pt"}
    )
    writer, path = TensorWriter(staging_bytes), tmp_path / "file"
    writer.create(path, tensors)
    for name, tensor in tensors.items():
        writer.put(path, name, tensor)
        tensor.zero_()
    writer.sync()
    writer.close()
    assert path.read_bytes() == expected


def test_the_writer_keeps_a_failure_until_it_is_flushed(tmp_path):
    writer, path = TensorWriter(), tmp_path / "absent" / "file"
    writer.create(path, {"a": torch.ones(2)})
    writer.put(path, "a", torch.ones(2))
    with pytest.raises(WriteError, match="No such file"):
        writer.flush()


def test_the_writer_refuses_a_missing_tensor_or_one_of_another_size(tmp_path):
    with closing(TensorWriter()) as writer:
        writer.create(path := tmp_path / "file", {"a": torch.ones(2), "b": torch.ones(2)})
        with pytest.raises(ValueError, match="a has 4 bytes instead of 8"):
            writer.put(path, "a", torch.ones(2).bfloat16())
        with pytest.raises(ValueError, match="b was never written"):
            writer.flush()
