"""The names of finished models: NAMESPACE/NAME@VERSION, of which NAME alone is enough."""

from contextlib import suppress
from typing import NamedTuple, Self

from burnish.server.jobs import JobRecord
from burnish.server.store import JobStore
from burnish.utils.http_error import HTTPError

DEFAULT_NAMESPACE = "default"


class ModelName(NamedTuple):
    namespace: str
    name: str
    version: str = ""

    @classmethod
    def parse(cls, text: str, namespace: str = DEFAULT_NAMESPACE) -> Self:
        unversioned, _, version = text.partition("@")
        prefix, _, name = unversioned.rpartition("/")
        return cls(namespace=prefix or namespace, name=name, version=version)

    @property
    def repository(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def versioned_name(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name

    @property
    def spellings(self) -> tuple[str, str]:
        return str(self), str(self).removeprefix(f"{DEFAULT_NAMESPACE}/")

    def __str__(self) -> str:
        return f"{self.namespace}/{self.versioned_name}"


def output_name(job: JobRecord) -> ModelName:
    """Return the name of a job's model. Its version is the job's id, unless one was chosen."""
    name = ModelName.parse(job.labels["output_model"])
    return name._replace(version=name.version or job.id)


def find_output(store: JobStore, text: str) -> JobRecord | None:
    """Find the key's newest completed job that made this model.

    A job's id is always a version of its own, and the only one by which a shared model is found.
    """
    wanted = ModelName.parse(text)
    with suppress(HTTPError):
        job = store.get(wanted.version)
        if job.status == "completed" and output_name(job).repository == wanted.repository:
            return job
    label = "output_model" if wanted.version else "model"
    filters = {label: [text, *wanted.spellings], "status": "completed", "owner": store.key}
    newest = store.find(filters, limit=1, newest_first=True)
    return newest[0] if newest else None
