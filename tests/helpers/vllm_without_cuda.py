"""Let the real vLLM run its own NCCL and IPC transfers on a CPU, as its --worker-extension-cls.

Only the calls into CUDA and NCCL are replaced, in the worker that imports this. It runs in vLLM's
environment, which has no pytest, so it is copied out of this package together with fake_cuda.py.
"""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import fake_cuda
import torch
from torch.multiprocessing import reductions
from vllm.distributed import get_tensor_model_parallel_rank as own_gpu
from vllm.distributed.weight_transfer import nccl_common, packed_tensor


class Extension:
    pass


def _rebuild(*arguments):
    return fake_cuda.rebuild_cuda_tensor(*arguments[:6], own_gpu(), *arguments[7:])


assert os.environ["VLLM_TARGET_DEVICE"] == "cpu"
_STREAM = SimpleNamespace(synchronize=lambda: None)
nccl_common.uid_init_process_group = fake_cuda.Communicator
packed_tensor._get_streams = lambda device, count: [_STREAM] * count
reductions.rebuild_cuda_tensor = _rebuild
torch.accelerator.current_device_index = lambda: 0
torch.accelerator.synchronize = lambda *device: None
torch.cuda.stream = lambda stream: nullcontext()
torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=fake_cuda.uuid_of(own_gpu()))
