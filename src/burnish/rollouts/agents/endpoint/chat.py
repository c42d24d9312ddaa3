"""OpenAI's Chat Completions, with vLLM's fields for token ids, and the list of models."""

from collections.abc import AsyncIterator
from typing import Any

from burnish.chat_api import responses
from burnish.chat_api.request import JsonObject
from burnish.rollouts.agents.endpoint.calls import MODEL_NAME, AgentRequest, Caller, complete_chat
from burnish.rollouts.agents.endpoint.decoding import Choice
from burnish.sampling import Response
from burnish.templates import ReplyParser
from burnish.templates.detokenizer import IncrementalDetokenizer


async def complete(caller: Caller, body: Any) -> JsonObject | str:
    request, parser = AgentRequest.read_leniently(body), caller.recorder.encoder.parser
    prompt, choices = await complete_chat(caller.recorder, request)

    async def events() -> AsyncIterator[JsonObject]:
        for index, choice in enumerate(choices):
            delta = responses.delta(choice.reply.reasoning, choice.content, choice.tool_calls)
            logprobs = _logprobs(request, parser, choice) if request.logprobs else None
            yield {"piece": responses.piece(index, delta, logprobs)}
            last = responses.piece(index, {}, [] if request.logprobs else None, _reason(choice))
            ids = {"token_ids": choice.response.tokens} if request.return_token_ids else {}
            yield {"piece": last | ids}
        sampled = sum(len(choice.response.tokens) for choice in choices)
        yield {"usage": responses.usage(len(prompt.tokens), sampled)}

    ids: JsonObject = {"prompt_token_ids": prompt.tokens} if request.return_token_ids else {}
    if request.stream:
        return "".join([event async for event in responses.stream(request, events(), ids)])
    return await responses.collect(request, events()) | ids


def describe_models(caller: Caller, name: str) -> JsonObject:
    """Return the list, or one model by any name, with the fields of OpenAI, vLLM and Anthropic."""
    model: JsonObject = {"id": name or MODEL_NAME, "max_model_len": caller.recorder.max_length}
    model |= {"object": "model", "created": 0, "owned_by": "burnish"}
    model |= {"type": "model", "created_at": "1970-01-01T00:00:00Z", "display_name": model["id"]}
    return model if name else {"object": "list", "data": [model], "has_more": False}


def logprobs_by_id(response: Response) -> list[JsonObject]:
    pairs = zip(response.tokens, response.logprobs, strict=True)
    return [responses.token_logprob(f"token_id:{token}", logprob) for token, logprob in pairs]


def _logprobs(request: AgentRequest, parser: ReplyParser, choice: Choice) -> list[JsonObject]:
    """As in OpenAI's API there is none for the stop token, unless the client asks for ids."""
    response, text = choice.response, IncrementalDetokenizer(parser, "")
    if request.return_tokens_as_token_ids:
        return logprobs_by_id(response)
    has_all = request.return_token_ids or choice.stop_string is not None
    pairs = zip(
        response.tokens if has_all else response.content_tokens, response.logprobs, strict=False
    )
    return [responses.token_logprob(text.add(token), logprob) for token, logprob in pairs]


def _reason(choice: Choice) -> str:
    return "length" if choice.is_cut_off else "tool_calls" if choice.tool_calls else "stop"
