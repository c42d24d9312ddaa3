"""Real clients, unmodified, train real models through the endpoint."""

import json
from pathlib import Path
from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pytest
import safetensors.torch

import burnish
from tests.helpers import tiny
from tests.helpers.endpoints import CALL, ORDER, tool
from tests.helpers.engine_runs import on
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.parrot_model import save_parrot
from tests.helpers.scripted_models import tokenizer_of
from tests.helpers.training import lines

EPISODES = 2 * 4
FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER, "strict": True}}


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """It writes random bytes, so only a constraint makes it call a tool."""
    folder, tokenizer = tmp_path_factory.mktemp("untrained"), tokenizer_of("qwen3")
    ids = {"eos_token_id": tokenizer.convert_tokens_to_ids("<|im_end|>"), "pad_token_id": None}
    tiny.save_model(folder, vocab_size=len(tokenizer), max_position_embeddings=2048, **ids)
    tokenizer.save_pretrained(folder)
    return str(folder)


def train(model, agent, *overrides):
    recipe = {
        "model": {"name": model},
        "method": {"name": "grpo", "group_size": 4},
        "data": {"train": [{"prompt": f"row {number}"} for number in range(2)]},
        "agent": {"run": agent, "max_calls": 2},
        "sampling": {"max_new_tokens": 80},
        "train": {"steps": 2, "batch_size": 1},
        "optimizer": {"lr": 1e-3},
        "device": "cpu",
        "precision": "fp32",
        "output": "run",
    }
    burnish.train(recipe, overrides)
    metrics = [line for line in lines("run/metrics.jsonl") if "reward" in line]
    assert len(metrics) == 2 and not any(line.get("agent_failures") for line in metrics)
    return metrics


def assert_learned_exactly(model, metrics):
    assert all(line["sampler_gap"] < 1e-4 and line["grad_norm"] > 0 for line in metrics)
    files = (Path(folder, "model.safetensors") for folder in (model, "run/model"))
    before, after = map(safetensors.torch.load_file, files)
    assert not any(before[name].equal(after[name]) for name in before)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def openai_agent(orders):
    def solve(row, base_url, api_key):
        chat = [{"role": "user", "content": row["prompt"]}]
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            asked = {"model": "gpt-5", "messages": chat, "tools": [tool()], "temperature": 0}
            named = {"type": "function", "function": {"name": "order"}}
            message = client.chat.completions.create(**asked, tool_choice=named).choices[0].message
            (call,) = message.tool_calls
            orders.append(json.loads(call.function.arguments)["size"])
            chat += [message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
            chunks = client.chat.completions.create(**asked, stream=True, max_tokens=8)
            return score("".join(chunk.choices[0].delta.content or "" for chunk in chunks))

    return solve


def anthropic_agent(orders):
    async def solve(row, base_url, api_key):
        chat = [{"role": "user", "content": row["prompt"]}]
        tools = [{"name": "order", "description": "Orders.", "input_schema": ORDER}]
        asked = {"model": "claude", "messages": chat, "tools": tools}
        async with anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key) as client:
            named = {"type": "tool", "name": "order"}
            (use,) = (
                await client.messages.create(**asked, max_tokens=999, tool_choice=named)
            ).content
            orders.append(use.input["size"])
            result = {"type": "tool_result", "tool_use_id": use.id, "content": "ok"}
            chat += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
            return score((await client.messages.create(**asked, max_tokens=8)).content[0].text)

    return solve


class Receipt(pydantic.BaseModel):
    note: str = pydantic.Field(max_length=4)


def agents_sdk_agent(orders, use_responses=True, **settings):
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def order(size: Literal["small", "medium"]) -> str:
        """Order a coffee."""
        orders.append(size)
        return "ok"

    async def solve(row, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=use_responses)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            model_settings = agents.ModelSettings(tool_choice="order")
            defaults = {"tools": [order], "model_settings": model_settings, "output_type": Receipt}
            agent = agents.Agent("barista", instructions="Be brief.", **defaults | settings)
            if use_responses:
                result = agents.Runner.run_streamed(agent, row["prompt"], run_config=config)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, row["prompt"], run_config=config)
            return score(str(result.final_output))

    return solve


def agents_sdk_agent_on_chat(orders):
    return agents_sdk_agent(orders, use_responses=False)


def score(text):
    return sum(text.encode()) % 97 / 97


@pytest.mark.parametrize(
    "agent", [openai_agent, anthropic_agent, agents_sdk_agent, agents_sdk_agent_on_chat]
)
def test_a_client_calls_its_tool_and_is_trained(untrained, agent):
    metrics = train(untrained, agent(orders := []))
    assert len(orders) == EPISODES and {*orders} <= {"small", "medium"}
    assert {(line["turns"], line["tool_calls"]) for line in metrics} == {(2, 1)}
    assert_learned_exactly(untrained, metrics)


def test_the_agents_sdk_runs_a_call_that_the_model_chose_by_itself(tmp_path):
    parrot = save_parrot(tmp_path / "parrot", CALL % "small")
    free = {"model_settings": agents.ModelSettings(), "tool_use_behavior": "stop_on_first_tool"}
    metrics = train(parrot, agents_sdk_agent(orders := [], **free))
    assert orders == ["small"] * EPISODES and {line["tokens"] for line in metrics} == {2 * 4}


def choose_a_size(row, base_url, api_key):
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        chat = [{"role": "user", "content": "Which size?"}]
        reply = client.chat.completions.create(model="m", messages=chat, response_format=FORMAT)
    return float(json.loads(reply.choices[0].message.content)["size"] == "medium")


def test_the_choice_that_a_format_leaves_is_learned(untrained):
    settings = ["method.group_size=12", "sampling={temperature: 2, max_new_tokens: 24}"]
    first, second = train(untrained, choose_a_size, *settings, "optimizer.lr=0.01")
    assert 0 < first["reward"] < 0.7 < second["reward"] and first["sampler_gap"] < 1e-4


def test_a_tokenizer_of_characters_is_held_to_a_format_too(tmp_path):
    train(save_parrot(tmp_path / "parrot", "No."), choose_a_size)
    sizes = {json.loads(sample["response"])["size"] for sample in lines("run/samples.jsonl")}
    assert sizes == {"small", "medium"}


def test_replies_that_are_forced_from_end_to_end_teach_nothing(untrained):
    def solve(row, base_url, api_key):
        fixed = FORMAT | {"json_schema": {"name": "one", "schema": {"const": "yes"}}}
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            chat = [{"role": "user", "content": row["prompt"]}]
            reply = client.chat.completions.create(model="m", messages=chat, response_format=fixed)
        assert reply.choices[0].message.content == '"yes"'
        return score(api_key)

    metrics = train(untrained, solve, "sampling.max_new_tokens=8")
    assert not any(line.get("grad_norm") for line in metrics)
    assert all(line["forced_episodes"] for line in metrics)


def test_constraints_are_exact_with_vllm_which_may_renormalize_its_logprobs(untrained):
    with StandInEngine("vllm", untrained) as vllm:
        vllm.tempered, vllm.context = True, 2048
        metrics = train(
            untrained, openai_agent(orders := []), *on(vllm), "sampling.temperature=0.7"
        )
    assert len(orders) == EPISODES
    assert_learned_exactly(untrained, metrics)


@pytest.mark.slow
def test_constraints_are_exact_with_several_processes(untrained):
    metrics = train(untrained, openai_agent([]), "parallel.processes=2")
    assert {(line["turns"], line["tool_calls"]) for line in metrics} == {(2, 1)}
    assert_learned_exactly(untrained, metrics)
