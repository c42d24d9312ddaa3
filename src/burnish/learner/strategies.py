"""Choose a layout's learner. Each strategy's library is imported only if it is used."""

from burnish.cluster.ranks import Cluster
from burnish.learner.distributed import DistributedLearner
from burnish.learner.grid import Grid
from burnish.learner.setup import Setup


def open_twin(cluster: Cluster, grid: Grid, setup: Setup) -> DistributedLearner:
    """For `Cluster.create`."""
    if grid.settings.zero_stage:
        from burnish.learner.zero import ZeroLearner

        return ZeroLearner(cluster, grid, setup)
    if grid.sharers > 1:
        from burnish.learner.fsdp import FsdpLearner

        return FsdpLearner(cluster, grid, setup)
    return DistributedLearner(cluster, grid, setup)
