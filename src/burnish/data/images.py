"""Find a row's images, however it gives them, and match them with their places in its text."""

import base64
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import PIL.Image

from burnish.batch import Image
from burnish.config.data import UPLOADS_VARIABLE
from burnish.data.examples import Example, PairExample, Side, TextExample
from burnish.data.parsers.columns import (
    first_present,
    is_blank,
    lookup,
    normalize_name,
    parse_nested,
)
from burnish.data.parsers.content import IMAGE_PARTS
from burnish.data.parsers.messages import is_chat
from burnish.data.rows import BadRow
from burnish.templates import Message
from burnish.utils.cache import data_cache_root, private_folder
from burnish.utils.errors import WriteError

IMAGE_MARKER = "<image>"
IMAGE_COLUMNS = ("images", "image")
TEXT_ONLY = "it has images, but the model reads only text. Use a vision-language model"
ImageUse = bool | Literal["optional"]
"""Whether a model reads images. If they are optional, a marker in a row without any is text."""

# A part that holds an image leaves the image's digest in the text, between private characters.
_PLACES = re.compile(f"{IMAGE_MARKER}|\ue001(\\d+)\ue001")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "value", "source")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(frozen=True)
class RowWithImages:
    """A row whose image parts have become markers, and whose image column holds paths."""

    row: Mapping[str, Any]
    listed: list[Image]
    """The images of its image column."""
    inline: dict[int, Image]
    """The images inside its messages, by digest."""
    are_optional: bool = False

    @property
    def images(self) -> list[Image]:
        return [*self.listed, *self.inline.values()]

    def place(self, messages: list[Message]) -> tuple[list[Message], tuple[Image, ...]]:
        """Return the messages with a marker for each image, and the images in that order."""
        prompts = [
            index for index, message in enumerate(messages) if message["role"] != "assistant"
        ]
        markers = sum(messages[index]["content"].count(IMAGE_MARKER) for index in prompts)
        if not self.images and (self.are_optional or not markers):
            return messages, ()
        messages = [dict(message) for message in messages]
        first = next((message for message in messages if message["role"] == "user"), None)
        if first and not markers:
            first["content"] = IMAGE_MARKER * len(self.listed) + first["content"]
        elif markers != len(self.listed):
            raise BadRow(
                f"it has {len(self.listed)} images for {markers} {IMAGE_MARKER} markers or image "
                "parts. Give one for each, in a column called images or named by "
                "data.columns.images"
            )
        listed, images = iter(self.listed), []
        for message in (messages[index] for index in prompts):
            digests = _PLACES.findall(message["content"])
            images += [self.inline[int(digest)] if digest else next(listed) for digest in digests]
            message["content"] = _PLACES.sub(IMAGE_MARKER, message["content"])
        return messages, tuple(images)

    def place_in_prompt(self, prompt: Any) -> tuple[Any, tuple[Image, ...]]:
        """Do as `place` does, for a prompt that may be text or messages."""
        if not isinstance(prompt, str):
            return self.place(prompt)
        (message,), images = self.place([{"role": "user", "content": prompt}])
        return message["content"], images

    def attach(self, example: Example) -> Example:
        if isinstance(example, PairExample):
            return PairExample(self._attach(example.chosen), self._attach(example.rejected))
        return self._attach(example)

    def _attach(self, example: Side) -> Side:
        if isinstance(example, TextExample):
            prompt, images = self.place_in_prompt(example.prompt)
            return replace(example, prompt=prompt, images=images)
        messages, images = self.place(example.messages)
        return replace(example, messages=messages, images=images)


def extract_images(
    row: Mapping[str, Any],
    named: str | None,
    folder: Path,
    use: ImageUse = True,
    ignored: frozenset[str] = frozenset(),
) -> RowWithImages:
    """Read a row's images. `named` is the recipe's image column, and paths start at `folder`."""
    inline: dict[int, Image] = {}
    parts: list[Mapping[str, Any]] = []

    def as_marker(part: Mapping[str, Any]) -> dict[str, Any]:
        """Make a text part of an image part. Its other keys stay, so that they are reported."""
        parts.append(part)
        key, text = first_present(part, _IMAGE_KEYS), IMAGE_MARKER
        if not is_blank(value := lookup(part, key)):
            image = read_image(value, folder)
            inline[image.digest], text = image, f"\ue001{image.digest}\ue001"
        others = {k: v for k, v in part.items() if normalize_name(k) != normalize_name(key)}
        return others | {"type": "text", "text": text}

    column = named or first_present(row, [name for name in IMAGE_COLUMNS if name not in ignored])
    listed = [read_image(value, folder) for value in _listed(lookup(row, column), column)]
    result = {key: _without_parts(value, as_marker) for key, value in row.items()}
    for key in (key for key in row if column and normalize_name(key) == normalize_name(column)):
        result[key] = [image.path for image in listed]
    # An image part is never text, although it has become a marker.
    return RowWithImages(result, listed, inline, use == "optional" and not parts)


def with_image_parts(value: Any, images: Sequence[Image]) -> Any:
    """Return a row in which the images that its messages held are parts again, in OpenAI's form."""
    if isinstance(value, list):
        return [with_image_parts(item, images) for item in value]
    if not isinstance(value, Mapping):
        return value
    place = _PLACES.fullmatch(str(value.get("text")))
    for image in (image for image in images if place and place[1] == str(image.digest)):
        return {"type": "image_url", "image_url": {"url": _data_url(image)}}
    return {key: with_image_parts(item, images) for key, item in value.items()}


def unread_column(row: Mapping[str, Any], named: str | None, ignored: frozenset[str]) -> str | None:
    """Return a note of an image column that a text-only model ignores, if no marker needs it."""
    column = named or first_present(row, IMAGE_COLUMNS)
    if column is None or column in ignored or is_blank(lookup(row, column)):
        return None
    if named or any(IMAGE_MARKER in text for text in _texts(row)):
        raise BadRow(TEXT_ONLY)
    return f"has a column {column!r} that is not read, since the model reads only text"


def read_image(value: Any, folder: Path, store: Callable[[bytes], Image] | None = None) -> Image:
    """Return the image that a value holds or names. Its bytes are hashed, but not decoded.

    `store` gives a file to an image that has none. By default that is in the cache.
    """
    store = store or _cached_image
    if lookup(value, "type") == "base64":  # Anthropic's form.
        value = f"data:,{lookup(value, 'data')}"
    if isinstance(value, Mapping):
        value = lookup(value, first_present(value, ("bytes", "path", "url", "image")))
    if isinstance(value, PIL.Image.Image):
        return store(_as_png(value))
    if isinstance(value, bytes):
        return store(value)
    if isinstance(value, str) and value.startswith("data:"):
        try:
            return store(base64.b64decode(value.partition(",")[2]))
        except ValueError:
            raise BadRow(f"the image {value!r:.40} is not valid base64") from None
    if not isinstance(value, str | os.PathLike):
        raise BadRow(f"an image must be a path, bytes or a data URI, not {value!r:.60}")
    return _from_file(str(value), folder)


def _from_file(name: str, folder: Path) -> Image:
    if name.startswith(("http://", "https://")):
        raise BadRow(f"the image {name!r:.80} is a URL. Download it, and give its path")
    name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
    path = (folder / os.path.expanduser(name)).absolute()
    if _leaves_its_upload(path, folder):
        raise BadRow(f"the image {name!r:.120} is outside its dataset. Upload it with the rows")
    try:
        if not path.is_file():
            raise BadRow(f"there is no image {name!r:.120}. Paths start from {folder.absolute()}")
        return Image.of(path.read_bytes(), path)
    except OSError as error:
        raise BadRow(f"the image {name!r:.120} cannot be read: {error.strerror}") from None


def _leaves_its_upload(path: Path, folder: Path) -> bool:
    uploads = os.environ.get(UPLOADS_VARIABLE)
    if not uploads or not folder.is_relative_to(uploads):
        return False
    dataset = Path(uploads, *folder.relative_to(uploads).parts[:1])
    return not Path(os.path.normpath(path)).is_relative_to(dataset)


def _cached_image(content: bytes) -> Image:
    """Write an image that has no file to the cache, so that memory holds none."""
    folder = data_cache_root() / "images"
    image = Image.of(content, folder)
    path = folder / f"{image.digest:032x}"
    try:
        private_folder(folder)
        if not path.is_file() or path.read_bytes() != content:
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(content)
            draft.replace(path)
    except OSError as error:
        raise WriteError(
            f"Could not write images to {folder}: {error.strerror}. Free some space, or point "
            "XDG_CACHE_HOME elsewhere."
        ) from None
    return replace(image, path=str(path))


def _as_png(picture: PIL.Image.Image) -> bytes:
    content = BytesIO()
    try:
        storable = picture if picture.mode in _PNG_MODES else picture.convert("RGB")
        storable.save(content, "PNG", compress_level=1, exif=picture.getexif())
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRow(f"an image is damaged: {error}") from None
    return content.getvalue()


def _data_url(image: Image) -> str:
    content = Path(image.path).read_bytes()
    with PIL.Image.open(BytesIO(content)) as picture:
        kind = str(picture.format).lower()
    if kind not in ("png", "jpeg", "webp", "gif"):
        content, kind = _as_png(image.open()), "png"
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _listed(value: Any, column: str | None) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_nested(value, repr(column))
    return [] if is_blank(value) else list(value) if isinstance(value, list | tuple) else [value]


def _without_parts(value: Any, as_marker: Callable[[Any], Any]) -> Any:
    if isinstance(value, str) and "image" in value and is_chat(value):
        value = parse_nested(value, "a chat")
    if isinstance(value, list):
        return [_without_parts(item, as_marker) for item in value]
    if not isinstance(value, Mapping):
        return value
    if not isinstance(parts := value.get("content"), list):
        return {key: _without_parts(item, as_marker) for key, item in value.items()}
    is_image = [lookup(part, "type") in IMAGE_PARTS for part in parts]
    if any(is_image) and value.get("role") == "assistant":
        raise BadRow("an assistant turn has an image, which a model cannot learn to write")
    pairs = zip(parts, is_image, strict=True)
    texts = [as_marker(p) if image else _without_parts(p, as_marker) for p, image in pairs]
    return {**value, "content": texts}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
