"""Token ids and seeds in; ids, log-probabilities, a stop reason and a weight version out."""

from burnish.sampling.local import LocalSampler
from burnish.sampling.protocol import Request, Response, Sample, Sampler, SamplingSettings

__all__ = ["LocalSampler", "Request", "Response", "Sample", "Sampler", "SamplingSettings"]
