"""Chat Completions and vLLM's token routes, through the openai SDK."""

import asyncio
import base64
import io
import json
from pathlib import Path

import openai
import pytest

from burnish.data import Encoder
from burnish.models import open_trained
from tests.helpers import vision
from tests.helpers.endpoints import ASK, CALL, THOUGHT, logprob_of, tool

END = "<|im_end|>"
GREETING = "héllo 日本🙂 END. more"


def test_a_reply_has_its_reasoning_apart_and_its_tokens_recorded(server):
    episode = server.episode(THOUGHT + GREETING + END)
    reply = episode.chat(model="gpt-5", logprobs=True)
    (choice,), (response,) = reply.choices, episode.recorder.recorded
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm", GREETING)
    assert (reply.model, choice.finish_reason) == ("gpt-5", "stop")
    assert episode.recorder.written == episode.recorder.trained == THOUGHT + GREETING + END
    assert "".join(token.token for token in choice.logprobs.content) == THOUGHT + GREETING
    assert [token.logprob for token in choice.logprobs.content] == [*response.logprobs[:-1]]
    tokenizer = episode.recorder.encoder.tokenizer
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True)["input_ids"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(prompt),
        len(response.tokens),
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_sent_back_keeps_its_sampled_tokens(server, stream):
    unusual = (CALL % "small").replace(": ", ":  ")  # The template would write it otherwise.
    episode, chat = server.episode(THOUGHT + unusual + END, "Done." + END), [*ASK]
    for _ in range(2):
        asked = {"model": "any", "messages": chat, "tools": [tool(strict=True)]}
        if stream:
            with episode.openai.chat.completions.stream(**asked) as events:
                (choice,) = events.get_final_completion().choices
        else:
            (choice,) = episode.chat(**asked).choices
        chat.append(choice.message.model_dump())
        for call in choice.message.tool_calls or ():
            assert json.loads(call.function.arguments) == {"size": "small"}
            assert choice.finish_reason == "tool_calls"
            chat.append({"role": "tool", "tool_call_id": call.id, "content": "ok"})
    assert [message["role"] for message in chat] == ["user", "assistant", "tool", "assistant"]
    (sequence,) = episode.recorder.trajectory().sequences
    trained = [t for t, is_own in zip(sequence.tokens, sequence.trained, strict=True) if is_own]
    assert episode.recorder.text(trained) == f"{THOUGHT}{unusual}{END}Done.{END}"


def test_the_trainers_settings_win_but_for_a_lower_token_limit(server):
    episode = server.episode("a" * 99, max_new_tokens=20)
    mine = {"temperature": 9, "top_p": 0.1, "seed": 1, "presence_penalty": 1}
    limits = [{"max_tokens": 5}, {"max_completion_tokens": 50}, {"max_tokens": 10**9}]
    choices = [episode.chat(**mine, **limit).choices[0] for limit in limits]
    assert [len(choice.message.content) for choice in choices] == [5, 20, 20]
    assert {choice.finish_reason for choice in choices} == {"length"}
    assert {(p.temperature, p.top_p) for _, p in episode.recorder.requests} == {(1, 1)}
    assert len({request.seeds for request, _ in episode.recorder.requests}) == 3


def test_unknown_fields_are_accepted_at_every_depth(server):
    def padded(value):
        if isinstance(value, list):
            return [*map(padded, value)]
        if not isinstance(value, dict):
            return value
        return {k: v if k == "parameters" else padded(v) for k, v in value.items()} | {"new": [1]}

    call = {"id": "1", "type": "function", "function": {"name": "order", "arguments": "{}"}}
    body = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Well?"}]},
            {"role": "assistant", "tool_calls": [call], "annotations": [{"type": "note"}]},
            {"role": "tool", "tool_call_id": "1", "content": None},
        ],
        "tools": [tool()],
        "tool_choice": {"type": "function", "function": {"name": "order"}},
        "response_format": {"type": "text"},
        "stream_options": {"include_obfuscation": True},
        "chat_template_kwargs": {},
    }
    episode = server.episode(CALL % "small" + END)
    for each in (body, padded(body)):
        episode.post("/v1/chat/completions", json=each).raise_for_status()
    assert episode.recorder.prompts[0].tokens == episode.recorder.prompts[1].tokens


def test_template_arguments_reach_the_template(server):
    episode = server.episode("No." + END)
    episode.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert episode.recorder.prompts[0].text.endswith("<think>\n\n</think>\n\n")
    episode = server.episode("No.<|return|>", model="gptoss")
    episode.chat(reasoning_effort="low")
    assert "Reasoning: low" in episode.recorder.prompts[0].text


def test_each_of_several_choices_is_a_call_with_its_own_seed(server):
    episode = server.episode("", calls=4, max_new_tokens=6)
    choices = episode.chat(n=3, extra_body={"return_token_ids": True}).choices
    assert [tuple(c.token_ids) for c in choices] == [r.tokens for r in episode.recorder.recorded]
    assert len({tuple(choice.token_ids) for choice in choices}) == 3
    with pytest.raises(openai.BadRequestError, match="its 4 calls") as refusal:
        episode.chat(n=2)
    assert (refusal.value.code, episode.recorder.calls) == ("max_calls_exceeded", 3)


def test_the_ids_of_tool_calls_do_not_depend_on_which_choice_ends_first(server):
    def ids(*delays):
        episode, delays = server.episode(THOUGHT + CALL % "small" + END), list(delays)
        answer = episode.recorder._sample
        episode.recorder._sample = lambda *asked: delayed(delays.pop(), answer(*asked))
        return [c.message.tool_calls[0].id for c in episode.chat(n=2, tools=[tool()]).choices]

    async def delayed(seconds, answer):
        return await asyncio.sleep(seconds, await answer)

    assert ids(0, 0.05) == (found := ids(0.05, 0)) and len({*found}) == 2


@pytest.mark.parametrize(
    ("stop", "content", "spelled"),
    [("END", "héllo 日本🙂 ", "END"), (["ENDS", "本🙂"], "héllo 日", "本🙂")],
)
def test_a_reply_ends_before_its_stop_string_whose_tokens_are_trained(
    server, stop, content, spelled
):
    thought = THOUGHT.replace("Hm", "END 本🙂 " * 4)
    episode = server.episode(thought + GREETING + "x" * 900, max_new_tokens=999)
    (choice,) = episode.chat(stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (content, "stop")
    assert episode.recorder.trained == thought + content + spelled
    assert episode.recorder.trajectory().finish_reason == "stop"
    assert sum(params.max_new_tokens for _, params in episode.recorder.requests) < 128
    episode.chat(messages=[*ASK, choice.message.model_dump(), *ASK], max_tokens=1)
    assert f"{content}{END}" in episode.recorder.text(episode.recorder.prompts[1].tokens)


def test_a_stop_string_that_never_comes_changes_nothing(server):
    episode = server.episode(GREETING * 3 + END)
    assert episode.chat(stop="more!").choices[0].message.content == GREETING * 3
    assert episode.recorder.trained == GREETING * 3 + END


def test_images_reach_the_engine_as_files_that_outlast_the_episode(
    server, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("BURNISH_DATA_CACHE", str(tmp_path_factory.mktemp("cache")))
    encoder = Encoder.of(open_trained(vision.model_folder("idefics3", tmp_path_factory)))
    vision.noise(0).save(picture := io.BytesIO(), "PNG")
    data = base64.b64encode(picture.getvalue()).decode()
    url, episode = f"data:image/png;base64,{data}", server.episode("ok</s>", model=encoder)

    def asking(part):
        return [{"role": "user", "content": [part]}]

    episode.chat(messages=asking({"type": "image_url", "image_url": {"url": url, "detail": "low"}}))
    episode.openai.responses.create(input=asking({"type": "input_image", "image_url": url}))
    source = {"type": "base64", "media_type": "image/png", "data": data}
    messages = asking({"type": "image", "source": source})
    episode.anthropic.messages.create(model="any", max_tokens=9, messages=messages)
    with pytest.raises(openai.BadRequestError, match="Image 1 must be a PNG"):
        episode.chat(messages=asking({"type": "image_url", "image_url": {"url": url[:30]}}))
    episode.end()
    images = [image for request, _ in episode.recorder.requests for image in request.images]
    assert [Path(image.path).read_bytes() for image in images] == [picture.getvalue()] * 3


def test_models_have_the_context_length_under_any_name(server):
    episode = server.episode("", max_length=777)
    (model,) = episode.openai.models.list()
    assert (model.id, model.max_model_len) == ("policy", 777)
    assert episode.openai.models.retrieve("org/name").id == "org/name"


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_come_with_a_logprob_for_each(server, stream):
    episode = server.episode("Hi" + END)
    reply = episode.chat(logprobs=True, stream=stream, extra_body={"return_token_ids": True})
    chunks = list(reply) if stream else [reply]
    choices, (response,) = [chunk.choices[0] for chunk in chunks], episode.recorder.recorded
    assert tuple(chunks[0].prompt_token_ids) == episode.recorder.prompts[0].tokens
    assert tuple(t for c in choices for t in getattr(c, "token_ids", ())) == response.tokens
    logprobs = [token.logprob for c in choices if c.logprobs for token in c.logprobs.content]
    assert logprobs == [*map(logprob_of, response.tokens)] and len(logprobs) == 3


def test_ids_can_be_read_from_logprobs_and_from_tokenize_as_nemo_gym_does(server):
    episode = server.episode("Hi" + END)
    reply = episode.chat(
        logprobs=True, top_logprobs=0, extra_body={"return_tokens_as_token_ids": True}
    )
    ids = [int(t.token.removeprefix("token_id:")) for t in reply.choices[0].logprobs.content]
    assert episode.recorder.text(ids) == "Hi" + END
    tokens = episode.post("/tokenize", json={"model": "any", "messages": ASK}).json()["tokens"]
    assert tuple(tokens) == episode.recorder.prompts[0].tokens and episode.recorder.calls == 1
    plain = episode.post("/tokenize", json={"prompt": "Hi", "add_special_tokens": False}).json()
    assert (plain["tokens"], plain["count"]) == (ids[:2], 2)


def test_generate_continues_token_ids_into_one_sequence(server):
    episode = server.episode("Hi" + END, "one;two")
    encode = episode.recorder.encoder.tokenizer.convert_tokens_to_ids

    def generate(tokens, **params):
        body = {"model": "any", "token_ids": tokens, "sampling_params": {"logprobs": 1} | params}
        return episode.post("/inference/v1/generate", json=body).json()["choices"][0]

    first = generate([5, 6, 7])
    listed = [(item["token"], item["logprob"]) for item in first["logprobs"]["content"]]
    assert listed == [(f"token_id:{t}", logprob_of(t)) for t in encode(["H", "i", END])]
    second = generate([5, 6, 7, *first["token_ids"], 8], stop_token_ids=encode([";", END]))
    assert (episode.recorder.text(second["token_ids"]), second["finish_reason"]) == ("one;", "stop")
    (sequence,) = episode.recorder.trajectory().sequences
    assert sequence.trained == (False,) * 3 + (True,) * 3 + (False,) + (True,) * 4
    assert generate([5], max_tokens=2)["finish_reason"] == "length"
