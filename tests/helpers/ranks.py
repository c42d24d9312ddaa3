"""Many runs in one launch."""

import gc
import os
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from safetensors.torch import load_file

import burnish
from burnish.distributed.launch import current_cluster, launch
from burnish.trainer.optimizer_state import load_moments
from burnish.trainer.parallel.dims import ParallelDims
from tests.helpers.forks import Forked


def train_all(recipes, processes, others=(), forked=False, device="cpu"):
    """An error is left in a file beside the run, so that the other cases still count.

    Rank 0 then calls each of `others` with the cluster. Forked ranks start sooner, but share
    their hash seed, so they cannot show that a result depends on the order of a set.
    """
    settings = [f"parallel.processes={processes}"]
    main = partial(_train_all, [burnish.load_recipe(each, settings) for each in recipes], others)
    start = partial(launch, main, processes, device=device)
    if not forked:
        with patch.dict(os.environ, TQDM_DISABLE="1"):
            start()
        return
    ranks = [Forked(start, env=env) for env in environments(processes)]
    errors = [rank.communicate(timeout=1800)[1] for rank in ranks]
    assert not any(rank.returncode for rank in ranks), "\n".join(errors)


def environments(processes):
    """Each rank's, as torchrun sets it."""
    common = meeting_place() | {"WORLD_SIZE": str(processes)}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def assert_all_gone(processes):
    for process in psutil.wait_procs(processes, timeout=30)[1]:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE


def meeting_place():
    """An environment in which the ranks of one job find each other on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | address | {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}


def _train_all(recipes, others):
    cluster = current_cluster()
    cluster.run(_import_and_freeze)
    _reuse_groups(cluster)
    for recipe in recipes:
        try:
            burnish.train(recipe)
        except burnish.BurnishError as error:
            Path(f"{recipe.output}.error").write_text(str(error))
    for other in others:
        other(cluster)


def _import_and_freeze():
    import_module("burnish.runs.run")
    gc.freeze()  # DeepSpeed collects garbage at each start.


def _reuse_groups(cluster):
    """A real job makes one grid. Here, the idle threads of a hundred would take a whole core."""
    create, grids = cluster.create, {}

    def reusing(factory, *arguments):
        if factory != ParallelDims.of:
            return create(factory, *arguments)
        settings, _, device = arguments
        shape = (
            settings.shard_degree(cluster.place.per_node),
            settings.sequence,
            settings.expert,
            device,
        )
        if shape not in grids:
            grids[shape] = create(factory, *arguments)
        return create(partial(replace, settings=settings), grids[shape])

    cluster.create = reusing


def moments_in(checkpoint, like):
    """After one step, Adam's first moment is a tenth of the clipped gradient."""
    stored = load_file(Path(like) / "optimizer.safetensors")
    moments = {name: torch.zeros_like(moment) for name, moment in stored.items()}
    load_moments(moments, {}, Path(checkpoint))
    return {name: moment for name, moment in moments.items() if name.endswith("exp_avg")}
