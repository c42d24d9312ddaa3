"""The public trainer and its sampler, with the optimizer, precision and parallelism behind them."""

from burnish.trainer.config import TrainerConfig
from burnish.trainer.lr_schedule import LrSchedule
from burnish.trainer.results import ForwardBackwardResult, OptimStepResult
from burnish.trainer.sampler import Sampler
from burnish.trainer.shared_base import SharedBase
from burnish.trainer.trainer import Trainer

__all__ = [
    "ForwardBackwardResult",
    "LrSchedule",
    "OptimStepResult",
    "Sampler",
    "SharedBase",
    "Trainer",
    "TrainerConfig",
]
