"""Write a trainer's tensors from all of its ranks at once, while training goes on."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from burnish.models.files.master_weights import MASTERS_FOLDER
from burnish.models.files.writer import TensorWriter
from burnish.models.hardware import host_memory_bytes
from burnish.models.save import save_masters_config, save_policy_metadata
from burnish.trainer.config import TrainerConfig
from burnish.trainer.grad_scaler import GradScaler
from burnish.trainer.optimizer_state import load_moments, write_moments
from burnish.trainer.worker import Worker
from burnish.utils.background import run_in_background
from burnish.utils.errors import WriteError

Checksums = dict[str, str]
"""Those of the files that the ranks wrote, by their paths in the checkpoint."""


def write_checkpoint(
    worker: Worker, folder: Path, will_wait: bool
) -> tuple[dict[str, Any], Future[Checksums]]:
    """Begin to write the weights, their masters and the moments into an existing folder.

    Return the rest of the state, and a future that ends once every rank's files are on disk. They
    hold the values of this moment, so training may go on.
    """
    config, folder = worker.config, folder.resolve()
    ranks = config.parallel.processes
    save_policy_metadata(worker.policy, config.model, folder)
    worker.saved_weights().write_index(folder, ranks)
    if config.hardware.has_master_weights:
        save_masters_config(worker.policy, folder / MASTERS_FOLDER)
        worker.saved_weights(masters=True).write_index(folder / MASTERS_FOLDER, ranks)
    # Several ranks gain from staging in any case, since it lets them all write at the same time.
    written = worker.on_every_rank(_begin_part, folder, ranks > 1 or not will_wait)
    scale = asdict(worker.scaler) if worker.scaler else None
    name, steps = config.optimizer.name, worker.optimizer.steps
    return {"optimizer": name, "optimizer_steps": steps, "loss_scale": scale}, written


def load_optimizer(worker: Worker, folder: Path, state: Mapping[str, Any]) -> None:
    load_moments(*worker.moments(), folder)
    worker.optimizer.steps = state["optimizer_steps"]
    if worker.scaler and state["loss_scale"]:
        worker.scaler = GradScaler(**state["loss_scale"])


def _begin_part(worker: Worker, folder: Path, may_stage: bool) -> Future[Checksums]:
    """Stage this rank's part on the host, or else write it. A thread sees it onto the disk."""
    worker.free_kv_caches()  # A loop that resumes from here has none, and must round the same.
    config, rank = worker.config, worker.rank
    hardware, loads = config.hardware, [0] * config.parallel.processes
    writer = TensorWriter(_staging_room(config) if may_stage else 0)
    places = {True: folder / MASTERS_FOLDER} if hardware.has_master_weights else {}
    try:
        for masters, place in (places | {False: folder}).items():
            read, are_copies = worker.weight_reader(masters), hardware.device.type != "cpu"
            worker.saved_weights(masters).write(read, writer, place, rank, loads, are_copies)
        write_moments(*worker.moments(), writer, folder, rank, worker.gather)
    except BaseException:
        writer.close()
        raise
    gather: Callable[[Checksums | str], list[Checksums | str]] = worker.background_gather()
    return run_in_background(lambda: _merge(gather(_finish_part(writer, folder))))


def _staging_room(config: TrainerConfig) -> int:
    """Return half of what the process has left. It changes when values are written, not which.

    Only CUDA stages. Other devices train in the host's memory, and faulting in pages for a copy
    takes longer than a write to the page cache, which the kernel empties in the background too.
    """
    if config.hardware.device.type != "cuda":
        return 0
    per_node = config.per_node
    in_container = host_memory_bytes() / per_node - psutil.Process().memory_info().rss
    return max(0, int(min(in_container, psutil.virtual_memory().available / per_node) / 2))


def _finish_part(writer: TensorWriter, folder: Path) -> Checksums | str:
    """Return this rank's checksums, or else why it failed. The others wait for one or the other."""
    try:
        with closing(writer):
            return {str(path.relative_to(folder)): found for path, found in writer.sync().items()}
    except WriteError as error:
        return str(error)
    except Exception as error:
        return f"Could not write {folder}: {error!r}. Earlier checkpoints are intact."


def _merge(results: list[Checksums | str]) -> Checksums:
    checksums: Checksums = {}
    for rank, result in enumerate(results):
        if isinstance(result, str):
            shared = "With several nodes, the folder must be on a file system that they share."
            raise WriteError(f"Rank {rank}: {result} {shared}" if rank else result)
        checksums |= result
    return checksums
