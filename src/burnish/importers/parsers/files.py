"""Read a config's text, and find the files that it names."""

import json
import re
from pathlib import Path
from typing import Any

from burnish.config.serialization import parse_yaml
from burnish.utils.errors import InputError

_MAX_BYTES = 2**22


def read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise InputError(f"{path}: too large for a config. Give only the part that holds it.")
        return re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path}: not readable as text; save it as UTF-8.") from None


def find(name: str, config: Path) -> Path | None:
    """Look in the working folder, and then in the folders from which the config may be run."""
    places = (folder / name for folder in (Path(), *config.resolve().parents[:4]))
    return next((place for place in places if place.is_file()), None)


def included(name: Any, script: Path) -> dict[str, Any]:
    """Return the YAML config that a script passes to its tool."""
    if (found := find(str(name), script)) is None:
        raise InputError(f"{script}: its config file is not here. Import from where it is run.")
    config = parse_yaml(read_text(found), str(found)) or {}
    if not isinstance(config, dict):
        raise InputError(f"{script}: its config file is not a mapping.")
    return config
