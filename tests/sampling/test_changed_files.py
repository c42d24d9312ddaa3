"""Buckets, and the disk route's files, of which only the changed ones are written again."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from burnish.sampling.remote import buckets
from burnish.sampling.remote.changed_files import ChangedFiles
from tests.helpers import vision
from tests.helpers.engine_runs import on
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.training import by_position, train_with, write_rows

DTYPES = st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64])
LAYOUTS = st.lists(st.tuples(DTYPES, st.lists(st.integers(1, 5), max_size=2)), min_size=1)


def model_of(layout):
    generator = torch.Generator().manual_seed(0)
    return {
        f"weight.{index}": torch.randint(100, shape, generator=generator).to(dtype)
        for index, (dtype, shape) in enumerate(layout)
    }


def read(folder):
    """Read every file whole, as the servers do."""
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    files = {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    assert sorted((k, file) for file, held in files.items() for k in held) == sorted(places.items())
    return {name: tensor for held in files.values() for name, tensor in held.items()}, places


@given(LAYOUTS)
def test_buckets_hold_every_tensor_aligned_and_without_gaps(layout):
    tensors = model_of(layout)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 64)
        packed = list(buckets.pack(tensors.items()))
    assert [entry.name for bucket in packed for entry in bucket.entries] == [*tensors]
    for bucket in packed:
        own = [tensors[entry.name] for entry in bucket.entries]
        assert len(bucket.data) <= 64 or len(own) == 1
        for part, tensor in zip(bucket.data.split([t.nbytes for t in own]), own, strict=True):
            assert torch.equal(part.view(tensor.dtype), tensor.flatten())


@pytest.mark.parametrize("users", [None, "max_split_size_mb:64"])
def test_a_bucket_on_a_gpu_is_outside_expandable_segments(users, monkeypatch):
    """It does not ask torch for the settings, since older versions cannot tell."""
    calls = []
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", users or "")
    monkeypatch.delattr(torch._C, "_accelerator_getAllocatorSettings", raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", calls.append)
    monkeypatch.setattr(torch, "empty", lambda size, **_: calls.append(size))
    buckets._allocate(8, torch.device("cuda"))
    assert calls == ["expandable_segments:False", 8, users or "expandable_segments:True"]


@settings(max_examples=30, deadline=None)
@given(LAYOUTS, st.lists(st.sets(st.integers(0, 9)), max_size=4))
def test_each_folder_is_whole_and_a_repeated_change_writes_only_itself(
    tmp_path_factory, layout, changes
):
    root, tensors, files = tmp_path_factory.mktemp("sync"), model_of(layout), ChangedFiles()

    def write(changed):
        for name in changed:
            tensors[name] += 1
        (folder := root / str(len([*root.iterdir()]))).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(buckets, "BUCKET_BYTES", 200)
            files.write(buckets.pack(tensors.items()), folder)
        found, places = read(folder)
        assert all(torch.equal(found[name], tensor) for name, tensor in tensors.items())
        assert {file.parent for file in root.glob("*/*.safetensors")} == {folder}
        return {name: (file, (folder / file).stat().st_ino) for name, file in places.items()}

    write(())
    for indices in changes:
        changed = {f"weight.{index}" for index in indices} & {*tensors}
        before, after = write(changed), write(changed)
        assert {name for name in tensors if before[name] != after[name]} == changed


def test_after_a_failure_everything_is_written_again(tmp_path):
    tensors, files = model_of([(torch.float32, [4])] * 3), ChangedFiles()

    def failing():
        yield from buckets.pack(tensors.items())
        raise OSError

    first, second, third = (Path(tmp_path, name) for name in "abc")
    for folder in (first, second, third):
        folder.mkdir()
    files.write(buckets.pack(tensors.items()), first)
    with pytest.raises(OSError):
        files.write(failing(), second)
    files.write(buckets.pack(tensors.items()), third)
    assert read(third)[0].keys() == tensors.keys()


@pytest.mark.slow
def test_a_frozen_vision_tower_stays_in_its_file(recipe):
    def reading(route, body):
        if "serving" in (path := body.get("kwargs", {}).get("weights_path", "")):
            seen.append(read(Path(path))[1])

    model, seen = vision.save_model("idefics", "idefics3"), []
    write_rows("rows.jsonl", [{"prompt": f"row {n}"} for n in range(8)])
    overrides = [f"model.name={model}", "model.freeze_vision=true", "data.train=rows.jsonl"]
    with StandInEngine("vllm", model) as server:
        server.before = reading
        overrides += ["sampling.max_new_tokens=2", *on(server)]
        result = train_with(recipe, by_position, *overrides)
    assert len(seen) == 4
    assert max(line["sampler_gap"] for line in result.metrics) < 1e-4
    for before, after in pairwise(seen[1:]):
        kept = {name for name in before if before[name] == after[name]}
        assert kept == {name for name in before if "vision_model" in name or "connector" in name}
