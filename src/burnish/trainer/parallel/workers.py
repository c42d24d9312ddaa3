"""Choose the worker for a layout. Each strategy's library is imported only if it is used."""

from burnish.distributed.cluster import Cluster
from burnish.models.runtime import without_progress_bars
from burnish.trainer.config import TrainerConfig
from burnish.trainer.offload import Offloader
from burnish.trainer.parallel.ddp import DdpWorker
from burnish.trainer.parallel.dims import ParallelDims


def build_worker(
    config: TrainerConfig, offloader: Offloader, cluster: Cluster, dims: ParallelDims
) -> DdpWorker:
    """Return this rank's worker. Call it through `Cluster.create`."""
    with without_progress_bars():
        if config.parallel.zero_stage:
            from burnish.trainer.parallel.zero import ZeroWorker

            return ZeroWorker(config, offloader, cluster, dims)
        if config.parallel.shard == "optimizer":
            from burnish.trainer.parallel.optimizer_sharding import OptimizerShardedWorker

            return OptimizerShardedWorker(config, offloader, cluster, dims)
        if dims.shard_degree > 1 or dims.experts:
            from burnish.trainer.parallel.fsdp import FsdpWorker

            return FsdpWorker(config, offloader, cluster, dims)
        return DdpWorker(config, offloader, cluster, dims)
