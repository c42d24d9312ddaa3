"""What the tests against the real vLLM share."""

import socket

import torch

from burnish.sampling.remote.client import ServerAddress
from burnish.sampling.remote.vllm import VllmClient
from tests.helpers import tiny, vision
from tests.helpers.training import write_rows

ON_GPU = torch.cuda.is_available()
# On a GPU, vLLM's adapter kernels need half precision.
DTYPE, PRECISION = ("float16", "fp16") if ON_GPU else ("float32", "fp32")
GAP = 2e-2 if ON_GPU else 1e-4
# The CPU build dies if it has to read the prompt of a request with a seed in several steps.
ARGS = ["--enforce-eager", "--max-num-batched-tokens", "2048"]
# With an adapter slot on the head, the CPU build dies when it is asked to score a prompt.
LAYERS = ["--lora-target-modules", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# Longer than a block of vLLM's cache, so that a stale cache would show.
LONG_PROMPT = (1, *(4 + n * 7 % 36 for n in range(300)))


class OnAPort(VllmClient):
    key_variable = "UNUSED_KEY"

    @staticmethod
    def listen_privately(folder, key):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        return ServerAddress(f"http://127.0.0.1:{port}"), ["--host", "127.0.0.1", "--port", port]


def plain_logprobs(folder, tokens, start):
    table = tiny.plain(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return table[range(start - 1, len(tokens) - 1), tokens[start:]].tolist()


def on_pictures(model):
    """Return settings for rows with two pictures, one, and none."""
    for seed in range(2):
        vision.noise(seed, 24, 16 + 8 * seed).save(f"{seed}.png")
    rows = [{"prompt": "what?", "images": [f"{n}.png" for n in range(count)]} for count in range(3)]
    write_rows("pictures.jsonl", [row | {"answer": "1"} for row in rows])
    return [f"model.name={model}", "data.train=pictures.jsonl", "train.batch_size=3"]
