"""Read what an environment shows to the model: text, messages and images."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from burnish.batch import Image
from burnish.data import Prompt
from burnish.data.images import IMAGE_MARKER, read_image
from burnish.data.parsers.columns import first_present, lookup
from burnish.data.parsers.content import IMAGE_PARTS
from burnish.data.parsers.messages import as_message, as_messages
from burnish.data.rows import BadRow
from burnish.templates import Message
from burnish.utils.cache import data_cache_root, private_folder
from burnish.utils.errors import WriteError

_ESCAPED_MARKER = "<image >"
_IMAGE_KEYS = ("image", "image_url", "url", "path", "source")


class Content(NamedTuple):
    text: str
    """It has a marker for each image."""
    images: tuple[Image, ...] = ()


class Observation(NamedTuple):
    message: Message
    images: tuple[Image, ...] = ()


class Opening(NamedTuple):
    messages: list[Message]
    images: tuple[Image, ...]


class _TemporaryPath(str):
    """The path of a file that is deleted once no image refers to it."""


def temporary_image(content: bytes) -> Image:
    """Write an image to a file that lasts as long as the image, since a run may see millions."""
    folder = data_cache_root() / "images"
    try:
        descriptor, name = tempfile.mkstemp(prefix="episode-", dir=private_folder(folder))
        weakref.finalize(path := _TemporaryPath(name), _remove, name)
        with open(descriptor, "wb") as file:
            file.write(content)
    except OSError as error:
        raise WriteError(
            f"Could not write images to {folder}: {error.strerror}. Free some space, or point "
            "XDG_CACHE_HOME elsewhere."
        ) from None
    return replace(Image.of(content, folder), path=path)


def escape_markers(text: str) -> str:
    """Keep text that only looks like an image's marker from taking that image's place."""
    return text.replace(IMAGE_MARKER, _ESCAPED_MARKER)


def as_content(value: Any, listed: Iterator[Image] | None = None) -> Content:
    """Read an image or a list of content parts. Anything else is written with `str`, as in TRL.

    `listed` gives the row's images, for which the markers in its prompt stand.
    """
    parts = _parts(value) or [{"type": "text", "text": str(value)}]
    has_images = any(part["type"] != "text" for part in parts)
    text, images = "", list[Image]()
    for part in parts:
        if part["type"] != "text":
            text += IMAGE_MARKER
            images.append(_image(part))
        elif listed is None:
            text += escape_markers(part["text"]) if has_images else part["text"]
        else:
            text += part["text"]
            images += islice(listed, part["text"].count(IMAGE_MARKER))
    return Content(text, tuple(images))


def has_image(value: Any) -> bool:
    return any(part["type"] != "text" for part in _parts(value))


def messages_of(problem: Prompt) -> list[Message]:
    if isinstance(problem.prompt, str):
        return [{"role": "user", "content": problem.prompt}] if problem.prompt else []
    return problem.prompt


def appended_opening(problem: Prompt, addition: Content) -> Opening:
    """Append to the prompt's last message, as TRL does, or else add the user's message."""
    messages = [*messages_of(problem)]
    if messages and messages[-1]["role"] not in ("system", "developer"):
        messages[-1] = messages[-1] | {"content": messages[-1]["content"] + addition.text}
    elif addition.text.strip():
        messages.append({"role": "user", "content": addition.text})
    if not messages or (messages[-1]["role"] == "user" and not messages[-1]["content"]):
        raise BadRow("reset gave no opening, and the row has no prompt")
    return Opening(messages, (*problem.images, *addition.images))


def read_opening(result: Any, problem: Prompt) -> Opening:
    """Read what `reset` returned in place of the row's prompt."""
    if result is None:
        return appended_opening(problem, Content(""))
    if isinstance(result, str) or has_image(result):
        result = [{"role": "user", "content": result}]
    images, items = problem.images, result if isinstance(result, list) else [result]
    if any(has_image(lookup(item, "content")) for item in items):
        listed = iter(problem.images)
        observations = [_with_markers(item, listed) for item in items]
        result = [message for message, _ in observations]
        images = tuple(image for _, found in observations for image in found)
    messages = as_messages(result, "reset's result")
    if messages[-1]["role"] == "assistant":
        raise BadRow("reset's messages end with the assistant's turn")
    return Opening(messages, images)


def read_observations(value: Any, reply: Message) -> list[Observation]:
    """A plain item answers the reply's next call, or else is a user turn."""
    items = value if isinstance(value, list | tuple) and not has_image(value) else [value]
    if value is None or not items:
        raise BadRow("step gave no observation, though the episode is not done")
    calls, observations = iter(reply.get("tool_calls", ())), []
    for item in items:
        if not (isinstance(item, dict) and "role" in item):
            call = next(calls, None)
            item = (answer_to(call) if call else {"role": "user"}) | {"content": item}
        message, images = _with_markers(item) if has_image(item.get("content")) else (item, ())
        observations.append(Observation(as_message(message, "step's observation"), images))
    return observations


def answer_to(call: Mapping[str, Any]) -> Message:
    """Return a tool's message, still without its content."""
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]}


def _with_markers(message: Any, listed: Iterator[Image] | None = None) -> Observation:
    content = lookup(message, "content")
    if not (isinstance(content, str) or _parts(content)):
        return Observation(message)
    text, images = as_content(content, listed)
    if images and message.get("role") == "assistant":
        raise BadRow("an assistant turn has an image")
    return Observation({**message, "content": text}, images)


def _parts(value: Any) -> Sequence[Mapping[str, Any]]:
    """Return the value as content parts, or none if it is something else."""
    parts = []
    items = value if isinstance(value, list | tuple) else [value]
    has_picture = any(isinstance(item, PIL.Image.Image) for item in items)
    for item in items:
        kind = item.get("type") if isinstance(item, Mapping) and items is value else None
        if isinstance(item, PIL.Image.Image):
            parts.append({"type": "image", "image": item})
        elif isinstance(item, str) and has_picture:
            parts.append({"type": "text", "text": item})
        elif isinstance(item.get("text"), str) if kind == "text" else kind in IMAGE_PARTS:
            parts.append(item)
        else:
            return ()
    return parts


def _image(part: Mapping[str, Any]) -> Image:
    image = read_image(lookup(part, first_present(part, _IMAGE_KEYS)), Path.cwd(), temporary_image)
    if isinstance(image.path, _TemporaryPath):
        return image
    return temporary_image(Path(image.path).read_bytes())  # The next step may overwrite the file.


def _remove(name: str) -> None:
    with suppress(OSError):
        os.remove(name)
