"""Named JSON documents, in which an API keeps its namespaces, projects and the like."""

import json
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from burnish.server.database import Database, now
from burnish.utils.http_error import HTTPError

_ONE = "owner = ? AND kind = ? AND namespace = ? AND name = ?"


class Entity(NamedTuple):
    id: str
    kind: str
    namespace: str
    name: str
    body: dict[str, Any]
    created_at: str
    updated_at: str


class EntityStore:
    """The entities of one API key, or of the user of a server without keys."""

    def __init__(self, database: Database, key: str = "") -> None:
        self._database, self._key = database, key

    def for_key(self, key: str) -> "EntityStore":
        return EntityStore(self._database, key)

    def give_unowned_to(self, key: str) -> int:
        """Return how many were given. One whose name the key has used already stays unowned."""
        update = "UPDATE OR IGNORE entities SET owner = ? WHERE owner = ''"
        return self._database.write(update, [key])

    def create(self, kind: str, namespace: str, name: str, body: Mapping[str, Any]) -> Entity:
        entity_id, at = f"{kind}-{secrets.token_hex(12)}", now()
        row = [entity_id, kind, namespace, name, json.dumps(body), at, at, self._key]
        if not self._database.write(f"INSERT OR IGNORE INTO entities VALUES ({'?, ' * 7}?)", row):
            raise HTTPError(409, f"The {_describe(kind, namespace, name)} exists already.")
        return self.get(kind, namespace, name)

    def get(self, kind: str, namespace: str, name: str) -> Entity:
        if not (found := self._select(_ONE, [self._key, kind, namespace, name])):
            raise HTTPError(404, f"There is no {_describe(kind, namespace, name)}.")
        return found[0]

    def update(self, kind: str, namespace: str, name: str, changes: Mapping[str, Any]) -> Entity:
        body = json.dumps({**self.get(kind, namespace, name).body, **changes})
        update = f"UPDATE entities SET body = ?, updated_at = ? WHERE {_ONE}"
        self._database.write(update, [body, now(), self._key, kind, namespace, name])
        return self.get(kind, namespace, name)

    def delete(self, kind: str, namespace: str, name: str) -> Entity:
        entity = self.get(kind, namespace, name)
        self._database.write("DELETE FROM entities WHERE id = ?", [entity.id])
        return entity

    def all(self, kind: str) -> list[Entity]:
        """List the entities of a kind, oldest first."""
        return self._select("owner = ? AND kind = ?", [self._key, kind])

    def bodies_of_all_keys(self, kind: str) -> list[dict[str, Any]]:
        bodies = self._database.column("SELECT body FROM entities WHERE kind = ?", [kind])
        return [json.loads(body) for body in bodies]

    def _select(self, where: str, values: list[str]) -> list[Entity]:
        query = f"SELECT {', '.join(Entity._fields)} FROM entities WHERE {where} ORDER BY rowid"
        rows = map(Entity._make, self._database.read(query, values))
        return [row._replace(body=json.loads(str(row.body))) for row in rows]


def _describe(kind: str, namespace: str, name: str) -> str:
    return f"{kind} {'/'.join(filter(None, (namespace, name)))!r:.200}"
