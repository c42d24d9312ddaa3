"""Fetch a data file once, and keep it."""

import shutil
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit
from urllib.request import urlopen

import xxhash

from burnish.caching import cache_folder
from burnish.errors import InputError, first_line


def download(url: str, key: str) -> Path:
    name = PurePosixPath(urlsplit(url).path).name
    path = cache_folder() / "downloads" / f"{xxhash.xxh3_64_hexdigest(url.encode())}-{name}"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch, urlopen(url, timeout=30) as response:
            draft = Path(scratch) / "download"
            with draft.open("wb") as file:
                shutil.copyfileobj(response, file)
            if response.length:
                raise OSError("the connection ended early")
            draft.replace(path)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(
            f"{key}: {url} could not be fetched: {first_line(error)}. Check the address, or "
            "download the file yourself and give its path."
        ) from None
    return path
