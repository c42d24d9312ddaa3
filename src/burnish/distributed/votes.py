"""Let all ranks leave a pass together when one runs out of memory, with their groups intact.

A collective that one rank never joins cannot be called off. But running out of memory is raised on
the host, so the hosts of a group vote just before each of its collectives. A rank that has failed
votes once in each of its groups, and those who hear of it do the same in their other groups.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from burnish.utils.errors import TrainingError

_NOBODY = -1


class SharedOutOfMemory(TrainingError, torch.OutOfMemoryError):
    """One rank ran out of memory, and every rank raises this."""


@dataclass
class _Pass:
    groups: list[dist.ProcessGroup]
    """Those that have not heard of a failure."""
    failed: int = _NOBODY


# It is no context variable, since a GPU's backward pass runs on another thread.
_current: _Pass | None = None


def vote(group: dist.ProcessGroup) -> None:
    """Call it once a collective's buffers exist, with nothing that can fail left before the launch.

    It waits for the group's hosts, but not for their devices. Outside a pass it does nothing.
    """
    if _current is None:
        return
    if _current.failed == _NOBODY and group in _current.groups:
        _current.failed = _failed_rank([group], _NOBODY)
        if _current.failed != _NOBODY:
            _current.groups.remove(group)
    if _current.failed != _NOBODY:
        raise torch.OutOfMemoryError


@contextmanager
def sharing_out_of_memory(groups: Iterable[dist.ProcessGroup]) -> Iterator[None]:
    """Raise `SharedOutOfMemory` on every rank, if any runs out in the block.

    `groups` are all of this rank's that the block may use. One of them must have every rank.
    """
    global _current
    _current = current = _Pass([group for group in dict.fromkeys(groups) if group.size() > 1])
    try:
        yield
    except torch.OutOfMemoryError:
        current.failed = dist.get_rank() if current.failed == _NOBODY else current.failed
    finally:
        _current = None
    if (failed := _failed_rank(current.groups, current.failed)) != _NOBODY:
        raise SharedOutOfMemory(f"Rank {failed} ran out of memory.")


def _failed_rank(groups: list[dist.ProcessGroup], known: int) -> int:
    """Vote in all groups at once, since it is not known in which of them the others wait.

    An all-to-all takes one hop, where gloo's all-reduce goes twice around a ring of the ranks.
    """
    pending = []
    for group in groups:
        sent, received = torch.full((2, group.size()), known, dtype=torch.int32, device="cpu")
        pending.append((received, dist.all_to_all_single(received, sent, None, None, group, True)))
    for received, work in pending:
        work.wait()
        known = max(known, *received.tolist())
    return known
