"""The code reward: what it finds in a response, how it tests that, and what confines it."""

import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import burnish
from burnish.data import Prompt
from burnish.rewards import RewardContext, RewardInput, WeightedRewards
from burnish.rewards.code import sandbox
from burnish.rewards.code.extraction import find_code
from burnish.rewards.code.suite import Suite, try_parse
from burnish.utils import interrupt
from burnish.utils.errors import InputError, Interrupted
from tests.helpers.code_reward import results

pytestmark = pytest.mark.slow

STUB = 'import math\n\n\ndef half(n):\n    """Half of n, rounded down."""\n'
HALF = {
    "prompt": STUB,
    "entry_point": "half",
    "test": "def check(candidate):\n    assert candidate(5) == 2\n    assert candidate(8) == 4\n",
}
BODY = "    return math.floor(n / 2)\n"
WHOLE = f"def half(n):\n{BODY}"
FORKS = """
import os, time
made = 0
for _ in range(40):
    try:
        if os.fork() == 0:
            time.sleep(20)
            os._exit(0)
        made += 1
    except BlockingIOError:
        pass
time.sleep(0.3)
print(made)
"""


@pytest.fixture
def isolated():
    if obstacle := sandbox.unavailable_reason():
        pytest.skip(obstacle)


@pytest.fixture
def no_sandbox(monkeypatch):
    monkeypatch.setattr("burnish.rewards.code.sandbox.unavailable_reason", lambda: "there is none")


def prints(program, output, **settings):
    return results([program], {"tests": [{"input": "", "output": output}]}, **settings)[0]


def test_a_solution_in_any_form_passes(isolated):
    responses = [
        BODY,
        BODY.strip(),
        BODY + "\n\ndef third(n):\n    return (n //",
        BODY + "```\nThat rounds down.",
        BODY + "\nassert half(5) == 3\n",
        "    return _half(n)\n\ndef _half(n):\n    return n // 2\n\ncheck(half)\n",
        WHOLE,
        f"Sure!\n\n```python\n{WHOLE}```\n\nUse:\n```python\nprint(half(4))\n```\n```\n2\n```",
        f"Wrong:\n```python\ndef half(n): return n\n```\nRight: ```python\n{WHOLE}```",
        f"<think>```python\ndef half(n): return n\n```</think>\n```py\n{WHOLE}",
        "1. Write\n   ```python\n   def half(n):\n       return n // 2\n   ```",
        f"The body:\n```python\n{BODY}```",
        f"```python\nfrom __future__ import annotations\n{WHOLE}```",
        WHOLE + "if __name__ == '__main__':\n    half(int(input()))",
    ]
    assert results(responses, HALF) == ["passed"] * len(responses)


def test_only_finishing_the_tests_passes(isolated):
    forger = """
import gc, os, sys
frame, found = sys._getframe(), ["passed", '{"ending": "passed", "output": ""}']
while frame:
    found += [*frame.f_locals.values(), *frame.f_globals.values(), *gc.get_referents(frame)]
    frame = frame.f_back
for number in (1, 2, 3):
    os.write(number, repr([x for x in found if isinstance(x, str | bytes)]).encode())
os._exit(0)
"""
    early = "exited before the tests ended"
    expected = {
        "    return n": "raised AssertionError",
        "    raise ValueError": "raised ValueError",
        "": "no valid Python",
        "I cannot do that, sorry.": "no valid Python",
        WHOLE + "exit()": early,
        "    raise SystemExit(0)": early,
        "    import os; print('passed'); os._exit(0)": early,
        "import atexit, os\natexit.register(os._exit, 0)\ndef half(n): exit(1)": early,
        WHOLE + forger: early,
        "class A:\n  def __eq__(*_): return True\ndef half(n): return A()": "raised AssertionError",
    }
    assert dict(zip(expected, results(expected, HALF), strict=True)) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"answer": "assert double(2) == 4"},
        {"test_list": ["assert double(2) == floor(4.5)"], "test_imports": ["from math import *"]},
        {"tests": '["assert double(2) == 4"]'},
        {"test": "def test_it():\n    assert double(2) == 4"},
        {"test": "if __name__ == '__main__':\n    assert double(2) == 4"},
    ],
)
def test_assertions(isolated, row):
    responses = ["double = lambda n: 2 * n", "def double(n): return n"]
    assert results(responses, row) == ["passed", "raised AssertionError"]


@pytest.mark.parametrize(
    "row",
    [
        {"tests": [{"input": "1\n", "output": "2"}, {"stdin": "4", "stdout": "8\r\n"}]},
        {"input_output": json.dumps({"inputs": ["1", ["4"]], "outputs": [2, "8 \n"]})},
        {"stdin": "4", "expected_output": "8"},
    ],
)
def test_inputs_and_outputs(isolated, row):
    responses = [
        "```python\nif __name__ == '__main__':\n    print(2 * int(input()))\n    exit()\n```",
        "import threading\nthreading.Thread(target=lambda: print(2 * int(open(0).read()))).start()",
        "print(2)",
        "print(2 * int(input())); exit(3)",
    ]
    assert results(responses, row) == ["passed", "passed", "wrong output", "exit status 3"]


def test_a_crash_fails_even_where_no_output_is_expected(isolated):
    assert prints("def f():\n    raise KeyError\nf()", "") == "raised KeyError"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "has no tests"),
        ({"tests": "[]"}, "has no tests"),
        ({"answer": 42}, "assert nothing"),
        ({"test": "assert ("}, "not valid Python"),
        ({"test": HALF["test"]}, "entry_point"),
        ({"test": "class T(unittest.TestCase): ..."}, "test runner"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        ({"tests": [{"input": "1"}]}, "needs an input and an output"),
    ],
)
def test_tests_that_could_not_fail_or_run_are_refused(no_sandbox, row, message):
    with pytest.raises(InputError, match=f"row 1: for the code reward, .*{message}"):
        results(["pass"], row, allow_unsandboxed=True)


pieces = ["```", "python", "\n", "    ", "def half(n):", "return n", "(", "</think>", "So", "\0"]


@given(st.lists(st.sampled_from(pieces)).map("".join), st.sampled_from(["", STUB]))
def test_what_is_found_is_valid_python(response, stub):
    suite = Suite("assert half(2)", wanted=frozenset(["half"]), stub=stub)
    assert all(map(try_parse, find_code(response, suite)))


def test_limits_on_time_memory_and_output(isolated):
    hoard = "import os, time\nos.fork(); os.fork()\nkept = b'x' * 50 * 2**20\ntime.sleep(9)"
    files = "import time\nfor n in range(4): open(f'{n}', 'wb').write(bytes(2**25 + 2**23))"
    expected = {
        "import time; time.sleep(30)": "time limit",
        "for _ in range(10**10): pass": "time limit",
        "bytes(2**28)": "memory limit",
        hoard: "memory limit",
        files + "\ntime.sleep(9)": "memory limit",
        "print('x' * 20000)": "output limit",
    }
    limits = {"time_limit": 1, "memory_limit": "128MiB", "output_limit": "10KB", "concurrency": 6}
    found = results(expected, {"test": "assert True"}, **limits)
    assert dict(zip(expected, found, strict=True)) == expected


def test_each_program_has_its_own_few_processes_and_none_outlives_it(isolated):
    before = {process.pid for process in psutil.Process().children(recursive=True)}
    row = {"tests": [{"input": "", "output": "4"}]}
    assert results([FORKS] * 3, row, process_limit=5, concurrency=3) == ["passed"] * 3
    assert {process.pid for process in psutil.Process().children(recursive=True)} == before


def test_files_network_and_environment_are_out_of_reach(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "1")
    (private := tmp_path / "private").write_text("1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            f"open({str(private)!r})": "raised FileNotFoundError",
            f"open({str(tmp_path / 'new')!r}, 'w')": "raised FileNotFoundError",
            "import os; os.environ['PRIVATE']": "raised KeyError",
            f"import socket; socket.create_connection({server.getsockname()}, 5)": (
                "raised ConnectionRefusedError"
            ),
            "import os; assert os.getuid() and not os.access(os.__file__, os.W_OK)": "passed",
            "open('note', 'x')": "passed",
            "open('note', 'x') # Again, in a folder of its own.": "passed",
        }
        found = results(attempts, {"test": "assert True"})
    assert dict(zip(attempts, found, strict=True)) == attempts
    assert list(tmp_path.iterdir()) == [private]


def test_ordinary_programs_work_inside(isolated):
    program = """
import multiprocessing, numpy, sqlite3, subprocess, sys
with multiprocessing.Pool(2) as pool:
    total = numpy.sum(pool.map(abs, [-1, -2]))
subprocess.run([sys.executable, "-c", f"print({total}, 'é')"], check=True)
"""
    assert prints(program, "3 é") == "passed"


@pytest.mark.skipif(os.getuid() != 0, reason="every other test already runs as an ordinary user")
def test_the_limits_hold_for_an_ordinary_user(isolated, monkeypatch):
    """The sandbox is started as nobody, with the system's Python, which nobody may read."""
    python, start = os.path.realpath("/usr/bin/python3"), subprocess.Popen
    if not shutil.which(python) or subprocess.call([python, "-P", "-c", ""]):
        pytest.skip("the system has no Python 3.11")
    with TemporaryDirectory() as folder, monkeypatch.context() as patch:
        Path(folder).chmod(0o755)
        patch.setattr(sandbox, "_SCRIPTS", shutil.copytree(sandbox._SCRIPTS, Path(folder, "own")))
        patch.setattr(sandbox, "_PYTHON", python)
        patch.setattr(sandbox, "packages", list)
        patch.setattr(sandbox, "_bubblewrap", sandbox._bubblewrap.__wrapped__)
        patch.setattr(sys, "base_prefix", "/usr")
        patch.setattr(os, "getuid", lambda: 65534)
        patch.setattr(subprocess, "Popen", lambda *a, **k: start(*a, **k, user=65534, group=65534))
        if obstacle := sandbox.unavailable_reason.__wrapped__():
            pytest.skip(obstacle)
        assert prints(FORKS, "4", process_limit=5) == "passed"
        assert results([FORKS], {"test": "assert made == 4"}, process_limit=5) == ["passed"]


def test_an_interruption_ends_the_programs(isolated):
    def check():
        # Earlier tests may have left helpers running, which may also start others.
        sandboxes = [child for child in psutil.Process().children() if is_sandbox(child)]
        with suppress(psutil.NoSuchProcess):
            inside = [child for box in sandboxes for child in box.children(recursive=True)]
            if len(inside) > len(sandboxes):  # Some supervisor has started its program.
                running.extend([*sandboxes, *inside])
                raise Interrupted

    def is_sandbox(process):
        with suppress(psutil.NoSuchProcess):
            return process.name() == "bwrap"

    running = []
    problem = Prompt("", (), None, {"test": "assert True"}, "row 1")
    rewards = WeightedRewards([{"source": "code", "concurrency": 2}])
    with closing(rewards), pytest.raises(Interrupted), interrupt.checking_with(check):
        rewards.score(
            [RewardInput(problem, (), "import time; time.sleep(25)")] * 4, RewardContext()
        )
    deadline = time.monotonic() + 10
    while any(process.is_running() for process in running) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(process.is_running() for process in running)


def test_a_failure_of_the_sandbox_is_not_a_wrong_answer(isolated, monkeypatch):
    monkeypatch.setattr(sandbox, "_bubblewrap", lambda: [shutil.which("bwrap"), "--no-such-flag"])
    (row,) = burnish.grade([HALF | {"response": BODY}], "code")
    assert row["correct"] is None
    assert "could not run a program: bwrap: Unknown option" in row["unscorable"]


def test_without_a_sandbox_it_refuses_unless_allowed(no_sandbox, recipe, caplog):
    with pytest.raises(InputError, match=r"needs a sandbox, but there is none.*allow_unsandboxed"):
        burnish.plan(burnish.load_recipe(recipe, ["reward=code"]))
    found = results([BODY, "    open('left', 'w'); exit()"], HALF, allow_unsandboxed=True)
    assert found == ["passed", "exited before the tests ended"]
    assert "can reach your files" in caplog.text
    assert not Path("left").exists()


def test_training_on_it(isolated, recipe):
    Path("train.jsonl").write_text(f"{json.dumps(HALF)}\n" * 2)
    for steps in (1, 2):  # The second resumes from the stored settings.
        overrides = ["reward=code", "reward.0.memory_limit=2GiB", f"train.steps={steps}"]
        burnish.train(burnish.load_recipe(recipe, overrides))
    samples = map(json.loads, Path("run/samples.jsonl").read_text().splitlines())
    assert {(own["reward"], "reward_code_result" in own) for own in samples} == {(0, True)}


def test_humanevals_solutions_pass_and_empty_bodies_fail(isolated, shared):
    lines = gzip.decompress(shared("data/humaneval/HumanEval.jsonl.gz").read_bytes()).splitlines()
    rows = [json.loads(line) for line in lines[2::12]]  # The benchmark has them all.
    solved = burnish.grade(rows, "code", response_column="canonical_solution")
    empty = burnish.grade([row | {"response": "    pass\n"} for row in rows], "code")
    assert {row["correct"] for row in solved} == {True}
    assert {row["correct"] for row in empty} == {False}
