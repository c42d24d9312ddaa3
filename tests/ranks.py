"""Many runs in one launch: python -m tests.ranks PROCESSES is what each rank runs."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import burnish
from burnish.cluster.launching import launch, receive_job, report_outcome
from burnish.cluster.placement import find_placement
from burnish.cluster.ranks import joined
from burnish.learner.moments import load_moments
from burnish.runs import RunFolder
from burnish.training.display import Display
from burnish.training.run import run


def train_all(recipes, processes, others=()):
    """An error is left in a file beside the run, so that the other cases still count.

    The leader then calls each of `others` with the cluster.
    """
    settings = [f"parallel.processes={processes}"]
    checked = [burnish.load_recipe(recipe, settings) for recipe in recipes]
    launch(__name__, (checked, others), processes, [str(processes)], lambda: None)


def main(processes):
    place = find_placement(int(processes))
    recipes, others = receive_job() if place.rank == 0 else ((), ())
    with joined(place, "cpu", 60, lambda: None, report_outcome) as cluster:
        if place.rank:
            cluster.serve()
        for recipe in recipes:
            try:
                with RunFolder.locked(recipe.output) as folder, Display() as display:
                    run(recipe, folder, display, cluster.check, cluster)
            except burnish.BurnishError as error:
                Path(f"{recipe.output}.error").write_text(str(error))
        for other in others:
            other(cluster)


def moments_in(checkpoint, like):
    """After one step, Adam's first moment is a tenth of the clipped gradient."""
    stored = load_file(Path(like) / "optimizer.safetensors")
    moments = {name: torch.zeros_like(moment) for name, moment in stored.items()}
    load_moments(moments, {}, Path(checkpoint))
    return {name: moment for name, moment in moments.items() if name.endswith("exp_avg")}


if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    main(*sys.argv[1:])
