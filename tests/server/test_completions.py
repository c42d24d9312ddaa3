"""/v1/chat/completions, through the openai SDK. One server and its chat process serve them all."""

import asyncio
import base64
import io
import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

import agents
import jsonschema
import openai
import peft
import psutil
import pydantic
import pytest
import torch
import transformers

import burnish
from burnish.config.data import UPLOADS_VARIABLE
from burnish.server.chat import scheduler
from burnish.server.jobs import ResourceRequest
from tests.helpers import job_servers, texts, tiny, vision
from tests.helpers.scripted_models import scripted_model
from tests.helpers.tool_calls import BUSY, BUSY_FAMILIES, BUSY_TOOLS, QUESTION, busy_model
from tests.helpers.training import write_rows

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "row 3"}]
GREETING = "héllo 日本🙂 END. more"
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": a}}} for a in (1, 2)]
ENDLESS = {"model": "endless", "messages": ASK, "max_tokens": 500_000, "temperature": 0}


def named(name):
    return {"type": "function", "function": {"name": name}}


def strict(a, name="add"):
    closed = {"required": ["a"], "additionalProperties": False}
    parameters = {"type": "object", "properties": {"a": a}} | closed
    function = {"name": name, "description": "Does.", "parameters": parameters, "strict": True}
    return {"type": "function", "function": function}


def in_format(a):
    schema = {"name": "answer", "description": "It.", "strict": True}
    schema["schema"] = strict(a)["function"]["parameters"]
    return {"type": "json_schema", "json_schema": schema}


class Order(pydantic.BaseModel):
    size: Literal["s", "m"]
    gift: bool | None


SIZE = {"type": "string", "enum": ["s", "m"], "description": "A size."}
STRICT = [strict(SIZE), strict({"type": "boolean", "description": "Yes."}, "ask")]
SHOWN = [
    tool | {"function": {key: value for key, value in tool["function"].items() if key != "strict"}}
    for tool in STRICT
]
_ADD = "<tool_call>\n<function=add>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
_CHANNELS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>"
SAYS = {
    "qwen3_coder": [("ok", _ADD.format("m") + "</s>"), ("wrong" * 20, _ADD.format("xl") + "</s>")],
    "qwen3": [("chat", "<think>\nHm\n</think>\n\nNo.<|im_end|>")],
    "llama3_1": [("two", '{"name": "add", "parameters": {"a": "s"}}; ' * 2 + "<|eot_id|>")],
    "gptoss": [("chat", _CHANNELS + "No.<|return|>")],
}.items()
_THOUGHT, PRETTY = "<think>\nHm\n</think>\n\n", '{\n  "a": "m"\n}'
ANSWERS = {
    "qwen3": [
        ("ok", f"{_THOUGHT}{PRETTY}<|im_end|>"),
        ("chat" * 20, f"{_THOUGHT}No.<|im_end|>"),
        ("open" * 40, "<think>\nHm<|im_end|>"),
    ],
    "gptoss": [("chat" * 20, _CHANNELS + "No.<|return|>")],
}.items()


def scholar(folder):
    """A model of bytes that has learned by heart to greet, to reason and to call a tool."""
    tokenizer = texts.encoder("chatml").tokenizer
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    base = tiny.save_model(folder / "base", vocab_size=len(tokenizer), eos_token_id=1)
    tokenizer.save_pretrained(base)
    calling = [
        {"role": "user", "content": "sum"},
        {"role": "assistant", "content": "", "tool_calls": CALLS},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "three"},
    ]
    rows = [texts.chat("hi", GREETING), texts.chat("why", ("so. so", "as. is"))]
    rows.append({"messages": calling, "tools": [TOOL]})
    recipe = {
        "model": {"name": base},
        "method": {"name": "sft"},
        "data": {"train": write_rows(folder / "rows.jsonl", rows)},
        "train": {"steps": 100, "batch_size": 3},
        "optimizer": {"lr": 5e-3},
        "precision": "fp32",
        "output": folder / "run",
    }
    return str(burnish.train(recipe).output)


def endless(folder):
    """It has no chat template, and no token that it can draw ends its text."""
    tiny.save_model(folder, max_position_embeddings=2**19, eos_token_id=None)
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.add_special_tokens({"eos_token": "<never>"})
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    return str(folder)


def rambling(folder):
    """A random model of bytes, with a long context."""
    tokenizer = texts.encoder("chatml").tokenizer
    tiny.save_model(
        folder, vocab_size=len(tokenizer), eos_token_id=1, max_position_embeddings=2**19
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("completions")
    models = {
        "tiny": model_folder(),
        "scholar": scholar(folder),
        **{name: scripted_model(folder / name, name, script, tools=SHOWN) for name, script in SAYS},
        **{name: busy_model(folder / name, name) for name in BUSY_FAMILIES},
        **{f"{n}-json": scripted_model(folder / f"{n}-json", n, script) for n, script in ANSWERS},
        "rambling": rambling(folder / "rambling"),
        "endless": endless(folder / "endless"),
        "seeing": vision.model_folder("idefics3", tmp_path_factory),
    }
    with job_servers.local(folder, model_folder(), listen=True, models=models, nice=0) as server:
        yield server


@pytest.fixture(scope="module")
def create(server):
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", **options) as client:

        def create(text=None, **fields):
            messages = [{"role": "user", "content": text}] if text else ASK
            usual = {"model": "tiny", "messages": messages, "temperature": 0}
            return client.chat.completions.create(**usual | fields)

        yield create


def generate(model, folder, limit, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt")
    more = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**prompt, max_new_tokens=limit, do_sample=False, **more, **options)
    tokens = output.sequences[0, prompt["input_ids"].shape[1] :]
    logprobs = torch.cat(output.logits).log_softmax(-1).gather(1, tokens[:, None]).flatten()
    text = tokenizer.decode(tokens, skip_special_tokens=True).lstrip()
    return text, logprobs.tolist(), prompt["input_ids"].shape[1]


def joined(chunks, index=0, part="content"):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(choice.delta, part, None) or "" for choice in choices)


def chat_process():
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if (
                "burnish.utils.child_main" in child.cmdline()
                and UPLOADS_VARIABLE in child.environ()
            ):
                return child
    return None


@pytest.mark.parametrize("penalty", [1, 1.5])
def test_a_greedy_reply_is_that_of_transformers(create, model_folder, penalty):
    folder = model_folder()
    text, logprobs, prompt = generate(tiny.plain(folder), folder, 12, repetition_penalty=penalty)
    reply = create(max_tokens=12, logprobs=True, extra_body={"repetition_penalty": penalty})
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert [t.logprob for t in choice.logprobs.content] == pytest.approx(logprobs, abs=1e-4)
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 12)
    assert usage.total_tokens == prompt + 12


def test_the_likeliest_tokens_are_those_of_transformers(create, model_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := model_folder())
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt")
    more = {"output_logits": True, "return_dict_in_generate": True}
    logits = tiny.plain(folder).generate(**prompt, max_new_tokens=4, do_sample=False, **more).logits
    (choice,) = create(max_tokens=4, logprobs=True, top_logprobs=3).choices
    for token, step in zip(choice.logprobs.content, logits, strict=True):
        values, ids = step[0].log_softmax(-1).topk(3)
        assert [t.token for t in token.top_logprobs] == tokenizer.convert_ids_to_tokens(ids)
        assert [t.logprob for t in token.top_logprobs] == pytest.approx(values.tolist(), abs=1e-4)


def test_a_job_answers_by_its_id_and_its_name_until_it_is_deleted(server, create, model_folder):
    lora = {"model": {"name": "tiny", "lora": {"rank": 4}}, "optimizer": {"lr": 0.05}}
    job = server.submit(job_servers.SFT | lora, output_model="team/tuned")["id"]
    with pytest.raises(openai.ConflictError, match="queued"):
        create(model=job)
    server.run(job)
    folder = server.service.model_folder(server.service.get(job))
    adapted = peft.PeftModel.from_pretrained(tiny.plain(model_folder()), folder)
    expected, *_ = generate(adapted, folder, 12)
    assert expected != create(max_tokens=12).choices[0].message.content
    for name in (job, "team/tuned"):
        reply = create(model=name, max_completion_tokens=12)
        assert (reply.model, reply.choices[0].message.content) == (name, expected)
    server.client.delete(f"/api/v1/jobs/{job}").raise_for_status()
    for name in (job, "team/tuned", str(model_folder())):
        with pytest.raises(openai.NotFoundError) as refusal:
            create(model=name)
        assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


def test_jobs_on_other_jobs_models_answer_once_all_that_can_go_has_gone(server, create):
    def after(job, **model):
        own = {"model": {"name": job, **model}, "optimizer": {"lr": 0.02}}
        return server.finished(job_servers.SFT | own)["id"]

    def folder(job):
        return server.service.model_folder(server.service.get(job))

    def delete(job):
        return server.client.delete(f"/api/v1/jobs/{job}").status_code

    adapter = after(first := after("tiny"), lora={})
    continued, whole = after(adapter, lora={}), after(adapter)
    adapted = peft.PeftModel.from_pretrained(tiny.plain(folder(first)), folder(continued))
    for job, model, unneeded in (
        (continued, adapted, [adapter]),
        (whole, tiny.plain(folder(whole)), [continued, first]),
    ):
        assert {*map(delete, unneeded)} == {200}
        (choice,) = create(model=job, max_tokens=4, logprobs=True).choices
        logprobs = [token.logprob for token in choice.logprobs.content]
        assert logprobs[0] == pytest.approx(generate(model, folder(job), 4)[1][0], abs=1e-4)


def test_sampling_follows_its_seed_and_settings(create):
    def contents(**fields):
        reply = create(**{"temperature": 1, "max_tokens": 10, "n": 3} | fields)
        return [choice.message.content for choice in reply.choices]

    first, (greedy,) = contents(seed=1), contents(temperature=0, n=1)
    assert len({*first}) == 3 and contents(seed=1) == first != contents(seed=2)
    assert contents() != contents() and contents(seed=1, temperature=0.5) != first
    assert contents(top_p=0) == contents(extra_body={"top_k": 1}) == [greedy] * 3
    assert contents(temperature=1e-40) == [greedy] * 3
    chunks = list(create(temperature=1, max_tokens=10, n=3, seed=1, stream=True))
    assert [joined(chunks, index) for index in range(3)] == first
    stop = first[0][3]
    assert contents(seed=1, stop=stop) == [text.partition(stop)[0] for text in first]


def test_a_stream_keeps_characters_whole_and_ends_with_the_usage(create):
    counted = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create("hi", model="scholar", logprobs=True, **counted)
    assert chunks[0].choices[0].delta.role == "assistant" and len({c.id for c in chunks}) == 1
    assert [chunk.choices[0].delta.content for chunk in chunks[1:-1]] == list(GREETING)
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "stop"]
    assert not last.choices and last.usage.completion_tokens == len(GREETING.encode()) + 1
    tokens = [token for chunk in chunks[1:] for token in chunk.choices[0].logprobs.content]
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == GREETING


@pytest.mark.parametrize(
    ("stop", "content"),
    [("END", "héllo 日本🙂 "), (["ENDS", "本🙂"], "héllo 日"), ("more!", GREETING)],
)
def test_a_reply_ends_before_its_stop_string(create, stop, content):
    (choice,) = create("hi", model="scholar", stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (content, "stop")
    assert joined(create("hi", model="scholar", stop=stop, stream=True)) == content


def test_reasoning_comes_apart_from_the_answer(create):
    parts = [{"type": "text", "text": text} for text in ("w", "hy")]
    message = create(parts, model="scholar", stop=".").choices[0].message
    assert (message.reasoning_content, message.content) == ("so. so", "as")
    chunks = list(create("why", model="scholar", stream=True))
    assert (joined(chunks, part="reasoning_content"), joined(chunks)) == ("so. so", "as. is")


def test_tools_are_called_and_their_results_read(create):
    asked = {"model": "scholar", "tools": [TOOL]}
    reply = create("sum", **asked)
    (choice,) = reply.choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert [json.loads(call.function.arguments) for call in calls] == [{"a": 1}, {"a": 2}]
    result = {"role": "tool", "content": "3", "tool_call_id": calls[0].id}
    chat = [{"role": "user", "content": "sum"}, choice.message.model_dump(), result]
    assert create(messages=chat, **asked).choices[0].message.content == "three"
    chunks = create("sum", **asked, stream=True, parallel_tool_calls=False)
    (call,) = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert call.function.arguments == '{"a": 1}'
    without = create("sum", **asked, tool_choice="none", max_tokens=1)
    assert without.usage.prompt_tokens < reply.usage.prompt_tokens


@pytest.mark.parametrize("model", BUSY_FAMILIES)
def test_a_stream_has_the_reasoning_text_and_calls_that_were_written(create, model):
    chunks = list(create(messages=[QUESTION], model=model, tools=BUSY_TOOLS, stream=True))
    calls = [call.function for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    made = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]
    assert made == [call["function"] for call in BUSY["tool_calls"]]
    assert (joined(chunks, part="reasoning_content"), joined(chunks)) == ("Hm", "So.")


def test_a_reply_has_no_more_calls_than_its_template_could_take_back(create):
    assert len(create("two", model="llama3_1", tools=SHOWN).choices[0].message.tool_calls) == 1


@pytest.mark.parametrize("model", ["qwen3", "gptoss"])
@pytest.mark.parametrize("choice", ["required", named("ask")])
def test_a_required_call_is_made_after_the_reasoning_by_a_model_that_would_not(
    create, model, choice
):
    asked = {"model": model, "tools": STRICT, "max_tokens": 200}
    assert create("chat", **asked).choices[0].message.content == "No."
    reply = create("chat", **asked, tool_choice=choice, n=3, temperature=1, seed=0)
    for own in reply.choices:
        (call,) = own.message.tool_calls
        (tool,) = (t["function"] for t in STRICT if t["function"]["name"] == call.function.name)
        jsonschema.validate(json.loads(call.function.arguments), tool["parameters"])
        assert choice in ("required", named(call.function.name))
        assert (own.message.reasoning_content, own.message.content) == ("Hm", None)
        assert own.finish_reason == "tool_calls"


def test_a_strict_tool_gets_only_arguments_that_fit_its_schema(create):
    def sizes(text, tools, **fields):
        chunks = create(text, model="qwen3_coder", tools=tools, stream=True, **fields)
        calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        return [json.loads(call.function.arguments)["a"] for call in calls]

    assert sizes("wrong" * 20, SHOWN) == ["xl"]
    assert sizes("wrong" * 20, STRICT) in (["s"], ["m"])
    assert sizes("ok", STRICT) == sizes("ok", STRICT, tool_choice="required") == ["m"]
    assert sizes("ok", SHOWN, tool_choice=named("ask")) in ([True], [False])


@pytest.mark.parametrize("limit", [3, 12])
def test_a_required_call_that_does_not_fit_ends_as_cut_off(create, limit):
    reply = create("chat", model="qwen3", tools=STRICT, tool_choice="required", max_tokens=limit)
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert reply.usage.completion_tokens == limit


def test_the_sdks_parsed_tools_are_accepted_and_can_be_sent_back(server):
    asked = {"model": "qwen3", "tools": [openai.pydantic_function_tool(Order)], "temperature": 0}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        chat = client.chat.completions
        message = chat.parse(messages=ASK, tool_choice="required", **asked).choices[0].message
        (call,) = message.tool_calls
        assert isinstance(call.function.parsed_arguments, Order)
        result = {"role": "tool", "content": "ok", "tool_call_id": call.id}
        assert chat.create(messages=[*ASK, message.model_dump(), result], max_tokens=1, **asked).id


def test_an_answer_that_fits_its_format_stays_as_the_model_wrote_it(create):
    for answer_format in (in_format(SIZE), {"type": "json_object"}):
        (choice,) = create("ok", model="qwen3-json", response_format=answer_format).choices
        assert (choice.message.content, choice.finish_reason) == (PRETTY, "stop")


@pytest.mark.parametrize(
    ("model", "text"), [("qwen3", "chat" * 20), ("qwen3", "open" * 40), ("gptoss", "chat" * 20)]
)
def test_any_other_answer_is_sampled_again_after_the_reasoning(create, model, text):
    asked = {"model": f"{model}-json", "response_format": in_format(SIZE), "logprobs": True}
    asked |= {"n": 3, "temperature": 1, "seed": 0, "max_tokens": 60, "top_logprobs": 2}
    chunks = list(create(text, **asked, stream=True))
    for choice in create(text, **asked).choices:
        content = choice.message.content
        assert json.loads(content) in ({"a": "s"}, {"a": "m"}) and choice.finish_reason == "stop"
        assert (choice.message.reasoning_content, joined(chunks, choice.index)) == ("Hm", content)
        spelled = "".join(token.token for token in choice.logprobs.content)
        assert spelled.endswith(content) and "No" not in spelled
        assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}


def test_an_answer_is_given_up_as_soon_as_it_cannot_fit(create):
    """Sampled freely, this model would write half a million tokens first."""
    asked = {"model": "rambling", "max_tokens": 500_000, "response_format": in_format(SIZE)}
    assert create(**asked, timeout=60).choices[0].finish_reason == "stop"
    cut = create(**asked | {"max_tokens": 4}).choices[0]
    assert (cut.message.content, cut.finish_reason) == ('{"a"', "length")


def test_a_format_leaves_calls_alone(create):
    asked = {"model": "qwen3_coder", "tools": STRICT, "response_format": in_format(SIZE)}
    message = create("ok", **asked).choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == (None, '{"a": "m"}')


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The SDK warns of its own message.
def test_the_sdk_parses_answers_into_a_pydantic_model_and_can_send_them_back(server):
    asked = {"model": "qwen3", "response_format": Order, "max_tokens": 80, "seed": 0}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        chat = client.chat.completions
        messages = [choice.message for choice in chat.parse(messages=ASK, n=4, **asked).choices]
        assert {type(message.parsed) for message in messages} == {Order}
        assert len({message.content for message in messages}) > 1
        with chat.stream(messages=[*ASK, messages[0], *ASK], **asked) as stream:
            assert isinstance(stream.get_final_completion().choices[0].message.parsed, Order)


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_calls_a_strict_tool_and_gets_a_typed_result(server, streams):
    agents.set_tracing_disabled(True)
    ordered = []

    @agents.function_tool
    def order(size: Literal["s", "m"]) -> str:
        """Order a coffee."""
        ordered.append(size)
        return "ok"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            agent = agents.Agent(
                "barista",
                instructions="Be brief.",
                model=agents.OpenAIChatCompletionsModel("qwen3", client),
                model_settings=agents.ModelSettings(0, tool_choice="required", max_tokens=100),
                tools=[order],
                output_type=Order,
            )
            if not streams:
                return await agents.Runner.run(agent, "A coffee.")
            result = agents.Runner.run_streamed(agent, "A coffee.")
            assert [event async for event in result.stream_events()]
            return result

    with ThreadPoolExecutor(1) as pool:  # A browser's tests may have left a loop in this thread.
        assert isinstance(pool.submit(asyncio.run, run()).result().final_output, Order)
    assert ordered in (["s"], ["m"])


def image_part(content):
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def test_a_vision_model_reads_the_images_in_the_request(create):
    def first_logprob(seed):
        vision.noise(seed).save(content := io.BytesIO(), "PNG")
        parts = [image_part(content.getvalue()), {"type": "text", "text": "what?"}]
        reply = create(parts, model="seeing", max_tokens=1, logprobs=True)
        return reply.choices[0].logprobs.content[0].logprob

    assert first_logprob(0) == first_logprob(0) != first_logprob(1)
    with pytest.raises(openai.BadRequestError, match="Image 1 must be a PNG"):
        create([image_part(b"no picture")], model="seeing")


def test_an_image_url_is_refused_and_never_fetched(create):
    with socket.create_server(("127.0.0.1", 0)) as own:
        url = f"http://127.0.0.1:{own.getsockname()[1]}/cat.png"
        with pytest.raises(openai.BadRequestError, match="fetches nothing"):
            create([{"type": "image_url", "image_url": {"url": url}}], model="seeing")
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()


@pytest.mark.parametrize(
    ("fields", "param", "reason"),
    [
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "messages", "context of 512"),
        ({"max_tokens": 510}, "max_tokens", "can be 501 at most"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "not both"),
        ({"temperature": 3}, "temperature", "less than or equal to 2"),
        ({"n": 9}, "n", "less than or equal to 8"),
        ({"stop": ""}, "stop[0]", "at least 1"),
        ({"presence_penalty": 0.5}, "presence_penalty", "Use repetition_penalty"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"1": 5}}, "logit_bias", "not supported"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "json_schema"),
        ({"response_format": in_format({"not": {"type": "null"}})}, "response_format", "enforced"),
        ({"web_search_options": {}}, "web_search_options", "not supported"),
        ({"temprature": 1}, "temprature", "Did you mean 'temperature'"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": [TOOL], "tool_choice": "any"}, "tool_choice", "auto, none, required or one"),
        ({"tools": [TOOL], "tool_choice": named("sub")}, "tool_choice", "No tool is named 'sub'"),
        ({"model": "scholar", "tools": [strict({"not": {"type": "null"}})]}, "tools", "enforced"),
        ({"tools": [TOOL]}, "messages", "tools that the template leaves out"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "never reads"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user"}]}, "messages[0]", "no content"),
        ({"messages": [{"role": "user", "content": [image_part(b"")]}]}, "messages", "only text"),
        ({"model": "endless", "messages": ASK * 2}, "messages", "no chat template"),
    ],
)
def test_what_cannot_act_is_refused(create, fields, param, reason):
    for stream in (False, True)[: 1 if "stream_options" in fields else 2]:
        with pytest.raises(openai.BadRequestError, match=reason) as refusal:
            create(stream=stream, extra_body=fields)
        assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_values_that_ask_for_nothing_are_accepted(create):
    idle = {"presence_penalty": 0.0, "logit_bias": {}, "store": False, "stop": None, "audio": None}
    assert create(max_tokens=5, **idle).choices == create(max_tokens=5).choices


def test_template_arguments_reach_the_template(create):
    prompts = [
        create(max_tokens=1, extra_body={"chat_template_kwargs": arguments}).usage.prompt_tokens
        for arguments in ({}, {"bos_token": "abc"})
    ]
    assert prompts[1] == prompts[0] + 2


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"model": "\\ud800"}'])
def test_a_malformed_body_gets_an_error_in_openais_shape(server, body):
    headers = {"content-type": "application/json"}
    response = server.client.post("/v1/chat/completions", content=body, headers=headers)
    assert response.status_code == 400
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_a_client_that_leaves_stops_its_reply(server, create):
    with create(**ENDLESS, stream=True) as stream:
        next(stream), next(stream)
        assert server.client.get("/health").status_code == 200
    with pytest.raises(openai.APITimeoutError):
        create(**ENDLESS, timeout=1)
    assert create(max_tokens=1, timeout=60).usage.completion_tokens == 1


def test_twenty_chats_are_answered_beside_one_that_never_ends(server, create):
    lora = job_servers.SFT | {"model": {"name": "tiny", "lora": {}}, "optimizer": {"lr": 0.05}}
    models = ["tiny", server.finished(lora | {"precision": "fp32"})["id"], "scholar", "tiny"]

    def ask(number):
        reply = create(f"row {number}", model=models[number % 4], max_tokens=5 + number)
        return reply.choices[0].message.content

    expected = [*map(ask, range(20))]
    with ThreadPoolExecutor(20) as pool, create(**ENDLESS, stream=True) as endless_reply:
        assert [*pool.map(ask, range(20))] == expected
        assert next(endless_reply).choices


def test_waiting_requests_are_bounded(create, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_RUNNING", 1)
    monkeypatch.setattr(scheduler, "MAX_WAITING", 2)
    with ThreadPoolExecutor(3) as pool:
        with create(**ENDLESS, stream=True):
            asked = [pool.submit(create, max_tokens=1) for _ in range(3)]
            job_servers.wait_until(lambda: any(future.done() for future in asked))
        (refusal,) = filter(None, (future.exception() for future in asked))
    assert isinstance(refusal, openai.RateLimitError) and refusal.response.headers["retry-after"]


def test_deleting_a_job_ends_the_reply_that_its_model_is_writing(server, create):
    job = server.finished()["id"]
    shutil.rmtree(folder := server.service.model_folder(server.service.get(job)))
    endless(folder)
    with create(**ENDLESS | {"model": job}, stream=True) as stream:
        server.client.delete(f"/api/v1/jobs/{job}").raise_for_status()
        with pytest.raises(openai.APIError, match="has been deleted"):
            list(stream)


def test_a_reply_gets_only_memory_that_jobs_leave(server, create, monkeypatch):
    if (resources := server.service.resources).gpus:
        pytest.skip("chat has a GPU to itself")
    create(max_tokens=1)
    lent = sum(allocation.needs.memory for allocation in resources.allocations)
    assert lent > chat_process().memory_info().rss / 2
    monkeypatch.setattr(resources, "memory", lent)
    with pytest.raises(openai.InternalServerError, match="GiB of memory, which is not free"):
        create(**ENDLESS, n=8)
    assert create(max_tokens=1).usage.completion_tokens == 1


def test_a_reply_that_can_never_fit_holds_up_no_other(server, create, monkeypatch):
    if (resources := server.service.resources).gpus:
        pytest.skip("chat has a GPU to itself")
    with create(**ENDLESS, stream=True):
        monkeypatch.setattr(resources, "memory", sum(a.needs.memory for a in resources.allocations))
        with pytest.raises(openai.InternalServerError, match="which is not free"):
            create(**ENDLESS, n=8, timeout=30)


def test_the_death_of_the_chat_process_fails_one_reply_and_frees_its_memory(server, create):
    with create(**ENDLESS, stream=True) as stream:
        chat_process().kill()
        with pytest.raises(openai.APIError, match="process died"):
            list(stream)
    job_servers.wait_until(lambda: not server.service.resources.allocations)
    assert create(max_tokens=1).usage.completion_tokens == 1


def test_an_idle_process_ends(server, create, monkeypatch):
    create(max_tokens=1)
    monkeypatch.setattr(scheduler, "IDLE_SECONDS", 0)
    job_servers.wait_until(lambda: not server.service.resources.allocations)
    assert chat_process() is None


def test_chat_borrows_a_free_gpu_and_gives_way_to_a_job(server, create, monkeypatch):
    """The GPU is only a name, and each process ends before it has imported torch."""
    resources, job = server.service.resources, ResourceRequest("cuda", 1, 1, 1, 0)
    monkeypatch.setattr(resources, "gpus", ["GPU-test"])
    monkeypatch.setattr(scheduler, "IDLE_SECONDS", 0)
    monkeypatch.setattr(scheduler, "RECALL_SECONDS", 0)
    job_servers.wait_until(lambda: not resources.allocations)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(create, **ENDLESS)
        assert job_servers.wait_until(chat_process).environ()["CUDA_VISIBLE_DEVICES"] == "GPU-test"
        assert resources.reserve(job) is None
        assert "A job needed" in str(first.exception())
        allocation = job_servers.wait_until(lambda: resources.reserve(job))
        second = pool.submit(create, **ENDLESS)
        assert job_servers.wait_until(chat_process).environ()["CUDA_VISIBLE_DEVICES"] == ""
        monkeypatch.setattr(scheduler, "SILENT_SECONDS", 0)
        assert "silent" in str(second.exception())
    allocation.release()


def test_the_server_itself_never_imports_torch():
    check = "import sys, burnish.server.app; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
