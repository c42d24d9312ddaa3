"""Made-up records of an agent's run, and a browser to look at them in."""

import random
import shutil
from contextlib import contextmanager

import pytest

from burnish.storage.samples import without_repeats

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
SYSTEM = {"role": "system", "content": "Answer questions from the database, with the tool query."}


@contextmanager
def chromium(timeout):
    from playwright.sync_api import expect, sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=timeout)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET, timeout=timeout)


def exchange(sql, result, thinking="The orders table should have it.", id="a"):
    call = {"id": id, "type": "function", "function": {"name": "query", "arguments": {"sql": sql}}}
    return [
        {"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": result},
    ]


def agent_records(steps, groups=2, size=4):
    """Episodes that all went well. Their `tokens` differ, and so tell them apart."""
    draw, records = random.Random(0), []
    for step in range(1, steps + 1):
        for group in range(groups):
            asked = f"How many orders has customer {step * groups + group} placed?"
            for _ in range(size):
                parts = {"correct": float(draw.random() < 0.5), "brevity": round(draw.random(), 2)}
                said = {
                    "role": "assistant",
                    "content": "7" if parts["correct"] else "I cannot say.",
                }
                record = {
                    "step": step,
                    "group": group,
                    "prompt": asked,
                    "answer": "7",
                    "opening": [SYSTEM, {"role": "user", "content": asked}],
                    "response": said["content"],
                    "messages": [*exchange("SELECT COUNT(*) FROM orders", "[[7]]"), said],
                    "reward": sum(parts.values()),
                    "rewards": parts,
                    "length_penalty": 0.0,
                    "advantage": 0.5,
                    "tokens": len(records) + 2,
                    "stop_reason": "stop",
                }
                records.append(record)
    return records


def fail(record, reason):
    del record["rewards"]
    record |= {"reward": None, "stop_reason": "failure", "failure": reason, "advantage": 0.0}


def as_written(records):
    return list(without_repeats(records))
