"""Try each route of weight sync on the real vLLM and SGLang, in a child process."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

import torch

import burnish
from burnish.sampling import SamplingParams

_PROMPTS, _SAMPLES, _TOKENS, _UPDATES = [[5, 6, 7], [8, 9]], 4, 16, 2
_LEARNING_RATE = 1e-3  # An update must move the log-probabilities well beyond rounding.
_MEMORY_SHARE = 0.3


def measure(model: str, device: str, precision: str, engine: Mapping[str, Any], lora: bool) -> Any:
    """Time a sync, and compare the server with the trainer after each of a few updates."""
    if device == "cuda":
        apart = engine["sync"] == "nccl"
        if apart and torch.cuda.device_count() < 2:
            return {"skipped": "it needs a second GPU"}
        engine = {**engine, "devices": [int(apart)], "memory_share": _MEMORY_SHARE}
    settings = {"device": device, "precision": precision, "max_length": 64}
    seconds, gaps, moves = [], [], []
    with burnish.Trainer(model, lora={"rank": 8} if lora else None, **settings) as trainer:
        sampler = trainer.sampler(engine)
        episodes = _sample(sampler, seed=0)
        for update in range(1, _UPDATES + 1):
            trainer.forward_backward(episodes, loss="ppo")
            trainer.optim_step(lr=_LEARNING_RATE)
            moves.append(_gap(trainer, episodes))
            started = time.perf_counter()
            with sampler.serving(SamplingParams(_TOKENS)):
                seconds.append(time.perf_counter() - started)
            gaps.append(_gap(trainer, episodes := _sample(sampler, update)))
    # Stale weights would be as far from the trainer's as an update has moved those.
    if max(gaps) > min(moves) / 2:
        raise burnish.BurnishError(
            f"The server is {max(gaps):.2g} nats a token from the trainer, and an update moves "
            f"the trainer by {min(moves):.2g}."
        )
    return {"seconds": median(seconds), "gap": max(gaps), "moved": min(moves)}


def _sample(sampler: "burnish.Sampler", seed: int) -> list["burnish.Episode"]:
    groups = sampler.sample(_PROMPTS, _SAMPLES, max_new_tokens=_TOKENS, stop_ids=[], seed=seed)
    return [burnish.Episode.from_response(r, advantage=1.0) for group in groups for r in group]


def _gap(trainer: "burnish.Trainer", episodes: Sequence["burnish.Episode"]) -> float:
    """Return the mean distance between the trainer's log-probabilities and the sampled ones."""
    found = trainer.forward_backward(episodes, loss="ppo").target_logprobs
    trainer.zero_grad()
    sampled = (episode.values["sampler_logprob"] for episode in episodes)
    return fmean(
        abs(a - b) for own in zip(found, sampled, strict=True) for a, b in zip(*own, strict=True)
    )
