"""Train an adapter in bf16 on a model whose routers transformers keeps in fp32."""

import torch

import burnish
from tests.helpers.failed_updates import EPISODES


def train(output, layout, cluster=None):
    """Writes the weights that a router computed with, with its scores and gradient norm."""
    parallel = {"processes": cluster.place.size, **layout} if cluster else {"processes": 1}
    settings = {"precision": "bf16", "device": "cpu", "max_length": 64, "optimizer": {"eps": 1e-3}}
    trainer = burnish.Trainer("deepseek_v3", lora={"rank": 2}, parallel=parallel, **settings)
    weights = []
    router = trainer.worker.policy.layers[1].mlp.gate
    router.register_forward_hook(lambda module, *_: weights.append(module.weight.clone()))
    scores = torch.cat(trainer.forward_backward(EPISODES).target_logprobs)
    norm = trainer.optim_step(1e-3).grad_norm
    trainer.target_logprobs(EPISODES)
    torch.save({"weights": weights, "norm": norm, "scores": scores}, f"{output}.pt")
