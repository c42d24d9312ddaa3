"""A key's training runs and checkpoints: records in the database, and a folder for each."""

import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from burnish.server.database import now
from burnish.server.entities import Entity, EntityStore
from burnish.server.quota import bytes_in
from burnish.utils.http_error import HTTPError

FOLDER = "tinker-checkpoints"
SCHEME = "tinker://"
TYPES = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}
_RUN, _CHECKPOINT = "training run", "checkpoint"


class CheckpointStore:
    """A folder is complete before its record is made, and is never changed afterwards."""

    def __init__(self, entities: EntityStore, root: Path) -> None:
        self._entities, self.root = entities, root

    def add_run(self, run: str, body: Mapping[str, Any]) -> None:
        self._entities.create(_RUN, "", run, body)

    def run(self, run: str) -> Entity:
        return self._entities.get(_RUN, "", run)

    def runs(self) -> list[Entity]:
        return self._entities.all(_RUN)[::-1]

    def new_folder(self) -> Path:
        return self.root / secrets.token_hex(16)

    def add(
        self, run: str, name: str, folder: Path, details: Mapping[str, Any], ttl: int | None = None
    ) -> Entity:
        """Record a folder as the checkpoint KIND/NAME, in place of any that has this name."""
        body = {"folder": folder.name, "size_bytes": bytes_in([folder]), "time": now()}
        body |= {"expires_at": _expiry(ttl), **details}
        try:
            replaced = self._entities.get(_CHECKPOINT, run, name)
        except HTTPError:
            return self._entities.create(_CHECKPOINT, run, name, body)
        added = self._entities.update(_CHECKPOINT, run, name, body)
        shutil.rmtree(self.folder(replaced), ignore_errors=True)
        return added

    def get(self, path: str) -> Entity:
        """Return the checkpoint tinker://RUN/KIND/NAME."""
        run, _, name = path.removeprefix(SCHEME).partition("/")
        with suppress(HTTPError):
            if not _has_expired(found := self._entities.get(_CHECKPOINT, run, name)):
                return found
        raise HTTPError(404, f"There is no checkpoint {path!r:.300}.")

    def all(self) -> list[Entity]:
        """List the checkpoints, newest first."""
        kept = (each for each in self._entities.all(_CHECKPOINT) if not _has_expired(each))
        return sorted(kept, key=lambda each: each.body["time"], reverse=True)

    def folder(self, checkpoint: Entity) -> Path:
        return self.root / checkpoint.body["folder"]

    def set_lifetime(self, checkpoint: Entity, ttl: int | None) -> None:
        changes = {"expires_at": _expiry(ttl)}
        self._entities.update(_CHECKPOINT, checkpoint.namespace, checkpoint.name, changes)

    def delete(self, checkpoint: Entity) -> None:
        self._entities.delete(_CHECKPOINT, checkpoint.namespace, checkpoint.name)
        shutil.rmtree(self.folder(checkpoint), ignore_errors=True)

    def delete_expired(self) -> None:
        for checkpoint in filter(_has_expired, self._entities.all(_CHECKPOINT)):
            self.delete(checkpoint)

    def sweep(self) -> None:
        """Remove the folders that no key has a record of, as a server leaves them when it dies."""
        recorded = {body["folder"] for body in self._entities.bodies_of_all_keys(_CHECKPOINT)}
        for folder in self.root.iterdir():
            if folder.name not in recorded:
                shutil.rmtree(folder, ignore_errors=True)


def path_of(checkpoint: Entity) -> str:
    return f"{SCHEME}{checkpoint.namespace}/{checkpoint.name}"


def _expiry(ttl: int | None) -> str | None:
    at = datetime.now(UTC) + timedelta(seconds=ttl or 0)
    return at.isoformat(timespec="microseconds") if ttl else None


def _has_expired(checkpoint: Entity) -> bool:
    return bool((at := checkpoint.body["expires_at"]) and at < now())
