"""The optimizer's state comes back whole, however it was cut when saved and when loaded."""

import math
import pickle
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from burnish import InputError
from burnish.models.files.writer import TensorWriter
from burnish.trainer.optimizer_state import Shard, load_moments, write_moments


def parts_of(whole, cuts):
    edges = [0, *sorted(cuts), whole.numel()]
    return [
        ({"w": whole.flatten()[start:stop].clone()}, {"w": Shard(whole.shape, start)})
        for start, stop in pairwise(edges)
    ]


def write(parts, folder):
    """The ranks take turns: first to show their plans, and then to write."""
    plans = []

    def show(plan):
        plans.append(plan)
        raise StopIteration

    for part in parts:
        with suppress(StopIteration):
            write_moments(*part, None, folder, 0, show)
    for rank, part in enumerate(parts):
        with closing(TensorWriter()) as writer:
            write_moments(*part, writer, folder, rank, lambda _: plans)
            writer.flush()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 5), max_size=3), st.integers(1, 2), st.data())
def test_any_ranges_resume_as_any_others(shape, replicas, data):
    whole = torch.arange(1.0, 1 + math.prod(shape)).view(shape)
    saved, loaded = (data.draw(st.lists(st.integers(0, whole.numel()), max_size=4)) for _ in "ab")
    with TemporaryDirectory() as folder:
        write(parts_of(whole, saved) * replicas, Path(folder))
        for moments, shards in parts_of(whole, loaded):
            found = torch.zeros_like(moments["w"])
            load_moments({"w": found}, shards, Path(folder))
            assert torch.equal(found, moments["w"])


def test_a_missing_ranks_file_is_noticed(tmp_path):
    write(parts_of(torch.ones(4, 3), [6]), tmp_path)
    (tmp_path / "optimizer.1.safetensors").unlink()
    with pytest.raises(InputError, match="lacks some of the optimizer's state, such as w"):
        load_moments({"w": torch.zeros(4, 3)}, {}, tmp_path)


@pytest.mark.parametrize("sharding", ["{", '{"x": 1}', '{"w": {"saved_offsets": [9, 9, 9]}}'])
def test_offsets_that_make_no_sense_are_refused(tmp_path, sharding):
    path = tmp_path / "optimizer.safetensors"
    save_file({"w": torch.ones(4, 3)}, path, {"DCP_SHARDING_INFO": sharding})
    with pytest.raises(InputError):
        load_moments({"w": torch.zeros(4, 3)}, {}, tmp_path)


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_in_a_checkpoint_is_never_loaded(tmp_path):
    write(parts_of(torch.ones(4, 3), []), tmp_path)
    content = pickle.dumps(_Touches(tmp_path / "ran"))
    (tmp_path / ".metadata").write_bytes(content)
    load_moments({"w": torch.zeros(4, 3)}, {}, tmp_path)
    (tmp_path / "optimizer.0.distcp").write_bytes(content)
    with pytest.raises(InputError, match="cannot be loaded"):
        load_moments({"w": torch.zeros(4, 3)}, {}, tmp_path)
    assert not (tmp_path / "ran").exists()
