"""Find the files that a job trains and validates on, from the name of its dataset."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from burnish.server.outputs import DEFAULT_NAMESPACE
from burnish.server.service import Service
from burnish.utils.errors import InputError
from burnish.utils.http_error import HTTPError

HUB_SCHEME = "hf://datasets/"
SUFFIXES = ("jsonl", "ndjson", "json", "csv", "tsv", "parquet")

_ROWS = re.compile(rf"\.({'|'.join(SUFFIXES)})(\.gz)?$", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/|dataset_infos?\.json$)")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_UPLOAD_ADVICE = "Upload training rows as training/NAME.jsonl."
_UNUSED = {
    "limit": "Every row is used. Upload fewer, or set max_steps.",
    "split": "The names of the folders and files say which rows are trained on.",
    "hf_endpoint": "Files are read from this server's own store.",
}


@dataclass(frozen=True)
class DatasetFiles:
    """A dataset's splits, each a list of names that a request's recipe may use."""

    location: str
    train: list[str]
    validation: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def locate(service: Service, name: str) -> tuple[str, dict[str, Any]]:
    """Return what a recipe calls the dataset, and whatever was registered about it."""
    if name.startswith(HUB_SCHEME):
        return name.removeprefix(HUB_SCHEME).rstrip("/"), {}
    if name.startswith("task:") or name in service.settings.datasets:
        return name, {}
    if (short := name.removeprefix(f"{DEFAULT_NAMESPACE}/")) in service.settings.datasets:
        return short, {}
    full = name if "/" in name else f"{DEFAULT_NAMESPACE}/{name}"
    with suppress(HTTPError):
        registered = service.entities.get("dataset", *full.split("/", 1)).body
        return locate(service, registered["files_url"])[0], registered
    return full, {}


def find_splits(service: Service, name: str) -> DatasetFiles:
    location, registered = locate(service, name)
    repository = "/".join(location.split("/")[:2])
    if location in service.settings.datasets or not (dataset := service.datasets.find(repository)):
        return DatasetFiles(location, [location])  # The allowlist refuses an unknown name.
    files = _by_split([f"{repository}/{p}" for p in dataset.listing.sizes], location)
    validation = files.pop("validation", [])
    train = files.pop("train", []) or files.pop("", [])
    if not train and not validation:
        raise InputError(f"dataset: {location:.200} has no training rows. {_UPLOAD_ADVICE}")
    warnings = [f"dataset.{key}: {why}" for key, why in _UNUSED.items() if registered.get(key)]
    if others := sorted(path for paths in files.values() for path in paths):
        warnings.append(f"dataset: going by their names, these are not used: {', '.join(others)}.")
    return DatasetFiles(location, train=train, validation=validation, warnings=warnings)


def training_rows(splits: DatasetFiles) -> list[str]:
    if not splits.train:
        raise InputError(f"dataset: {splits.location} has only validation rows. {_UPLOAD_ADVICE}")
    return splits.train


def _by_split(paths: list[str], location: str) -> dict[str, list[str]]:
    """Group files by the outermost name that is a split's. A named file is taken as it is."""
    if location in paths:
        return {"train": [location]}
    files = defaultdict(list)
    for path in paths:
        inside = path.removeprefix(f"{location}/")
        if inside != path and _ROWS.search(inside) and not _HIDDEN.search(inside):
            words = re.findall(r"[a-z]+", inside.lower())
            files[next((_SPLITS[word] for word in words if word in _SPLITS), "")].append(path)
    return files
