"""Turn a request's messages, tools and images into the forms that an `Encoder` reads."""

import base64
import json
from collections.abc import Iterable
from io import BytesIO
from typing import Any

import PIL.Image

from burnish.chat_api.errors import ChatError
from burnish.chat_api.request import BaseChatRequest, ChatMessage, ImagePart, JsonObject, ToolCall
from burnish.data import Encoder
from burnish.data.images import IMAGE_MARKER
from burnish.data.renderer import TEXT_BESIDE_CALL
from burnish.data.rows import BadRow
from burnish.templates import Message

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MAX_PIXELS = 50_000_000


def messages_of(request: BaseChatRequest) -> list[Message]:
    return [_message(message) for message in request.messages]


def tools_of(request: BaseChatRequest) -> list[JsonObject] | None:
    hidden = {"function": {"strict"}}
    return [t.model_dump(exclude_none=True, exclude=hidden) for t in request.offered_tools] or None


def image_files(request: BaseChatRequest, encoder: Encoder, name: str) -> list[bytes]:
    """Return the content of each image's file. `name` is the model's, for errors."""
    parts = [part for message in request.messages for part in message.content]
    pictures = [part for part in parts if isinstance(part, ImagePart)]
    if pictures and not encoder.processor:
        raise ChatError(f"{name} reads only text. Remove the images.", "messages")
    if pictures and any(part.type == "text" and IMAGE_MARKER in part.text for part in parts):
        raise ChatError(f"A chat with images cannot hold the text {IMAGE_MARKER}.", "messages")
    return [_image_file(part, number) for number, part in enumerate(pictures, start=1)]


def check_omissions(notes: Iterable[str]) -> None:
    """Raise `BadRow` if a rendering's notes say that the model would not see part of a chat."""
    for note in notes:
        # Clients send a reply back as they got it, with whatever text came beside its call.
        if note.endswith("leaves out") and TEXT_BESIDE_CALL not in note:
            raise BadRow(f"it {note}")


def _message(message: ChatMessage) -> Message:
    """Return a message without nulls, since templates test only whether a key is there."""
    content = "".join(
        IMAGE_MARKER if part.type == "image_url" else part.text for part in message.content
    )
    optional = {
        "name": message.name,
        "thinking": message.reasoning_content,
        "tool_calls": [_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": content} | {k: v for k, v in optional.items() if v}


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _image_file(part: ImagePart, number: int) -> bytes:
    try:
        content = base64.b64decode(part.image_url.url.partition(",")[2])
        width, height = PIL.Image.open(BytesIO(content), formats=_IMAGE_FORMATS).size
    except (ValueError, OSError, PIL.Image.DecompressionBombError):
        width = height = 0
    if not 0 < width * height <= _MAX_PIXELS:
        raise ChatError(
            f"Image {number} must be a PNG, JPEG, WebP or GIF file in base64, of at most "
            f"{_MAX_PIXELS:,} pixels.",
            "messages",
        )
    return content
