"""One loop of a user's, in one process and under `burnish.launch`."""

from functools import partial

import pytest
import torch

import burnish
from tests.helpers import reference

pytestmark = pytest.mark.slow

LAYOUTS = {
    "fsdp": {"shard": "full"},
    "ddp": {"shard": "none"},
    "ulysses": {"sequence": 2, "shard": "full"},
    "zero2": {"strategy": "deepspeed", "stage": 2},
    "zero3": {"strategy": "deepspeed", "stage": 3},
}


def contrast(logprobs, episodes, reference_logprobs, entropy):
    ratios = torch.stack([(a - b).sum() for a, b in zip(logprobs, reference_logprobs, strict=True)])
    return -ratios.log_softmax(0)[0] - 0.1 * torch.cat(entropy).mean()


def loop(model, folder, parallel):
    """Return every figure that the loop sees."""
    episodes = [burnish.Episode([*p, *r]).scaled(0.02) for p, r in reference.random_pairs()]
    options = {
        "precision": "fp32",
        "micro_batch_tokens": 40,
        "optimizer": {"lr": 1e-3, "eps": 1e-3},
    }
    seen = []
    with burnish.Trainer(model, parallel=parallel, **options) as trainer:
        sampler = trainer.sampler()
        trainer.forward_backward(episodes)
        trainer.zero_grad()
        for step in range(3):
            seen.append(trainer.forward_backward(episodes[:5]).loss)
            (group,) = sampler.sample([[1, 5, 9]], 3, max_new_tokens=4, seed=step)
            sampled = [burnish.Episode.from_response(r, advantage=i) for i, r in enumerate(group)]
            seen.append(trainer.forward_backward(sampled, "ppo").loss)
            with pytest.raises(ZeroDivisionError):
                trainer.forward_backward(episodes, lambda *_: 1 / 0)
            if step:  # The reference is first needed after the weights have moved.
                seen.append(trainer.forward_backward(episodes[5:], contrast).loss)
            seen.append(trainer.optim_step().grad_norm)
            if step == 1:
                trainer.save_state(folder)
        trainer.load_state(folder)
        trainer.forward_backward(episodes)
        seen.append(trainer.optim_step().grad_norm)
        return seen + trainer.logprobs(episodes)[0].tolist()


def every_layout(model, folder):
    return {name: loop(model, folder / name, layout) for name, layout in LAYOUTS.items()}


def test_every_layout_gives_what_one_process_gives(model_folder, tmp_path):
    expected = loop(model_folder(), tmp_path / "alone", None)
    found = burnish.launch(partial(every_layout, model_folder(), tmp_path), 2, device="cpu")
    assert found == {name: pytest.approx(expected, rel=1e-3, abs=1e-5) for name in LAYOUTS}


def _cached_tokens(worker):
    (engine,) = worker.engines.values()
    return worker.cluster.gather(sorted(page.tokens[:2] for page in engine._runner.blocks._unused))


def two_turns(model):
    with burnish.Trainer(model, parallel={"shard": "none"}, precision="fp32") as trainer:
        sampler = trainer.sampler()
        sampler.sample([[5, 6], [7, 8]], max_new_tokens=1)
        sampler.sample([[7, 8, 9], [5, 6, 9]], max_new_tokens=1)
        return trainer.worker.on_every_rank(_cached_tokens)


def test_a_later_turn_goes_to_the_rank_that_cached_the_first(model_folder):
    found = burnish.launch(partial(two_turns, model_folder()), 2, device="cpu")
    assert found == [[(5, 6)] * 2, [(7, 8)] * 2]
