"""The uploaded datasets that one API key can reach: its own, and those shared with it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from burnish.server.database import Database
from burnish.server.jobs import EVERY_KEY
from burnish.server.uploads import FileListing, UploadStore
from burnish.utils.http_error import HTTPError

_ONE = "owner = ? AND dataset = ?"


class UploadedDataset(NamedTuple):
    owner: str | None
    uploads: UploadStore
    repository: str
    """It is the owner's name for the dataset."""

    @property
    def listing(self) -> FileListing:
        return self.uploads.listing(self.repository)


def shared_name(owner: str, repository: str) -> str:
    """Name a dataset for its readers, so that sharing never takes one of their own names."""
    return f"{owner.replace('/', '.')}.{repository}"


class DatasetStore:
    """Without a key, the caller is the user who runs the server, who can read every dataset."""

    def __init__(
        self,
        database: Database,
        stores: Mapping[str | None, UploadStore],
        registered: Collection[str],
        key: str | None = None,
    ) -> None:
        self._database, self._stores = database, stores
        self._registered, self._key = registered, key

    def for_key(self, key: str) -> "DatasetStore":
        return DatasetStore(self._database, self._stores, self._registered, key)

    @property
    def uploads(self) -> UploadStore:
        return self._stores[self._key]

    def all(self) -> dict[str, UploadedDataset]:
        names = self.uploads.names()
        owned = {name: UploadedDataset(self._key, self.uploads, name) for name in names}
        return owned | {name: found for name, found in self._shared().items() if name not in owned}

    def find(self, name: str) -> UploadedDataset | None:
        if self.uploads.exists(name):
            return UploadedDataset(self._key, self.uploads, name)
        return self._shared().get(name)

    def get(self, name: str) -> UploadedDataset:
        if (found := self.find(name)) is None:
            raise HTTPError(404, f"No dataset {name!r:.200} has been uploaded.")
        return found

    def writable(self, name: str) -> UploadStore:
        """Return the key's own uploads, unless the name is that of someone else's dataset."""
        if (found := self.find(name)) and (owner := found.owner) != self._key:
            raise HTTPError(403, f"{name} belongs to the key {owner}, so it can only be read.")
        if not found and name in self._registered:
            reason = "is a registered dataset, which jobs would train on in the upload's place"
            raise HTTPError(403, f"{name} {reason}. Choose another name.")
        return self.uploads

    def remove(self, name: str) -> None:
        uploads = self.writable(name)
        # This comes first, so that a later dataset of that name never has the readers.
        self._database.write(f"DELETE FROM dataset_readers WHERE {_ONE}", [self._key, name])
        uploads.remove(name)

    def readers(self, dataset: UploadedDataset) -> list[str]:
        query = f"SELECT reader FROM dataset_readers WHERE {_ONE} ORDER BY reader"
        return self._database.column(query, [dataset.owner, dataset.repository])

    def share(self, name: str, reader: str, is_shared: bool) -> None:
        self.writable(name).listing(name)  # It must exist.
        insert = "INSERT OR IGNORE INTO dataset_readers VALUES (?, ?, ?)"
        delete = f"DELETE FROM dataset_readers WHERE {_ONE} AND reader = ?"
        self._database.write(insert if is_shared else delete, [self._key, name, reader])

    def _shared(self) -> dict[str, UploadedDataset]:
        if self._key is None:
            rows = [(key, n) for key, store in self._stores.items() if key for n in store.names()]
        else:
            query = "SELECT owner, dataset FROM dataset_readers WHERE reader IN (?, ?)"
            rows = self._database.read(query, [self._key, EVERY_KEY])
        return {
            shared_name(owner, name): UploadedDataset(owner, store, name)
            for owner, name in rows
            if owner != self._key and (store := self._stores.get(owner)) and store.exists(name)
        }
