"""`burnish.export`, which checks its arguments before it imports torch."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from burnish.runs.export.gguf import llama_cpp
from burnish.storage.atomic import atomic_write, atomic_write_json
from burnish.storage.hub import require_private_repo
from burnish.storage.run_dir import check_starting_point
from burnish.storage.summary import find_run
from burnish.utils.console import ConsoleLogHandler
from burnish.utils.errors import BurnishError, InputError, did_you_mean, first_line, require_extra
from burnish.utils.imports import fast_imports

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORD = "export.json"
_ADAPTER_CONFIG, _BASE = "adapter_config.json", "base_model_name_or_path"
# Left in a repository, an earlier export's files could be loaded in place of the new ones.
_STALE_WEIGHTS = ["*.safetensors", "*.safetensors.index.json", "base_model.json", "*.gguf"]
_STALE_SETTINGS = ["*config.json", "chat_template.jinja", "prompting.json", "Modelfile"]


@dataclass(frozen=True)
class ExportResult:
    folder: Path
    form: str
    """What was written, in words."""
    logit_error: float
    """The reloaded export's distance from the trained model's logits, relative to their spread."""
    url: str | None = None

    def summary(self) -> str:
        lines = [
            f"Reloaded, its logits differ from the trained model's by {self.logit_error:.2%}.",
            f"The export ({self.form}) is in {self.folder}",
        ]
        return "\n".join([*lines, f"and at {self.url}"] if self.url else lines)


def export(
    run: str | Path,
    to: str | Path,
    *,
    merge: bool = False,
    quantize: str | None = None,
    dtype: str | None = None,
    gguf: str | None = None,
    push: str | None = None,
    public: bool = False,
    trust_remote_code: bool = False,
) -> ExportResult:
    """Write a run, a checkpoint or a model folder to `to`, with a model card.

    `merge` adds an adapter into its base. `quantize` is int8 or int4, and merges too. `dtype` is
    fp32, bf16 or fp16. `gguf` is a type of GGUF file, such as q8_0, to write in place of those.
    `push` names a Hub repository, which is created private unless `public`.
    """
    origin, folder = Path(run).expanduser(), Path(to).expanduser()
    _check_choice("quantize", quantize, ("int8", "int4"))
    _check_choice("dtype", dtype, ("fp32", "bf16", "fp16"))
    if quantize == "int8":
        require_extra("torchao", "quantize", "quantize")
    if gguf is not None:
        gguf = gguf.lower()
        _check_choice("gguf", gguf, llama_cpp.OWN_TYPES + llama_cpp.K_QUANTS)
        if other := "quantize" if quantize else "dtype" if dtype else None:
            raise InputError(f"{other}: the GGUF type sets the number format. Leave this out.")
        require_extra("gguf", "gguf", "gguf")
        llama_cpp.require_quantizer(gguf)
    _check_folders(origin, folder)
    if public and not push:
        raise InputError("public: this applies to a Hub repository; name one with push.")
    with ConsoleLogHandler():
        with fast_imports():
            from burnish.runs.export.convert import Form, convert
            from burnish.runs.export.model_card import write_model_card

        folder.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder.resolve()) as partial:
            partial.mkdir()
            name, form = push or folder.resolve().name, Form(merge, quantize, dtype, gguf)
            info = convert(origin, partial, form, name, trust_remote_code)
            write_model_card(partial, origin, info, name, is_pushed=bool(push))
            record = {"format_version": FORMAT_VERSION, **asdict(info)}
            atomic_write_json(partial / _RECORD, record)
        url = _push(folder, push, public) if push else None
    return ExportResult(folder, info.form, info.logit_error, url)


def _check_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{name}: there is no {value!r}. {did_you_mean(value, choices)}")


def _check_folders(origin: Path, folder: Path) -> None:
    if not origin.is_dir():
        raise InputError(f"There is no folder {origin}. Give a run, a checkpoint or a model.")
    check_starting_point(origin)
    if (run := find_run(origin)) and origin.resolve() == run.model:
        check_starting_point(run.path)  # While a run goes on, its records are ahead of its model.
    if any(
        path.resolve().is_relative_to(folder.resolve()) for path in (origin, *_base_paths(origin))
    ):
        raise InputError(
            f"to: {folder} would replace the model itself, or its base. Choose another."
        )
    if folder.is_file() or (folder.is_dir() and not _is_replaceable(folder)):
        raise InputError(
            f"to: {folder} exists and holds other files. Choose a new or empty folder."
        )
    if blocker := next((parent for parent in folder.parents if parent.is_file()), None):
        raise InputError(f"to: {blocker} is a file, not a folder.")


def _base_paths(origin: Path) -> Iterator[Path]:
    for folder in (origin, origin / "model"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            yield Path(json.loads((folder / _ADAPTER_CONFIG).read_bytes())[_BASE])
            yield from (Path(original[_BASE]) for original in _links(folder).values())


def _links(adapter: Path) -> dict[str, Any]:
    """Return where the links lead that stand for the base of an adapter with config overrides."""
    path = adapter / "base_model.json"
    return dict(json.loads(path.read_bytes()).get("links", {})) if path.is_file() else {}


def _is_replaceable(folder: Path) -> bool:
    """Return whether a folder holds nothing but what an earlier export wrote."""
    try:
        exported = {_RECORD, "README.md", *json.loads((folder / _RECORD).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        exported = set()
    return all(path.name in exported for path in folder.iterdir())


@contextmanager
def _portable(folder: Path) -> Iterator[Path]:
    """Yield the export as others may see it, which is without the path of a local base."""
    if _links(folder):
        raise InputError(
            "push: the adapter was trained with model.config overrides, which PEFT would not apply "
            "to its base on another machine. Add --merge."
        )
    path = folder / _ADAPTER_CONFIG
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    if not (base := Path(config.get(_BASE, ""))).is_absolute():
        yield folder
        return
    name = f"./{base.name}"  # A bare name could load another model, from the Hub.
    note = f"Its base is not on the Hub. Put a copy of that at `{name}`, where it is expected."
    log.warning("The pushed adapter expects its base at %s. With --merge it needs none.", name)
    with TemporaryDirectory(prefix="burnish-") as scratch:
        copy = Path(shutil.copytree(folder, Path(scratch, "export")))
        atomic_write_json(copy / _ADAPTER_CONFIG, config | {_BASE: name})
        with (copy / "README.md").open("a", encoding="utf-8") as card:
            card.write(f"\n## Base model\n\n{note}\n")
        yield copy


def _push(folder: Path, repository: str, public: bool) -> str:
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        if not public:
            require_private_repo(repository, "model", "push", "--public")
        with _portable(folder) as sent:
            url = api.create_repo(repository, private=not public, exist_ok=True)
            api.upload_folder(
                repo_id=url.repo_id,
                folder_path=sent,
                delete_patterns=_STALE_WEIGHTS + _STALE_SETTINGS,
                commit_message="Export",
            )
    except InputError as error:
        raise InputError(f"{error} The export is in {folder}.") from None
    except Exception as error:  # The Hub's client raises its HTTP library's errors as well.
        status = getattr(getattr(error, "response", None), "status_code", None)
        kind = InputError if status in (401, 403) or isinstance(error, ValueError) else BurnishError
        raise kind(
            f"push: the export is in {folder}, but could not be sent to {repository}: "
            f"{first_line(error)}. Check the name, and that your Hub token allows writing."
        ) from None
    return str(url)
