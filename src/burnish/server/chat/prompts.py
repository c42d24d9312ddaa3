"""Turn a request's messages into the tokens that a model reads."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.batch import Image
from burnish.chat.model import ChatModel
from burnish.chat_api.errors import ChatError
from burnish.chat_api.messages import check_omissions, image_files, messages_of, tools_of
from burnish.data import Encoder
from burnish.data.rows import BadRow
from burnish.server.chat.request import ChatRequest
from burnish.templates import ChatTemplateError, Message
from burnish.utils.errors import InputError


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    tokens: tuple[int, ...]
    images: tuple[Image, ...]
    tools: list[dict[str, Any]] | None


def build_prompt(model: ChatModel, request: ChatRequest, scratch: Path) -> ChatPrompt:
    """Render and tokenize a chat. Its images go into `scratch`, which must outlast the reply."""
    encoder, messages, tools = _encoder(model, request), messages_of(request), tools_of(request)
    files = image_files(request, encoder, request.model)
    images = [_image(content, scratch / str(number)) for number, content in enumerate(files, 1)]
    chat = messages if encoder.template else _plain_text(messages, request)
    try:
        check_omissions(encoder.renderer.prompt(chat, tools, images=images).notes)
        if tools and (cause := model.encoder.parser.tool_call_error):
            raise BadRow(cause)
        text, tokens, used = encoder.prompt(chat, tools, images=images, limit=model.context)
        return ChatPrompt(text=text, tokens=tokens, images=used, tools=tools)
    except (BadRow, ChatTemplateError) as error:
        reason = str(error).replace(f"{scratch}/", "")
        raise ChatError(f"{request.model} cannot read this chat: {reason}.", "messages") from None


def _encoder(model: ChatModel, request: ChatRequest) -> Encoder:
    if not (given := request.template_args):
        return model.encoder
    param = "reasoning_effort" if request.reasoning_effort else "chat_template_kwargs"
    source = model.source
    if source.template is None:
        raise ChatError(f"{request.model} has no chat template to pass {param} to.", param)
    try:
        template = source.template.with_arguments(given)
    except InputError as error:
        raise ChatError(str(error).removeprefix("data.template_args."), param) from None
    return replace(model.encoder, template=template)


def _plain_text(messages: list[Message], request: ChatRequest) -> str:
    if len(messages) > 1 or messages[0]["role"] != "user" or request.tools:
        raise ChatError(
            f"{request.model} has no chat template, so it can only continue a text. Send one "
            "user's message, without tools.",
            "messages",
        )
    return messages[0]["content"]


def _image(content: bytes, path: Path) -> Image:
    path.write_bytes(content)
    return Image.of(content, path)
