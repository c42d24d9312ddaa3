"""Describe the servers that a trainer samples on, and check them without calling any."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from burnish.config.engine import EngineConfig, SyncRoute
from burnish.models import Hardware, ModelSpec
from burnish.models.lora.files import adapts_tower
from burnish.models.lora.targets import expert_weights
from burnish.models.shape import meta_model, trainable_meta_model
from burnish.sampling.protocol import SamplingParams
from burnish.sampling.remote import CLIENTS
from burnish.sampling.remote.launch import find_program, needs_rounding
from burnish.utils.errors import InputError, join_names

_OTHERWISE = "train all weights, or set engine.name=local"
_LOADING_FLAGS = ("--load-format", "--weight-transfer-config")
_RESCALE = (
    "SGLang would scale the adapter by alpha / rank all the same. Remove it, and multiply "
    "model.lora.alpha by the square root of the rank"
)
TRAINED_ROWS = (
    "model.lora.train_tokens: a server cannot load an adapter that trains rows of the embedding. "
    f"Set it to [] and use a template whose tokens the model knows, {_OTHERWISE}"
)


def unserved_layers(model: ModelSpec, engine: str) -> list[str]:
    """Return the names, such as kv_b_proj, of the adapted layers that the engine cannot adapt."""
    if not model.settings.lora:
        return []
    modules = trainable_meta_model(model).named_modules()
    adapted = (
        name.rpartition(".")[2]
        for name, module in modules
        if any(p.requires_grad for p in module.parameters(recurse=False))
    )
    return sorted({name for name in adapted if not CLIENTS[engine].adapts(name)})


def check_takes_images(model: ModelSpec, engine: str) -> None:
    """Refuse an engine that takes none, and a stored adapter that reaches the vision tower."""
    if not CLIENTS[engine].takes_images:
        raise InputError(f"engine.name: {engine} cannot be sent images. Set it to vllm or local.")
    if model.adapter and model.settings.lora and adapts_tower(model.adapter, meta_model(model)):
        raise InputError(
            "engine: a server would sample without the adapter on the vision tower. Use the local "
            "engine, or what `burnish export --merge` makes of it."
        )


@dataclass(frozen=True)
class EngineSpec:
    config: EngineConfig
    model: ModelSpec
    hardware: Hardware
    folder: Path
    """Where the servers' logs and weights go."""
    longest: int
    """The longest sequence that the servers must take."""
    context: int
    """The context that servers are started with."""
    per_node: int
    """The number of training processes on each node. They have its first GPUs."""
    params: SamplingParams | None = None
    """The settings that training samples with, if they are known in advance."""

    @property
    def shares_gpus(self) -> bool:
        starts_on_gpus = self.config.starts_servers and self._on_gpus
        return starts_on_gpus and min(self.config.gpus) < self.per_node

    @property
    def sleeps(self) -> bool:
        return self.shares_gpus if self.config.sleep == "auto" else self.config.sleep

    @property
    def sync(self) -> SyncRoute:
        """The route that is tried first. With `auto`, the disk takes over if it fails its check."""
        engine = self.config
        if engine.sync != "auto":
            return engine.sync
        if engine.weights_folder or self._loading_flag:
            return "disk"
        if self.model.settings.lora:  # It is small, and servers on this host see its folder.
            return "http" if engine.url and "http" in CLIENTS[engine.name].routes else "disk"
        # A user's server that sleeps is taken to be on training's GPUs, where NCCL cannot reach it.
        # A user's SGLang joins any group, and stalls for 30 minutes if it cannot reach this host.
        if not self._has_gpu_routes or (engine.url and (self.sleeps or engine.name == "sglang")):
            return "disk"
        return "ipc" if self.shares_gpus else "nccl"

    def check(self, only_planning: bool = False) -> None:
        """A plan may be for another machine, so what this one lacks is then only a warning."""
        if faults := [
            *self._unservable(),
            *self._unusable_route(),
            *(() if only_planning else self._missing_here()),
        ]:
            raise InputError(f"{faults[0]}.")

    def check_images(self) -> None:
        check_takes_images(model := self.model, self.config.name)
        if model.settings.lora and not model.freezes_tower:
            raise InputError(
                "model.freeze_vision: a server would sample without the adapter on the vision "
                f"tower. Set it to true, {_OTHERWISE}."
            )

    def warnings(self, elsewhere: bool = False) -> Iterator[str]:
        yield from () if elsewhere else (f"{fault}." for fault in self._missing_here())
        if layers := unserved_layers(self.model, self.config.name):
            yield (
                f"model.lora.target_modules: {self.config.name} may refuse or ignore the adapter "
                f"on {join_names(layers)}. Leave them out, or set engine.name=local."
            )
        for name in () if self._on_gpus else self.config.changed("devices", "memory_share"):
            yield f"engine.{name} acts only on CUDA, so it has no effect here."

    @property
    def _on_gpus(self) -> bool:
        return self.hardware.device.type == "cuda"

    @property
    def _has_gpu_routes(self) -> bool:
        return self._on_gpus

    @property
    def _loading_flag(self) -> str | None:
        """A flag of the user's in place of one that a transfer would start the servers with."""
        given = (re.split("[=.]", word)[0].replace("_", "-") for word in self.config.args)
        return next((flag for flag in given if flag in _LOADING_FLAGS), None)

    def _unusable_route(self) -> Iterator[str]:
        engine, route, lora = self.config, self.config.sync, self.model.settings.lora
        if route in ("auto", "disk"):
            return
        offered = CLIENTS[engine.name].routes
        offered = tuple(r for r in offered if not lora or r in ("disk", "http"))
        if route not in offered:
            what = "an adapter" if lora else "weights"
            yield f"engine.sync: {engine.name} takes {what} only by {' or '.join(offered)}"
        if route != "http" and not self._has_gpu_routes:
            yield f"engine.sync: {route} needs training to be on CUDA. Remove it"
        if route == "nccl" and self.shares_gpus and 0 in engine.gpus:
            yield (
                "engine.sync: NCCL cannot reach a server on rank 0's own GPU. Set it to ipc, or "
                "give the servers other engine.devices"
            )
        if self._loading_flag and not lora:
            yield f"engine.args: with engine.sync={route}, Burnish decides {self._loading_flag}"

    def _unservable(self) -> Iterator[str]:
        model, engine, client = self.model, self.config, CLIENTS[self.config.name]
        if self.params and (reason := client.unsupported_sampling(self.params)):
            yield reason
        heads = getattr(model.config.get_text_config(), "num_attention_heads", 0)
        if heads % engine.gpus_per_replica:
            yield f"engine.tensor_parallel: choose a number that divides the model's {heads} heads"
        if model.settings.quantization == "nf4":
            yield (
                "model.quantization: a server would sample from the base as it is stored, not in "
                "nf4. Remove the engine section, which a run under way also allows, or start a "
                "run with model.quantization=none"
            )
        if not (lora := model.settings.lora):
            return
        for name in client.unservable_in(lora):
            remedy = "Set it to []" if name == "target_parameters" else "Remove it"
            if model.adapter:  # Training continues it, so its settings cannot change.
                remedy = "Start a new adapter on what `burnish export --merge` makes of this one"
            cannot = f"a server cannot load such adapters. {remedy}, {_OTHERWISE}"
            yield f"model.lora.{name}: {_RESCALE if name == 'rslora' else cannot}"
        rows = model.tokens.untrained if lora.train_tokens == "auto" else lora.train_tokens
        if model.tokens.new or (rows and not model.adapter):
            yield TRAINED_ROWS
        reason = client.unsupported_lora(self.hardware.device.type, self.hardware.precision)
        if reason and engine.starts_servers:
            yield reason
        if needs_rounding(model.base, self.hardware.dtype):
            yield (
                f"model.name: a server would load the weights of {model.base.name} without "
                "rounding them as in training. Use that precision, or a `burnish export --merge`"
            )
        if model.settings.config:
            yield f"model.config: a server loads the base unchanged. Remove it, {_OTHERWISE}"

    def _missing_here(self) -> Iterator[str]:
        engine = self.config
        if engine.api_key_env and not os.environ.get(engine.api_key_env, "").strip():
            yield f"engine: api_key_env names {engine.api_key_env}, which is not set. Set it"
        for url in (url for url in engine.url if re.search(r"\.invalid(:\d+)?/?$", url)):
            yield f"engine.url: {url} is a placeholder. Start the servers, and give their addresses"
        if not engine.starts_servers:
            return
        if not find_program(engine):
            yield (
                f"engine.command: there is no program {engine.command or engine.name}. Install "
                f"{engine.name} in an environment of its own and give the path of its "
                f"bin/{engine.name}, or give a running server as engine.url"
            )
        if engine.name == "vllm" and not self._on_gpus and expert_weights(meta_model(self.model)):
            yield (
                "engine: on a CPU, vLLM 0.30 computes experts wrongly once it has been sent new "
                "weights, and needs Triton to run an adapter beside them. Set engine.name=local"
            )
        if self._on_gpus and (last := max(engine.gpus)) >= torch.cuda.device_count():
            yield (
                f"engine.devices: the servers need GPU {last}, but this host has "
                f"{torch.cuda.device_count()}. Ask for fewer, or give running servers as engine.url"
            )
