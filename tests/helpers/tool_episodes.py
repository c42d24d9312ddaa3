"""Step an environment with scripted replies, or train a model that calls its tools at random."""

import asyncio
import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import burnish
from burnish.config.environment import EnvironmentConfig
from burnish.data import Prompt
from burnish.rewards.environments import EnvRunner
from tests.helpers.parrot_model import save_parrot
from tests.helpers.training import lines, write_rows


def calling(*calls):
    """A reply that makes these calls, each a name and its arguments."""
    made = [
        {"id": f"call{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def saying(text):
    return {"role": "assistant", "content": text}


def runner_of(**settings):
    return closing(EnvRunner(EnvironmentConfig(**settings)))


async def inline(call):
    return call()


async def episode_in(runner, replies, prompt="Go.", row=None, seed=0):
    episode = await runner.open(seed, Prompt(prompt, (), None, row or {}, "line 1"), inline)
    try:
        steps = [await episode.step(reply) for reply in replies]
        rewards = await episode.finish()
    finally:
        await episode.close()
    texts = [message["content"] for step in steps for message in step.messages]
    return SimpleNamespace(episode=episode, steps=steps, texts=texts, rewards=rewards)


def play(replies, prompt="Go.", row=None, **settings):
    with runner_of(**settings) as runner:
        return asyncio.run(episode_in(runner, replies, prompt, row))


def written_call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def caller_recipe(replies, environment, rows=({"prompt": "Go."},) * 2, reward=()):
    """A recipe of two steps, in the working folder, for a model that says one of the replies."""
    if not Path("caller").exists():
        save_parrot("caller", replies, context=4096)
    return {
        "model": {"name": "caller"},
        "method": {"name": "grpo", "group_size": 4},
        "data": {"train": write_rows("rows.jsonl", rows)},
        "environment": environment,
        "reward": list(reward),
        "sampling": {"max_new_tokens": 300},
        "train": {"steps": 2, "batch_size": 1, "max_length": 4096},
        "optimizer": {"lr": 1e-3},
        "device": "cpu",
        "precision": "fp32",
        "output": "run",
    }


def trained(recipe, *overrides):
    """Train, check that the model learned from the tools' results, and return the samples."""
    metrics = burnish.train(recipe, overrides).metrics
    assert len(metrics) == 2 and all(line["environment_failures"] == 0 for line in metrics)
    assert any(line["tool_calls"] > 0 and line["grad_norm"] > 0 for line in metrics)
    return metrics, lines("run/samples.jsonl")


def results_in(sample):
    return [message["content"] for message in sample["messages"] if message["role"] == "tool"]
