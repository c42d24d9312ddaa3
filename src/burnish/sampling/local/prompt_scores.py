"""The log-probabilities at a prompt's own positions."""

from typing import NamedTuple

import torch
from torch import Tensor

from burnish.batch import PrefixTree
from burnish.models import Policy
from burnish.sampling.local.adapters import Adapter, AdapterStack
from burnish.sampling.protocol import Request


class PromptScores(NamedTuple):
    """Each is on the CPU, with a row for each position that was scored."""

    logprobs: Tensor
    top_logprobs: Tensor
    top_tokens: Tensor


def score_prompt(
    policy: Policy,
    stack: AdapterStack,
    adapter: Adapter | None,
    request: Request,
    targets: Tensor,
    top_k: int,
) -> PromptScores:
    """Score `targets`, as [positions, any], in place of the prompt's last tokens."""
    device = policy.hardware.device
    indices = torch.tensor(stack.indices([adapter]), device=device)
    with stack.applied(indices):
        hidden = policy.read(PrefixTree.of([request.prompt], images=[request.images]))
    chunks, parts = hidden[-len(targets) - 1 : -1].split(policy.chunk_rows), []
    for rows, wanted in zip(chunks, targets.to(device).split(policy.chunk_rows), strict=True):
        logprobs = stack.logits(rows, indices).log_softmax(-1)
        parts.append((logprobs.gather(1, wanted), *logprobs.topk(top_k)))
    return PromptScores(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))
