"""The stand-ins' routes for weights that come with no file, after vLLM 0.30 and SGLang 1.0.1.

Each of a server's ranks receives every bucket on a thread of its own, and supplies its share of
each tensor's values. An exception here becomes the status that the real server would give.
"""

import base64
import io
import math
import pickle
import threading
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.helpers import fake_cuda


class _Receiver:
    def __init__(self, server):
        self.server, self.tensors, self.buckets, self.sources = server, None, 0, set()

    def _on_ranks(self, call):
        def run(rank, future):
            try:
                future.set_result(call(rank))
            except Exception as error:
                future.set_exception(error)

        futures = [Future() for _ in self.server.gpus]
        for rank, future in enumerate(futures):
            threading.Thread(target=run, args=(rank, future), daemon=True).start()
        return [future.result() for future in futures]

    def _load_bucket(self, read):
        """`read` gives a rank its tensors by name."""
        copies = self._on_ranks(read)
        for name, tensor in copies[0].items():
            parts = (c[name].flatten().tensor_split(len(copies))[r] for r, c in enumerate(copies))
            self.tensors[name] = torch.cat([*parts]).view(tensor.shape)
        self.buckets += 1

    def _finish(self):
        tensors, self.tensors = self.tensors, None
        self.server.take(tensors)

    def _opened(self, data):
        self.sources.add(getattr(data, "source", "").rpartition("-")[0])
        return data


class VllmReceiver(_Receiver):
    failure, paused, is_open, _groups = 500, False, False, None

    def init_weight_transfer_engine(self, init_info):
        assert self.server.backend, "Weight transfer not configured"
        getattr(self, f"_init_{self.server.backend}")(**init_info)

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False

    def get_world_size(self):
        return {"world_size": len(self.server.gpus)}

    def start_weight_update(self):
        assert self.server.backend and not self.is_open, "an update is already active"
        self.is_open, self.tensors = True, self.tensors or {}

    def update_weights(self, update_info):
        assert self.is_open, "start_weight_update must be called before update_weights"
        self.is_open = False  # A failure closes it, and leaves the layers empty.
        read = getattr(self, f"_read_{self.server.backend}")
        self._load_bucket(lambda rank: read(rank, **update_info))
        self.is_open = True

    def finish_weight_update(self):
        assert self.is_open, "finish_weight_update called without a matching start"
        self.is_open = False
        self._finish()

    def _init_ipc(self, packed=False):
        assert packed

    def _init_nccl(
        self, rank_offset, world_size, nccl_unique_id_b64, packed, packed_buffer_size_bytes
    ):
        unique_id, self._limit = base64.b64decode(nccl_unique_id_b64), packed_buffer_size_bytes
        assert packed and len(unique_id) == 128
        self._groups = self._on_ranks(
            lambda rank: fake_cuda.Communicator(unique_id, rank_offset + rank, world_size)
        )

    def _read_nccl(self, rank, names, dtype_names, shapes):
        assert self._groups, "NCCL weight transfer not initialized"
        sizes = _sizes(dtype_names, shapes)
        assert sum(sizes[:-1]) <= self._limit, "it would wait for a second broadcast"
        self._groups[rank].broadcast(data := torch.empty(sum(sizes), dtype=torch.uint8), 0)
        return _unpack(data, names, dtype_names, shapes, sizes)

    def _read_ipc(self, rank, names, dtype_names, shapes, ipc_handles_pickled, tensor_sizes):
        gpu = self.server.gpus[rank]
        arguments = pickle.loads(base64.b64decode(ipc_handles_pickled))[fake_cuda.uuid_of(gpu)]
        data = self._opened(fake_cuda.rebuild_cuda_tensor(*arguments[:6], gpu, *arguments[7:]))
        return _unpack(data[: sum(tensor_sizes)], names, dtype_names, shapes, tensor_sizes)


class SglangReceiver(_Receiver):
    failure, paused = 400, False

    def __init__(self, server):
        super().__init__(server)
        self.groups, self.addresses = {}, []

    def init_weights_update_group(
        self, master_address, master_port, rank_offset, world_size, group_name, backend="nccl"
    ):
        def join(rank):
            rank, limit = rank_offset + rank, timedelta(seconds=60)
            url = f"tcp://{master_address}:{master_port}"
            store, *_ = next(dist.rendezvous(url, rank, world_size, timeout=limit))
            # SGLang adds the first prefix, and torch the others as it makes a group.
            for prefix in (group_name, f"{group_name}/", "cpu/"):
                store = dist.PrefixStore(prefix, store)
            return dist.ProcessGroupGloo(store, rank, world_size, limit)

        assert backend == "gloo" and group_name not in self.groups
        self.addresses.append((master_address, master_port))
        self.groups[group_name] = self._on_ranks(join)

    def destroy_weights_update_group(self, group_name):
        del self.groups[group_name]

    def update_weight_version(self, new_version, abort_all_requests=True):
        self.server.label = new_version

    def begin_weight_update(self):
        assert self.tensors is None, "a weight-update session is already open"
        self.tensors = {}

    def end_weight_update(self):
        assert self.tensors is not None, "no weight-update session is open"
        self._finish()

    def update_weights_from_distributed(self, names, dtypes, shapes, group_name, **options):
        def read(rank):
            data = torch.empty(sum(sizes := _sizes(dtypes, shapes)), dtype=torch.uint8)
            self.groups[group_name][rank].broadcast(data, 0).wait()
            return _unpack(data, names, dtypes, [shape or [1] for shape in shapes], sizes)

        self._update(read, **options)

    def update_weights_from_tensor(self, serialized_named_tensors, **options):
        def read(rank):
            bucket = self._unpickle(serialized_named_tensors, rank)
            data = self._opened(bucket["flattened_tensor"])
            return {
                meta.name: data[meta.start_idx : meta.end_idx].view(meta.dtype).reshape(meta.shape)
                for meta in bucket["metadata"]
                if meta.numel == meta.end_idx - meta.start_idx
            }

        self._update(read, **options)

    def load_lora_adapter_from_tensors(self, lora_name, config_dict, serialized_named_tensors):
        tensors, *_ = self._on_ranks(lambda rank: self._unpickle(serialized_named_tensors, rank))
        self.server.take_adapter(lora_name, config_dict, tensors)

    def _update(self, read, load_format=None, flush_cache=True, weight_version=None):
        assert self.tensors is not None and load_format == "flattened_bucket"
        self._load_bucket(lambda rank: _without_lone_halves(read(rank)))
        self.server.label = weight_version or self.server.label
        if flush_cache:
            self.server.cache.clear()

    def _unpickle(self, payloads, rank):
        assert len(payloads) == len(self.server.gpus), "one payload per engine rank"
        content = io.BytesIO(base64.b64decode(payloads[rank], validate=True))
        return _SglangUnpickler(content, self.server.gpus[rank]).load()


class _SglangUnpickler(pickle.Unpickler):
    """It takes a part of what SGLang's list allows."""

    _ALLOWED = (
        *("collections.OrderedDict", "types.SimpleNamespace", "torch._utils._rebuild_tensor_v2"),
        *("torch.Size", "torch.Tensor", "torch.storage.TypedStorage"),
        "torch.storage._load_from_bytes",
    )

    def __init__(self, file, gpu):
        super().__init__(file)
        self._gpu = gpu

    def find_class(self, module, name):
        if name == "rebuild_cuda_tensor":
            return self._rebuild
        is_dtype = module == "torch" and isinstance(getattr(torch, name), torch.dtype)
        assert is_dtype or f"{module}.{name}" in self._ALLOWED, f"Blocked {module}.{name}"
        return super().find_class(module, name)

    def _rebuild(self, *arguments):
        assert arguments[6] == fake_cuda.uuid_of(self._gpu), "an index would be another GPU's"
        return fake_cuda.rebuild_cuda_tensor(*arguments)


def _without_lone_halves(tensors):
    """SGLang's GLM loads these two only if they come in one request, and says nothing otherwise."""
    halves = "q_a_proj", "kv_a_proj_with_mqa"
    return {
        name: tensor
        for name, tensor in tensors.items()
        if all(name.replace(*swap) in tensors for swap in (halves, halves[::-1]))
    }


def _sizes(dtypes, shapes):
    return [math.prod(s) * getattr(torch, d).itemsize for d, s in zip(dtypes, shapes, strict=True)]


def _unpack(data, names, dtypes, shapes, sizes):
    parts = zip(names, dtypes, shapes, data.split(sizes), strict=True)
    return {name: part.view(getattr(torch, d)).view(*shape) for name, d, shape, part in parts}
