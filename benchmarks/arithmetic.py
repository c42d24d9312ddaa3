"""How many operations a step needs at least, and how many a second this machine can do."""

import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL, Workload
from burnish.model.products import Products

_SIDE, _REPEATS = 2048, 10


def peak_flops() -> float:
    """The best rate of a large square product, over fp32 and bf16, the default BLAS and oneDNN."""
    routes = [Products(onednn=on) for on in {False, torch.backends.mkldnn.is_available()}]
    fastest = float("inf")
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(_SIDE, _SIDE, dtype=dtype)
        for products in routes * _REPEATS:
            started = time.perf_counter()
            products.linear(x, x)
            fastest = min(fastest, time.perf_counter() - started)
    return 2 * _SIDE**3 / fastest


def step_flops(workload: Workload, response_tokens: float) -> float:
    """Matrix products of one sampling pass and one training pass, with each prompt read once."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    body = sum(p.numel() for p in model.base_model.layers.parameters() if p.ndim == 2)
    head = model.get_output_embeddings().weight.numel()
    prompts = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        [row["prompt"] for row in workload.rows()], add_generation_prompt=True
    )
    prompt_tokens = sum(map(len, prompts["input_ids"])) / (workload.steps + 1)
    # Two operations for each weight and token in a forward pass, and four in a backward pass.
    return 8 * (body * prompt_tokens + (body + head) * response_tokens)
