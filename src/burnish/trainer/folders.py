"""Guard the folders that a user's loop saves to and loads from."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from os import PathLike
from pathlib import Path
from typing import Any

from burnish.config.model import LoraConfig
from burnish.models import ModelSpec, open_trained
from burnish.models.runtime import without_progress_bars
from burnish.storage.atomic import atomic_write
from burnish.storage.checkpoints import read_state
from burnish.trainer.config import TrainerConfig
from burnish.trainer.optimizer_state import has_moments
from burnish.utils.errors import InputError, report_write_errors

# An earlier save may have had other shards, ranks or master weights.
_VARYING_FILES = ("model*.safetensors*", "optimizer.*safetensors", "masters")
_ADAPTER_SHAPE = {"rank", "alpha", "rslora", "dora", "bias"}


@contextmanager
def replacing_model(folder: str | PathLike[str], model: ModelSpec) -> Iterator[Path]:
    """Yield an empty folder that then replaces `folder`, unless that would lose other files."""
    path = Path(folder).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise InputError(f"{folder} is a file. Name a folder.")
    if path == Path.cwd().resolve():
        raise InputError(f"{folder} is the working directory, which cannot be replaced.")
    if not model.base.commit and Path(model.base.name).resolve() == path:
        raise InputError(f"{folder} holds the model that training started from. Name another.")
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as draft, without_progress_bars():
        draft.mkdir()
        yield draft
        for name in sorted(entry.name for entry in path.glob("*")):
            if not ((draft / name).exists() or any(fnmatch(name, p) for p in _VARYING_FILES)):
                raise InputError(
                    f"Saving to {folder} would delete its {name}. Name another folder."
                )


def read_saved_state(folder: Path, config: TrainerConfig) -> dict[str, Any]:
    """Return a checkpoint's state, once it is known to be whole and to be of this model."""
    state, model = read_state(folder), config.model
    optimizer = state["learner"].get("optimizer", "adamw" if has_moments(folder) else "sgd")
    if optimizer != config.optimizer.name:
        raise InputError(
            f"{folder} was not trained with {config.optimizer.name}, as this trainer is."
        )
    saved = open_trained(str(folder), trust_remote_code=model.settings.trust_remote_code)
    theirs, ours = (lora and _shape(lora) for lora in (saved.settings.lora, model.settings.lora))
    if theirs != ours:
        raise InputError(f"{folder} was trained with lora={theirs}, but this trainer has {ours}.")
    if ours and not saved.base.matches(model.base.fingerprint()):
        raise InputError(f"{folder} holds an adapter for {saved.base.name}, not {model.base.name}.")
    return state


def _shape(lora: LoraConfig) -> dict[str, Any]:
    shape = lora.model_dump(include=_ADAPTER_SHAPE)
    if lora.target_parameters:
        return shape | {"expert_rank": lora.expert_rank or lora.rank}
    return shape | {"target_parameters": []}
