"""Chat templates: from messages to text, and from a model's text to reasoning and an answer."""

from burnish.templates.reasoning import Markers, Reply
from burnish.templates.template import CHATML, IMAGE, ChatTemplate, Message, TemplateRefusal, Turn

__all__ = [
    "CHATML",
    "IMAGE",
    "ChatTemplate",
    "Markers",
    "Message",
    "Reply",
    "TemplateRefusal",
    "Turn",
]
