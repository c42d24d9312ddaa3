"""A policy's tensors as its files hold them, produced one layer at a time."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from burnish.models.files.location import INDEX_SUFFIX, WEIGHTS_FILE
from burnish.models.files.writer import TensorWriter
from burnish.models.lora.files import ADAPTER_WEIGHTS
from burnish.models.policy import Policy
from burnish.utils.errors import NonFiniteError

ReadWeight = Callable[[str], Tensor]
"""It returns all the values of one of the policy's parameters, by gathering them if it must."""

_LARGEST_FILE = 50 * 10**9  # As in transformers.
_SMALLEST_FILE = 2**25  # Less than this is not worth a file of its own.


class SavedWeights:
    """The tensors of the adapter, or else of the full model, with the trained ones in `dtype`.

    Files may hold a layer's weights joined or split, such as each expert apart, so a layer is the
    unit that is read and converted at once.
    """

    def __init__(self, policy: Policy, dtype: torch.dtype) -> None:
        self._hf_model = policy.model if policy.model is policy.hf_model else None
        state = _model_state(policy.model) if self._hf_model else _adapter_state(policy.model)
        self._parameter_names = {id(p): name for name, p in policy.named_parameters()}
        layers: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            layers[_layer_of(key)][key] = tensor
        self._layers = [*layers.values()]
        self._dtypes = {key: dtype if t.requires_grad else t.dtype for key, t in state.items()}
        self._stored = [
            self._convert({key: _on_meta(t, self._dtypes[key]) for key, t in layer.items()})
            for layer in self._layers
        ]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Return a meta tensor for each that `stream` yields, in the same order."""
        return {name: tensor for layer in self._stored for name, tensor in layer.items()}

    def stream(
        self, read: ReadWeight, layers: Container[int] | None = None, device: Any = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of these layers, or of all. Every weight is read in any case."""
        for index, layer in enumerate(self._layers):
            kept = {}
            for key, tensor in layer.items():
                name = self._parameter_names.get(id(tensor))
                values = read(name) if name else tensor.detach()
                if tensor.requires_grad and not _is_finite(values):
                    raise NonFiniteError("The weights are no longer finite.")
                if layers is None or index in layers:
                    kept[key] = values.to(device, self._dtypes[key])
                del values
            kept = self._convert(kept)
            while kept:
                yield (key := next(iter(kept))), kept.pop(key)

    def write(
        self,
        read: ReadWeight,
        writer: TensorWriter,
        folder: Path,
        rank: int,
        loads: list[int],
        are_copies: bool = False,
    ) -> None:
        """Give the writer this rank's files. `loads` counts each writing rank's bytes so far."""
        paths: dict[str, Path] = {}
        own: set[int] = set()
        for file, layers in self._files(len(loads)).items():
            # Ties go to a later rank, since the first also holds the data and the rewards.
            owner = min(reversed(range(len(loads))), key=loads.__getitem__)
            tensors = {name: t for index in layers for name, t in self._stored[index].items()}
            loads[owner] += _bytes_in(tensors)
            if owner == rank:
                writer.create(folder / file, tensors)
                paths |= dict.fromkeys(tensors, folder / file)
                own.update(layers)
        for name, tensor in self.stream(read, own, "cpu"):
            writer.put(paths[name], name, tensor, are_copies)

    def write_index(self, folder: Path, ranks: int) -> None:
        """Say which file holds each tensor, if so many writing ranks make more than one."""
        if len(files := self._files(ranks)) > 1:
            places = {
                n: file for file, layers in files.items() for i in layers for n in self._stored[i]
            }
            index = {"metadata": {"total_size": _bytes_in(self.tensors)}, "weight_map": places}
            text = json.dumps(index, indent=2, sort_keys=True)
            (folder / (WEIGHTS_FILE + INDEX_SUFFIX)).write_text(text + "\n")

    def _files(self, ranks: int) -> dict[str, list[int]]:
        """Return each file's layers. The files are about even, and PEFT reads only one."""
        sizes = [*map(_bytes_in, self._stored)]
        count = max(math.ceil(sum(sizes) / _LARGEST_FILE), min(ranks, sum(sizes) // _SMALLEST_FILE))
        if (count := min(count, len(sizes))) <= 1 or not self._hf_model:
            return {WEIGHTS_FILE if self._hf_model else ADAPTER_WEIGHTS: [*range(len(sizes))]}
        files: list[list[int]] = [[] for _ in range(count)]
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            min(files, key=lambda layers: sum(sizes[i] for i in layers)).append(index)
        return {
            WEIGHTS_FILE.replace(".", f"-{number:05}-of-{count:05}."): layers
            for number, layers in enumerate(files, start=1)
        }

    def _convert(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self._hf_model, layer) if self._hf_model else layer


def whole_shape(weight: Tensor) -> torch.Size:
    """A weight that ZeRO-3 has sharded looks empty."""
    return getattr(weight, "ds_shape", weight.shape)


def _model_state(model: Any) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True) | getattr(model, "unloaded_weights", {})
    pairs = model.all_tied_weights_keys.items()
    tied = {key for key, source in pairs if key != source and state.get(key) is state.get(source)}
    left_out = {*tied, *(model._keys_to_ignore_on_save or ())}
    return {key: tensor for key, tensor in state.items() if key not in left_out}


def _adapter_state(adapted: Any) -> dict[str, Tensor]:
    """PEFT chooses and names the tensors. It is given stand-ins, or it would gather them."""
    from peft import get_peft_model_state_dict

    state = adapted.state_dict(keep_vars=True)
    stand_ins = {key: torch.empty(0) for key in state}
    originals = {id(stand_ins[key]): tensor for key, tensor in state.items()}
    chosen = get_peft_model_state_dict(adapted, stand_ins, save_embedding_layers=False)
    embeddings = getattr(adapted, "stored_embeddings", {})
    return embeddings | {key: originals[id(stand_in)] for key, stand_in in chosen.items()}


def _layer_of(key: str) -> str:
    """Outside the numbered layers, the weights of sibling modules go together."""
    return layer[0] if (layer := re.match(r".*?\.\d+\.", key)) else ".".join(key.split(".")[:-2])


def _on_meta(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(whole_shape(tensor), dtype=dtype, device="meta")


def _bytes_in(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _is_finite(values: Tensor) -> bool:
    """The extremes take no memory, as a mask or a sum in fp32 would."""
    return not values.numel() or bool(torch.stack([*values.aminmax()]).isfinite().all())
