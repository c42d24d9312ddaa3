"""Sample on vLLM or SGLang servers, which are sent the policy's weights before each use."""

from burnish.sampling.remote.api import Api, Launch, Weights
from burnish.sampling.remote.fleet import Fleet
from burnish.sampling.remote.process import ServerProcess
from burnish.sampling.remote.replica import Limits, Replica
from burnish.sampling.remote.sglang import SglangApi
from burnish.sampling.remote.vllm import VllmApi

APIS: dict[str, type[Api]] = {"vllm": VllmApi, "sglang": SglangApi}

__all__ = ["APIS", "Api", "Fleet", "Launch", "Limits", "Replica", "ServerProcess", "Weights"]
