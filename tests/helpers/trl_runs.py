"""Rows that TRL and Burnish tokenize alike, and the comparison of their steps."""

import pytest

STEPS, BATCH = 5, 4
# TRL also trains whatever follows a reply's end-of-turn token, so here nothing does.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content }}\n{% endif %}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def turn(role, text):
    return [{"role": role, "content": text}]


PAIRS = [
    {
        "prompt": turn("user", f"row {n * n}"),
        "chosen": turn("assistant", "yes" + " ok" * (n % 4)),
        "rejected": turn("assistant", f"you {n**3}"),
    }
    for n in range(STEPS * BATCH)
]
CHATS = [{"messages": (p["prompt"] + p["chosen"]) * (1 + n % 2)} for n, p in enumerate(PAIRS)]


def assert_same(got, expected):
    assert len(got) == len(expected) == STEPS
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in got] == pytest.approx(
            [line[key] for line in expected], rel=1e-4, abs=1e-6
        )
