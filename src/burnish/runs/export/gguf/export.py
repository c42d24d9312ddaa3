"""Write a model's GGUF file and Modelfile, and check what the file says of chats."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.models import ModelSpec
from burnish.models.vision.tower import has_tower, paths_of, text_model
from burnish.runs.export.gguf import families, llama_cpp
from burnish.runs.export.gguf.file import StoredFile, write_file
from burnish.runs.export.gguf.modelfile import modelfile
from burnish.runs.export.gguf.tensors import Layout, Layouts
from burnish.runs.export.gguf.vocabulary import tokenizer_settings
from burnish.runs.export.lazy_weight import set_readers
from burnish.runs.export.weights import Weights
from burnish.utils.errors import BurnishError, InputError
from burnish.utils.secrets import redact_samples

log = logging.getLogger(__name__)

_CHAT = [
    {"role": "user", "content": "It's 120 km, at 60.5 km/h.\n\n    How long is the trip?"},
    {"role": "assistant", "content": "About 2 hours: caf\u00e9 stops aside \U0001f686"},
    {"role": "user", "content": "Thanks!"},
]


class GgufExport:
    """Creating one refuses a model that GGUF cannot hold, before any weight is read."""

    def __init__(self, spec: ModelSpec, kind: str, folder: Path, name: str) -> None:
        if spec.value_head:
            raise InputError("gguf: this is a reward model, which writes no text. Use --merge.")
        self._spec, self._kind, self.path = spec, kind, folder / f"model-{kind}.gguf"
        self._config = config = spec.config.get_text_config()
        self._arch = arch = families.architecture(config)
        self._settings = {
            "general.name": name,
            **{f"{arch}.{key}": value for key, value in families.hyperparameters(config).items()},
            **{f"tokenizer.{key}": value for key, value in tokenizer_settings(spec).items()},
        }
        self._layouts: dict[str, Layout] = {}
        if has_tower(spec.config):
            log.info("The GGUF file holds the text model alone, so it reads no images.")

    def write(self, model: Any, weights: Weights) -> None:
        """Write the files, and give the model the weights that the GGUF file has."""
        tensors = self._tensors(model, weights)
        if self._kind in llama_cpp.OWN_TYPES:
            write_file(self.path, self._arch, self._kind, self._settings, tensors)
        else:
            unquantized = self.path.with_name("unquantized.gguf")
            write_file(unquantized, self._arch, "f16", self._settings, tensors)
            llama_cpp.quantize(unquantized, self.path, self._kind)
            unquantized.unlink()
        adds_bos = self._settings["tokenizer.ggml.add_bos_token"]
        text = modelfile(self._spec, self.path.name, adds_bos)
        self.path.with_name("Modelfile").write_text(text, encoding="utf-8", newline="")
        stored = StoredFile(self.path)
        self._check_chat(stored)
        parameters = dict(model.named_parameters())
        readers = {
            name: partial(_restored, stored, layout, parameters[name].shape)
            for name, layout in self._layouts.items()
            if name in parameters
        }
        set_readers(model, readers)

    def _tensors(self, model: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        layouts = Layouts(self._config)
        (body,) = paths_of(model, [text_model(model)])
        if (divisors := families.rope_divisors(self._config)) is not None:
            yield "rope_freqs.weight", divisors
        for name, weight in weights:
            if name.startswith((f"{body}.", "lm_head.")):
                self._layouts[name] = layouts.of(name.replace(f"{body}.", "model.", 1))
                yield from self._layouts[name].stored(weight).items()

    def _check_chat(self, stored: StoredFile) -> None:
        tokenizer, template = self._spec.tokenizer, self._spec.template
        text = _CHAT[0]["content"]
        if template:
            render = partial(
                tokenizer.apply_chat_template, _CHAT, add_generation_prompt=True, tokenize=False
            )
            text = render(chat_template=stored.setting("tokenizer.chat_template"))
            if text != render(**redact_samples(template.arguments)):
                raise _failure("its chat template writes another prompt than the trained one")
            stops = {stored.setting(f"tokenizer.ggml.{k}_token_id") for k in ("eos", "eot", "eom")}
            if template.end_of_turn not in {*stops, None}:
                raise _failure("it would not stop at the end of a turn")
        theirs = llama_cpp.tokenize(self.path, text)
        if theirs not in (None, ours := tokenizer.encode(text, add_special_tokens=False)):
            assert theirs is not None
            first = next((n for n, id_ in enumerate(ours) if theirs[n : n + 1] != [id_]), -1)
            log.warning(
                "llama.cpp tokenizes a probe chat otherwise than training did, from %r on. "
                "Evaluate the export before you rely on it.",
                tokenizer.decode(ours[first:][:5]),
            )


def _restored(stored: StoredFile, layout: Layout, shape: torch.Size) -> Tensor:
    return layout.restored([*map(stored.read, layout.names)], shape)


def _failure(reason: str) -> BurnishError:
    return BurnishError(f"The GGUF file was not kept, since {reason}.")
