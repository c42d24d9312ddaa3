"""What training a 30-turn episode costs beside one sequence: python -m benchmarks.long_episode

The replies are scripted, and go through the recorder that keeps an agent's calls.
"""

import asyncio
import json
import time
from importlib.metadata import distribution
from statistics import median

import burnish
from benchmarks.workloads import MODEL
from burnish.batch import TokenSequence
from burnish.data import Prompt
from burnish.rollouts.recorder import EpisodeLimits, EpisodeRecorder
from burnish.sampling import Response, SamplingParams

TURNS, REPEATS, MAX_LENGTH = 30, 3, 4096
_TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
# Each template, and how it writes a reply with a call. Qwen3's replies have reasoning.
_TEMPLATES = {
    "chatml": ("chatml", "<tool_call>{call}</tool_call>"),
    "Qwen3": (
        str(distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")),
        "<think>\nPage {page} is next.\n</think>\n\n<tool_call>\n{call}\n</tool_call>",
    ),
}


async def record(trainer: burnish.Trainer, reply_format: str) -> burnish.Episode:
    """Play a tool loop whose client, like OpenAI's, sends replies back without their reasoning."""
    encoder, limits = trainer.encoder, EpisodeLimits(TURNS, MAX_LENGTH, False, MAX_LENGTH)
    params = SamplingParams(MAX_LENGTH, frozenset([encoder.tokenizer.eos_token_id]))
    recorder = EpisodeRecorder(encoder, Prompt("", (), "", {}, ""), 0, params, limits, None)
    chat = [{"role": "user", "content": "Read the whole report."}]
    for page in range(TURNS):
        prompt = recorder.chat_prompt(chat, _TOOLS)
        call = json.dumps({"name": "read", "arguments": {"page": page}})
        text = reply_format.format(page=page, call=call) + encoder.tokenizer.eos_token
        tokens = encoder.tokenizer.encode(text, add_special_tokens=False)
        response = Response.of(tokens, [0.0] * len(tokens), params, 0)
        recorder.record(prompt, response, reply := recorder.parse(prompt, response))
        sent = {key: value for key, value in reply.message.items() if key != "thinking"}
        result = {"role": "tool", "tool_call_id": sent["tool_calls"][0]["id"]}
        chat = [*chat, sent, result | {"content": f"Page {page} goes on overleaf."}]
    return recorder.trajectory().episode()


def compare(name: str, template: str, reply_format: str) -> None:
    with burnish.Trainer(MODEL, chat_template=template, max_length=MAX_LENGTH) as trainer:
        recorded = asyncio.run(record(trainer, reply_format))
        # The last call's tokens, with as many targets as the whole episode has.
        tokens, targets = recorded.sequences[-1].tokens, recorded.target_count
        trained = (False,) * (len(tokens) - targets) + (True,) * targets
        plain = burnish.Episode.from_sequences([TokenSequence(tokens, trained)])

        def seconds(records: bool) -> float:
            start = time.perf_counter()
            episode = asyncio.run(record(trainer, reply_format)) if records else plain
            trainer.forward_backward([episode.with_values(weight=1.0)])
            return time.perf_counter() - start

        seconds(False)
        pairs = [(seconds(True), seconds(False)) for _ in range(REPEATS)]
    ours, alone = map(median, zip(*pairs, strict=True))
    print(
        f"{name}: {TURNS} turns of {len(tokens)} tokens in all, recorded as "
        f"{len(recorded.sequences)} sequence(s), take {ours:.2f} s. One sequence of that length "
        f"takes {alone:.2f} s, a ratio of {ours / alone:.2f}."
    )


if __name__ == "__main__":
    for name, written in _TEMPLATES.items():
        compare(name, *written)
