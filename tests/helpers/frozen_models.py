"""Reward models and teachers on several ranks."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import transformers

import burnish
from burnish.algorithms.common.extra_models import load_beside
from burnish.models import open_trained
from burnish.trainer.optimizer import to_local
from tests.helpers import reference, tiny

_PAIRS = [([n, 5, 9], [7, n + 1, 3, 8][: 2 + n % 3]) for n in range(1, 8)]
EPISODES = reference.episodes_of(_PAIRS)


def save_reward_model(folder, base):
    transformers.set_seed(0)
    classifier = transformers.AutoModelForSequenceClassification
    classifier.from_pretrained(base, num_labels=1).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


def score(output, names, shards, cluster=None):
    """Writes each model's scores, and what each rank held and did, to a file."""
    parallel = {"shard": "none"} if cluster else {"processes": 1}
    options = {"device": "cpu", "precision": "fp32", "max_length": 64, "micro_batch_tokens": 6}
    seen = {}
    with burnish.Trainer("llama", parallel=parallel, **options) as trainer:
        layout = trainer.config.parallel.model_copy(update={"frozen_shards": shards})
        run = SimpleNamespace(config=replace(trainer.config, parallel=layout), cluster=cluster)
        for name in names:
            model = load_beside(run, open_trained(name))
            cluster.run(_count_passes, model) if cluster else _count_passes(model)
            calls = EPISODES, EPISODES[:1], []
            scores = [row.tolist() for call in calls for row in model.score(call, 0.7)]
            ranks = cluster.run(_of_all, model, cluster) if cluster else [_share(model)]
            seen[name] = {"scores": [value for row in scores for value in row], "ranks": ranks}
            model.close()
    Path(f"{output}.json").write_text(json.dumps(seen))


def _count_passes(model):
    model.passes = passes = []
    model.policy.register_forward_pre_hook(lambda *_: passes.append(1))


def _share(model):
    held = sum(to_local(weight).nbytes for weight in model.policy.parameters())
    return {"bytes": held, "passes": len(model.passes)}


def _of_all(model, cluster):
    return cluster.gather(_share(model))
