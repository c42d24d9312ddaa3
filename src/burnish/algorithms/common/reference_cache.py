"""Compute pairs' reference log-probabilities once, with the starting weights, and store them.

So no second model is ever in memory, and an adapter that is continued is its own reference.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.algorithms.common.base import RunSpec
from burnish.algorithms.common.offline import eval_batches
from burnish.config.data import Split
from burnish.config.model import LoraConfig, ModelConfig
from burnish.data import TokenizedRow
from burnish.storage import RunDir
from burnish.storage.atomic import atomic_write

log = logging.getLogger(__name__)

FORMAT_VERSION = "1"
_SECONDS_BETWEEN_SAVES = 30
_FIRST_MODEL_SETTINGS = (
    *("name", "revision", "tokenizer", "chat_template", "config", "quantization", "lora"),
    *("dropout", "router_loss", "trust_remote_code"),
)
_FIRST_LORA_SETTINGS = (
    *("rank", "alpha", "dropout", "target_modules", "target_parameters", "bias", "rslora"),
    *("dora", "train_tokens"),
)


def _model_settings(recipe: Mapping[str, Any]) -> dict[str, Any]:
    settings = _without_later(recipe["model"], ModelConfig(name="any"), _FIRST_MODEL_SETTINGS)
    lora = settings["lora"] and _without_later(settings["lora"], LoraConfig(), _FIRST_LORA_SETTINGS)
    return settings | {"lora": lora}


def _without_later(
    settings: Mapping[str, Any], section: ModelConfig | LoraConfig, first: Sequence[str]
) -> dict[str, Any]:
    """A later setting at its default is left out, so that runs from before it still resume."""
    defaults = section.model_dump(mode="json")
    return {key: v for key, v in settings.items() if key in first or v != defaults[key]}


class ReferenceCache:
    def __init__(self, run: RunSpec, manifest: Mapping[str, Any], folder: RunDir) -> None:
        self._run, self._folder = run, folder
        recipe = manifest["recipe"]
        causes = [manifest["model"], manifest["data"], _model_settings(recipe), recipe["precision"]]
        causes += [recipe["train"][key] for key in ("batch_size", "seed")]
        self._identity = xxhash.xxh3_128_hexdigest(repr(causes).encode())
        self.logprobs: dict[Split, Tensor] = self._stored() or {
            split: torch.full((len(part), 2), torch.nan, dtype=torch.float64)
            for split, part in run.data.items()
        }
        """For each split, [rows, 2] sums, which are NaN for rows that the run does not reach."""

    @property
    def complete(self) -> bool:
        return next(self._missing(), None) is None

    @property
    def _path(self) -> Path:
        return self._folder.path / "reference.safetensors"

    def fill(self, score: Callable[[Sequence[TokenizedRow]], Tensor]) -> None:
        """`score` must use the starting weights. What is done survives an interruption."""
        if self.complete:
            return
        log.info("Scoring the pairs with the starting weights, once.")
        started = saved = time.perf_counter()
        count = 0
        try:
            for split, indices in self._missing():
                rows = [self._run.data[split][index] for index in indices]
                self.logprobs[split][indices] = score(rows)
                count += len(indices)
                if time.perf_counter() - saved > _SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved = time.perf_counter()
                    log.info("Scored %d pairs so far.", count)
        finally:
            self._save()
        seconds = time.perf_counter() - started
        log.info("Scored %d pairs in %.1f s.", count, seconds, extra={"reference_seconds": seconds})

    def _missing(self) -> Iterator[tuple[Split, list[int]]]:
        """Yield rows in the batches in which they will be met, so that the sums round alike."""
        for split, totals in self.logprobs.items():
            unknown = totals[:, 0].isnan().numpy()
            for batch in self._run.batches() if split == "train" else eval_batches(len(totals)):
                if indices := [index for index in dict.fromkeys(batch) if unknown[index]]:
                    unknown[indices] = False
                    yield split, indices

    def _save(self) -> None:
        tensors = {str(split): totals for split, totals in self.logprobs.items()}
        with atomic_write(self._path) as draft:
            metadata = {"format_version": FORMAT_VERSION, "checksum": self._checksum(self.logprobs)}
            save_file(tensors, draft, metadata)

    def _stored(self) -> dict[Split, Tensor] | None:
        """Return None if the file is absent, damaged or of another run. It is then made again."""
        with suppress(OSError, SafetensorError, KeyError), safe_open(self._path, "pt") as file:
            totals = {split: file.get_tensor(split).clone() for split in self._run.data}
            if file.metadata()["checksum"] == self._checksum(totals):
                return totals
        return None

    def _checksum(self, totals: Mapping[Split, Tensor]) -> str:
        content = b"".join(part.numpy().tobytes() for part in totals.values())
        return xxhash.xxh3_128_hexdigest(self._identity.encode() + content)
