"""Token ids and seeds in; ids, log-probabilities, a stop reason and a weight version out."""

from burnish.sampling.local.adapters import Adapter
from burnish.sampling.local.engine import Generation, LocalEngine
from burnish.sampling.protocol import Request, Response, Sample, SamplingParams
from burnish.sampling.session import Engine, Job, Session

__all__ = [
    "Adapter",
    "Engine",
    "Generation",
    "Job",
    "LocalEngine",
    "Request",
    "Response",
    "Sample",
    "SamplingParams",
    "Session",
]
