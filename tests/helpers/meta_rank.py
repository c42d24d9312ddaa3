"""Rank 0 of a large job: the real worker, on meta tensors and torch's fake process group.

Meta tensors have shapes and no values. `_stand_ins` has all that is replaced for that reason.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # The collectives' kernels for meta tensors.
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from burnish.batch import PrefixTree
from burnish.distributed.cluster import Cluster
from burnish.models import fast_path, load, policy, tiling
from burnish.models.attention import AttentionOptions, TreeAttention
from burnish.models.fused.fusion import Fusion
from burnish.models.moe.grouped import GroupedExperts
from burnish.models.moe.parallel import ExpertGroup
from burnish.models.spec import new_meta_model
from burnish.trainer.offload import Offloader
from burnish.trainer.parallel import ddp
from burnish.trainer.parallel.dims import ParallelDims
from burnish.trainer.parallel.workers import build_worker

aten = torch.ops.aten


@contextmanager
def meta_worker(config):
    """Yield the worker of a `TrainerConfig` that is for GPUs. It takes a process of its own."""
    size = config.parallel.processes
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    cluster = _AlikeRanks(size, config.per_node)
    try:
        with ExitStack() as stack:
            for stand_in in _stand_ins(config):
                stack.enter_context(stand_in)
            dims = ParallelDims.of(config.parallel, cluster, "meta")
            yield build_worker(config, Offloader(), cluster, dims)
    finally:
        dist.destroy_process_group()


class _AlikeRanks(Cluster):
    """Every rank is taken to do and to say what rank 0 does."""

    def __init__(self, size, per_node):
        self.place = SimpleNamespace(rank=0, size=size, per_node=per_node)
        self._control, self._heartbeat = dist.new_group(), SimpleNamespace(name="Rank 0")

    def gather(self, value):
        return [value] * self.place.size


def _stand_ins(config):
    # The meta device takes CUDA's place, and has the CPU's streams, which do nothing.
    hardware = replace(config.hardware, device=torch.device("meta"))
    yield patch.object(ddp, "choose_hardware", lambda *_: hardware)
    for sizes in (policy.CHUNK_LOGITS, tiling.FEED_FORWARD_TILE):
        yield patch.dict(sizes, meta=sizes["cuda"])
    device = SimpleNamespace(**vars(torch.cpu) | {"current_device": lambda: None})
    yield patch.object(torch, "meta", device, create=True)
    yield patch.object(torch.cpu.Stream, "record_event", lambda self: torch.cpu.Event())
    yield patch.object(FSDPParamGroup, "_validate_no_meta_params", lambda self: None)
    # No file is read, and no value can be.
    yield patch.object(load, "_load_hf_model", lambda s, dtype, *_: new_meta_model(s).to(dtype))
    yield _ReadsGiveOnes()
    # Every kernel passes its comparison with plain torch, and attention is only a shape.
    yield patch.object(fast_path, "_Probe", _passing_probe)
    yield patch.object(Fusion, "_check", lambda *_: True)
    yield patch.object(GroupedExperts, "_has_kernel", True)
    yield patch.object(policy, "fused_softmax_works", lambda *_: True)
    yield patch.object(TreeAttention, "__call__", _attend)
    yield patch.object(ExpertGroup, "_count", _random_routing(config.model.config))


class _ReadsGiveOnes(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        if op is aten.bincount.default and args[0].is_meta:  # Loading runs two tokens by expert.
            return torch.tensor([len(args[0])])
        if op is aten.copy_.default and args[1].is_meta:
            return args[0]
        if op is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == _HOST:
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return op(*args, **kwargs)


_HOST = torch.device("cpu")


def _passing_probe(model):
    def run():
        model.read(PrefixTree.of([(1, 2)]))  # A kernel's first call differs from its others.
        return True

    options = {m: AttentionOptions(m.scaling) for m in model.modules() if hasattr(m, "q_proj")}
    return SimpleNamespace(obstacle=None, options=options, packed_matches=run)


def _attend(self, layer, query, key, value, options):
    attention = aten._scaled_dot_product_flash_attention_for_cpu
    return attention(query, key, value, is_causal=True)[0].transpose(1, 2)


def _random_routing(config):
    """Each token draws its experts at random, and every other rank sends what this one does."""
    generator, counts = torch.Generator().manual_seed(0), {}

    def count(group, choices):
        if (tokens := choices.shape[1]) not in counts:
            scores = torch.rand(tokens, group.size * group.count, generator=generator)
            ranks = scores.topk(config.num_experts_per_tok).indices // group.count
            sent = [int((ranks == rank).any(1).sum()) for rank in range(group.size)]
            counts[tokens] = sent, sent, ranks.numel()
        return counts[tokens]

    return count
