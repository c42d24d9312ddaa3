"""Uploaded datasets: a folder of files for each NAMESPACE/NAME."""

import asyncio
import hashlib
import json
import os
import re
import shutil
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from burnish.storage.atomic import fsync
from burnish.utils.http_error import HTTPError

_REPOSITORY = re.compile(r"(\w[\w.@+-]{0,95})/(\w[\w.@+-]{0,95})", re.ASCII)
_PART = re.compile(r"(?!\.\.?\Z)[^\x00-\x1f\x7f\ud800-\udfff/\\]+")
_MAX_PART_BYTES, _MAX_PATH_BYTES = 200, 500
_ADDED, _DELETED = "added", "deleted.json"

Stamp = tuple[int, ...]
"""It is a file's size, and then what tells the file from an earlier one of that size."""
Claim = Callable[[int, int], None]
"""It is told the bytes to be written and those that they replace, and may refuse them."""


class FileChange(NamedTuple):
    path: str
    content: Path | None
    """This file is moved there. None deletes the file or folder."""


class FileListing:
    """A dataset's files, their size and their hash. Updating one does not revisit the others."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.size, self._digest = folder, 0, 0
        self.stamps: dict[str, Stamp] = {}
        for path, stamp in stamps_in(folder).items():
            self.update(path, stamp)

    @property
    def sizes(self) -> dict[str, int]:
        return {path: stamp[0] for path, stamp in sorted(self.stamps.items())}

    @property
    def commit(self) -> str:
        return f"{self._digest:040x}"

    def size_of(self, path: str) -> int:
        return self.stamps.get(path, (0,))[0]

    def update(self, path: str, stamp: Stamp | None) -> None:
        """Record a file's new stamp. A file without one has been deleted."""
        for toggled in filter(None, (self.stamps.get(path), stamp)):
            self._digest ^= int(hash_of([path, toggled]), 16)
        self.size += (stamp[0] if stamp else 0) - self.size_of(path)
        if stamp:
            self.stamps[path] = stamp
        else:
            del self.stamps[path]

    def files_at(self, path: str) -> list[str]:
        """List the file at this path, or all those in the folder."""
        if path in self.stamps:
            return [path]
        return [f"{path}/{inner}" for inner in stamps_in(self.folder / path)]


class UploadStore:
    """The datasets of one owner.

    Files are replaced and never changed, so a hard link to one keeps its content.
    """

    def __init__(self, folder: Path, scratch: Path, limit: int, claim: Claim) -> None:
        self.folder, self._scratch, self._limit, self._claim = folder, scratch, limit, claim
        self._lock = threading.RLock()
        self._listings: dict[str, FileListing] = {}
        folder.mkdir(exist_ok=True)
        # A server that died in a commit left a whole .NAME (format 1), or the changes in +NAME.
        for successor in folder.glob("*/.*/"):
            shutil.rmtree(target := successor.with_name(successor.name[1:]), ignore_errors=True)
            publish(successor, target)
        for commit in folder.glob("*/+*/"):
            _merge(commit)

    def names(self) -> list[str]:
        with self._lock:
            return sorted(f"{path.parent.name}/{path.name}" for path in self.folder.glob("*/*"))

    def exists(self, repository: str) -> bool:
        with self._lock:
            return bool(_REPOSITORY.fullmatch(repository)) and (self.folder / repository).is_dir()

    def create(self, repository: str) -> bool:
        """Create a dataset if it does not exist, and return whether it is new."""
        with self._lock:
            is_new = not self.exists(repository)
            self._folder_of(repository).mkdir(parents=True, exist_ok=True)
        return is_new

    def listing(self, repository: str) -> FileListing:
        with self._lock:
            folder = self._existing(repository)
            if repository not in self._listings:
                self._listings[repository] = FileListing(folder)
            return self._listings[repository]

    @asynccontextmanager
    async def spool(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[Path]:
        """Write a request's body to a file, in a folder that lasts as long as the block."""
        with scratch_folder(self._scratch) as scratch:
            with (scratch / "body").open("wb") as file:
                async for chunk in chunks:
                    await asyncio.to_thread(file.write, chunk)
            yield scratch / "body"

    async def receive(self, repository: str, path: str, chunks: AsyncIterable[bytes]) -> int:
        """Add one file, which appears whole and on the disk, and return its size."""
        (
            self._folder_of(repository),
            _uploadable(path),
        )  # A bad name is refused before the body comes.
        async with self.spool(chunks) as content:
            return await asyncio.to_thread(self.add, repository, path, content)

    def add(self, repository: str, path: str, content: Path) -> int:
        target, size = self._folder_of(repository) / _uploadable(path), content.stat().st_size
        fsync(content)
        with self._lock:
            before = self.listing(repository) if self.exists(repository) else None
            held, replaced = (before.size, before.size_of(path)) if before else (0, 0)
            self._claim_space(repository, held + size - replaced, size, replaced)
            _put(content, target, path)
            self.listing(repository).update(path, _stamp(target))
        fsync(target.parent)
        return size

    def commit(self, repository: str, changes: list[FileChange], parent: str | None = None) -> str:
        """Make all the changes or none, if `parent` is the newest commit. Return the new one."""
        for content in filter(None, (content for _, content in changes)):
            fsync(content)
        with scratch_folder(self._scratch) as scratch, self._lock:
            if not (listing := self.listing(repository)).commit.startswith(parent or ""):
                raise HTTPError(412, f"{repository} has changed since the commit's parent.")
            added, deleted = _draft(changes, listing, draft := scratch / "draft", repository)
            written, replaced = sum(added.values()), sum(map(listing.size_of, {*added, *deleted}))
            self._claim_space(repository, listing.size + written - replaced, written, replaced)
            del self._listings[repository]  # Should the merge fail, the files are listed anew.
            # Once it is beside its dataset, a restart would finish the commit.
            publish(draft, staged := listing.folder.with_name(f"+{listing.folder.name}"))
            _merge(staged)
            for path in deleted:
                listing.update(path, None)
            for path in added:
                listing.update(path, _stamp(listing.folder / path))
            self._listings[repository] = listing
            return listing.commit

    def copy(self, repository: str, source: "UploadStore") -> bool:
        """Take over another owner's dataset, unless its name is in use here."""
        with scratch_folder(self._scratch) as scratch, self._lock:
            if self.exists(repository):
                return False
            source.link(repository, scratch / "draft")
            publish(scratch / "draft", self._folder_of(repository))
        return True

    def remove(self, repository: str) -> None:
        with scratch_folder(self._scratch) as scratch, self._lock:
            self._existing(repository).rename(scratch / "removed")
            self._listings.pop(repository, None)

    def link(self, repository: str, into: Path) -> None:
        """Give a new folder the dataset's files, as they are at one moment."""
        with self._lock:
            shutil.copytree(self._existing(repository), into, copy_function=_link_or_copy)

    def _folder_of(self, repository: str) -> Path:
        if not _REPOSITORY.fullmatch(repository):
            form = "NAMESPACE/NAME, each of up to 96 letters, digits and any of . _ - + @"
            raise HTTPError(400, f"{repository!r:.200} cannot name a dataset. Write {form}.")
        return self.folder / repository

    def _existing(self, repository: str) -> Path:
        if not self.exists(repository):
            raise HTTPError(404, f"No dataset {repository!r:.200} has been uploaded.")
        return self.folder / repository

    def _claim_space(self, repository: str, size: int, written: int, replaced: int) -> None:
        if size > self._limit:
            raise HTTPError(
                413, f"{repository} would hold {size:,} bytes, and the limit is {self._limit:,}."
            )
        self._claim(written, replaced)


@contextmanager
def scratch_folder(scratch: Path) -> Iterator[Path]:
    with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def publish(draft: Path, target: Path) -> None:
    """Rename a folder once all of it is on the disk."""
    for path in (*draft.rglob("*"), draft):
        fsync(path)
    target.parent.mkdir(exist_ok=True)
    draft.rename(target)
    fsync(target.parent)


def checked_path(path: str) -> str:
    """Return the path, or refuse it if it could lead out of its dataset."""
    if not all(map(_PART.fullmatch, path.split("/"))):
        raise HTTPError(400, f"{path!r:.200} is not a plain path in the dataset, like a/b.jsonl.")
    encoded = path.encode()
    if len(encoded) > _MAX_PATH_BYTES or max(map(len, encoded.split(b"/"))) > _MAX_PART_BYTES:
        raise HTTPError(400, f"The path {path!r:.80} is too long.")
    return path


def hash_of(value: object) -> str:
    """Return a hash in git's form, which the Hub's client insists on. No file is read for it."""
    return hashlib.sha1(repr(value).encode(), usedforsecurity=False).hexdigest()


def stamps_in(folder: Path) -> dict[str, Stamp]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): _stamp(path) for path in files}


def sizes_in(folder: Path) -> dict[str, int]:
    return {path: size for path, (size, *_) in stamps_in(folder).items()}


def _stamp(file: Path) -> Stamp:
    status = file.stat()
    return status.st_size, status.st_ino, status.st_mtime_ns


def _uploadable(path: str) -> str:
    if checked_path(path).lower().endswith(".arrow"):  # A saved dataset's index may name any file.
        raise HTTPError(400, f"{path}: Arrow files cannot be uploaded. Convert it to Parquet.")
    return path


def _draft(
    changes: list[FileChange], listing: FileListing, draft: Path, repository: str
) -> tuple[dict[str, int], set[str]]:
    """Check a commit and write it into `draft`, looking at no file that it does not change.

    Return the sizes of the files that it adds, and the files that it deletes.
    """
    (added := draft / _ADDED).mkdir(parents=True)
    deleted: set[str] = set()

    def remains(path: str) -> bool:
        return deleted.isdisjoint([path, *_parents(path)]) and (listing.folder / path).exists()

    for path, content in changes:
        if content:
            _put(content, added / _uploadable(path), path)
        elif remains(checked_path(path)):
            deleted.add(path)
            _delete(added / path)
        elif not _delete(added / path):
            raise HTTPError(404, f"The dataset {repository} has no file {path!r} to delete.")
    for path in (sizes := sizes_in(added)):
        replaces_folder = path not in listing.stamps and remains(path)
        if replaces_folder or any(up in listing.stamps and remains(up) for up in _parents(path)):
            raise _both_file_and_folder(path)
    (draft / _DELETED).write_text(json.dumps(sorted(deleted)))
    return sizes, {file for path in deleted for file in listing.files_at(path)}


def _parents(path: str) -> list[str]:
    return [str(parent) for parent in Path(path).parents]


def _delete(path: Path) -> bool:
    """Return whether there was such a file or folder."""
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()
    else:
        return False
    return True


def _merge(commit: Path) -> None:
    """Apply the commit in +NAME to NAME. If that is cut off, it can be done again."""
    dataset = commit.with_name(commit.name[1:])
    if (deletions := commit / _DELETED).exists():
        for path in json.loads(deletions.read_bytes()):
            if _delete(dataset / path):
                fsync((dataset / path).parent)
        deletions.unlink()  # Done again, they would take the added files too.
        fsync(commit)
    for path in (paths := sizes_in(commit / _ADDED)):
        _put(commit / _ADDED / path, dataset / path, path)
    for parent in {parent for path in paths for parent in _parents(path)}:
        fsync(dataset / parent)
    shutil.rmtree(commit)


def _put(draft: Path, target: Path, path: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise _both_file_and_folder(path) from None


def _both_file_and_folder(path: str) -> HTTPError:
    return HTTPError(409, f"{path!r} would be both a file and a folder.")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, target)
