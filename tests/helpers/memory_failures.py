"""Make one rank run out of memory at chosen points of a pass."""

from itertools import count, pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import burnish
from burnish.trainer.worker import Worker
from tests.helpers import reference

_PAIRS = [([n, 5, 9], [7, n + 1, 3, 8][: 2 + n % 3]) for n in range(1, 12)]
EPISODES = [episode.with_values(weight=1 / 20) for episode in reference.episodes_of(_PAIRS)]
_TOKENS = 16


class Failing(TorchDispatchMode):
    """Counts the operations that make a new tensor of floats, and fails at one of them."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.in_backward = at, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back with the local tensors.
        result = function(*args, **kwargs or {})
        is_new = not any(returned.alias_info for returned in function._schema.returns)
        if is_new and torch.is_tensor(result) and result.is_floating_point():
            self.in_backward.append(torch._C._current_graph_task_id() >= 0)
            if len(self.in_backward) - 1 == self.at:
                raise torch.OutOfMemoryError("simulated")
        return result


def chosen_points(in_backward, forward_only):
    """The middles of the first and the last micro-batch's forward and backward passes."""
    turns = [n for n in range(1, len(in_backward)) if in_backward[n] != in_backward[n - 1]]
    ends = [0, *turns, len(in_backward)]
    spans = sorted(pairwise(ends), key=lambda span: span[0] - span[1])
    middles = [(a + b) // 2 for a, b in sorted(spans) if b - a > (spans[0][1] - spans[0][0]) / 8]
    forward, backward = ([n for n in middles if in_backward[n] == kind] for kind in (False, True))
    backward = forward if forward_only else backward
    return [forward[0], backward[0], forward[-1], backward[-1]]


def train(output, model, layout, options, cluster=None, points=chosen_points, steps=5):
    """Take steps of two calls. After the first, one rank fails once in each step's second call."""
    size = cluster.place.size if cluster else 1
    trainer = burnish.Trainer(
        model,
        optimizer={"name": "sgd", "max_grad_norm": None},
        parallel={"processes": size, **layout} if cluster else {},
        precision="fp32",
        device="cpu",
        max_length=64,
        micro_batch_tokens=_TOKENS // layout.get("sequence", 1),
        **options,
    )
    on_every_rank, turns = trainer.worker.on_every_rank, count(1)
    before, norms, sizes, failures = on_every_rank(_weights), [], [], [None]
    for step in range(steps):
        trainer.forward_backward(EPISODES[:3])
        if cluster:
            rank = next(turns) % size
            on_every_rank(_fail_in_next_call, rank, failures[step] and failures[step][rank])
        trainer.forward_backward(EPISODES)
        if cluster:
            traces, size_after = on_every_rank(_report)
            sizes.append(size_after)
            chosen = [points(trace, "stage" in layout) for trace in traces] if not step else []
            failures += zip(*chosen, strict=False)
        norms.append(trainer.optim_step(lr=0.05).grad_norm)
    change = {name: weight - before[name] for name, weight in on_every_rank(_weights).items()}
    torch.save({"change": change, "norms": norms, "shrunk": sizes}, output)
    trainer.close()


def fail_for_good(output, cluster):
    """With one episode in each micro-batch, nothing smaller is left to try."""
    options = {"precision": "fp32", "device": "cpu", "max_length": 64}
    with burnish.Trainer("llama", parallel={"shard": "full"}, **options) as trainer:
        trainer.forward_backward(EPISODES[:2])
        expected = trainer.optim_step(lr=0).grad_norm
        trainer.forward_backward(EPISODES[:2])
        trainer.worker.on_every_rank(_fail_in_next_call, 1, 50)
        try:
            trainer.forward_backward(EPISODES[2:4])
        except torch.OutOfMemoryError as error:
            torch.save([str(error), trainer.optim_step(lr=0).grad_norm, expected], output)


def _fail_in_next_call(worker, rank, at):
    def once(*arguments):
        del worker._add_gradient
        with worker.failing:
            return worker._add_gradient(*arguments)

    worker.failing = Failing(at if worker.cluster.place.rank == rank else None)
    worker._add_gradient = once


def _report(worker):
    shrunk = worker._micro_batch_tokens < worker.config.micro_batch_tokens
    worker._micro_batch_tokens = worker.config.micro_batch_tokens
    return worker.cluster.gather(worker.failing.in_backward), worker.cluster.gather(shrunk)


def _weights(worker):
    own = worker.optimizer.parameters.items() if type(worker) is Worker else worker.full_weights()
    return {name: weight.detach().clone() for name, weight in own}
