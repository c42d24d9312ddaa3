"""Run as a script by `Sandbox`: one job in, one report out, as JSON.

It forks the program and watches it. In a sandbox it is process 1, which the program cannot
signal, and whose exit ends everything else there. It imports little, since it starts for each run.
"""

import ast
import ctypes
import json
import os
import resource
import select
import signal
import site
import sys
import time
from types import CodeType, ModuleType, SimpleNamespace

Job = SimpleNamespace

_SCRATCH = ("/tmp", "/dev/shm")
_NOBODY, _CLONE_NEWUSER, _PR_SET_DUMPABLE, _CAPABILITY_VERSION = 65534, 0x10000000, 4, 0x20080522
_POLL_SECONDS, _OPEN_FILES, _CHANNEL = 0.02, 256, 3
_READY, _RAISED = b"ready\n", b"\nraised "


def main() -> None:
    job = Job(**json.load(sys.stdin))
    os.dup2(job.lifeline, 0)  # Its own number may be too high for select.
    os.close(job.lifeline)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets only the signals that it handles.
    if job.isolated:
        _libc("prctl", _PR_SET_DUMPABLE, 0)  # Keeps the program out of this process's memory.
        for folder in _SCRATCH:
            os.chmod(folder, 0o1777)
    else:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    token_pipe, pipes = os.pipe(), [os.pipe() for _ in ("output", "errors", "channel")]
    if (program := os.fork()) == 0:
        _be_the_program(job, token_pipe[0], [writer for _, writer in pipes])
        return
    # Made after the fork, so that no variable of the program's process holds it.
    token = os.urandom(16).hex().encode()
    os.write(token_pipe[1], token)
    received = {reader: bytearray() for reader, _ in pipes}
    try:
        result = _watch(job, program, received)
    finally:
        if not job.isolated:
            _end_group(program)
    output, errors, channel = received.values()
    if not channel.startswith(_READY):
        sys.exit(errors.decode(errors="replace") or "the program did not start")
    ending = result if isinstance(result, str) else _ending(job, result, bytes(channel), token)
    json.dump({"ending": ending, "output": output.decode(errors="replace")}, sys.stdout)


def _watch(job: Job, program: int, received: dict[int, bytearray]) -> int | str:
    """The program's exit status, or the limit that it broke."""
    start = weighed = time.monotonic()
    status, busy = None, True
    while status is None or busy:
        if status is None and (ended := os.waitpid(program, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1])
        # Most programs are short, so it looks often at first.
        pause = min(_POLL_SECONDS, (time.monotonic() - start) / 8) if status is None else 0
        ready = select.select([0, *received], [], [], pause)[0]
        if 0 in ready:
            sys.exit("it was interrupted")
        for reader in ready:
            received[reader] += os.read(reader, 2**16)
        busy, now = bool(ready), time.monotonic()
        if sum(map(len, received.values())) > job.output + 2**8:  # The channel has its share.
            return "output limit"
        if now - start > job.clock:
            return "time limit"
        if job.isolated and now - weighed > _POLL_SECONDS:
            weighed = now
            if _memory_in_use() > job.memory:
                return "memory limit"
    return status


def _memory_in_use() -> int:
    """By all the program's processes and files together. The kernel limits only each one."""
    disks = map(os.statvfs, _SCRATCH)
    total = sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
    for process in (name for name in os.listdir("/proc") if name.isdigit() and name != "1"):
        try:
            with open(f"/proc/{process}/statm") as sizes:
                total += int(sizes.read().split()[1]) * resource.getpagesize()
        except OSError:  # It has just ended.
            continue
    return total


def _ending(job: Job, status: int, channel: bytes, token: bytes) -> str:
    if status == 0 and (token in channel or not job.tests):
        return "passed"
    if status in (-signal.SIGXCPU, -signal.SIGKILL):
        return "time limit"
    if _RAISED in channel:
        name = channel.rpartition(_RAISED)[2][:60].decode(errors="replace")
        return "memory limit" if name == "MemoryError" else f"raised {name}"
    return f"exit status {status}" if status else "exited before the tests ended"


def _end_group(program: int) -> None:
    try:  # noqa: SIM105
        os.killpg(program, signal.SIGKILL)
    except OSError:
        pass


def _be_the_program(job: Job, token_reader: int, writers: list[int]) -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with open("stdin", "w", errors="replace") as file:
        file.write(job.stdin)
    stdin, token_copy = os.open("stdin", os.O_RDONLY), os.dup(token_reader)
    for number, opened in enumerate([stdin, *writers, token_copy]):
        os.dup2(opened, number)
    os.closerange(_CHANNEL + 2, _OPEN_FILES)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    tests = _with_plain_results(job.tests)
    _confine(job)
    os.write(_CHANNEL, _READY)
    write, leave = os.write, os._exit  # The program may replace the module's own.
    try:
        # While the program runs, the token is only on the interpreter's stack, out of its sight.
        write(_CHANNEL, (os.read(_CHANNEL + 1, 64), _run(job, tests))[0])
    except Exception as error:
        write(_CHANNEL, _RAISED + type(error).__name__.encode())
        leave(1)
    if job.tests:  # Threads that the solution left running do not matter now.
        leave(0)


def _confine(job: Job) -> None:
    if job.isolated and os.getuid() == 0:
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
        # Processes are counted for each user namespace, so sandboxes do not share one allowance.
        _libc("unshare", _CLONE_NEWUSER)
        _libc("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)())
    elif job.isolated:
        job.processes += 1  # This user's warden counts too.
    _limit(resource.RLIMIT_CPU, job.seconds, grace=1)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_FSIZE, job.memory)
    _limit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    if sys.platform == "linux":
        _limit(resource.RLIMIT_AS, job.memory)
    if job.isolated:
        _limit(resource.RLIMIT_NPROC, job.processes)


def _limit(kind: int, most: int, grace: int = 0) -> None:
    ceiling = resource.getrlimit(kind)[1]
    ceiling = most + grace if ceiling == resource.RLIM_INFINITY else ceiling
    resource.setrlimit(kind, (min(most, ceiling), min(most + grace, ceiling)))


def _libc(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")


def _run(job: Job, tests: CodeType) -> object:
    sys.path += job.packages
    site.setquit()
    # Code under `if __name__ == "__main__"` is a script's whole work, and a function's demo.
    module = ModuleType("solution" if job.tests else "__main__")
    sys.modules[module.__name__], run, plain = module, exec, _plain
    for source in job.sources:
        run(compile(source, "solution.py", "exec"), vars(module))
    vars(module).update(__name__="__main__", __plain__=plain)
    return run(tests, vars(module))


def _with_plain_results(tests: str) -> CodeType:
    """The tests, with the result of each call that they compare passed through `_plain`."""

    def guarded(side: ast.expr) -> ast.expr:
        is_call = isinstance(side, ast.Call)
        return ast.Call(ast.Name("__plain__", ast.Load()), [side], []) if is_call else side

    tree = ast.parse(tests)
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Compare)]:
        node.left, node.comparators = guarded(node.left), [*map(guarded, node.comparators)]
    return compile(ast.fix_missing_locations(tree), "tests.py", "exec")


def _plain(result: object) -> object:
    """Policies learn to return an object that equals everything."""
    try:
        equals_anything = (result == object()) is True
    except Exception:  # An honest `__eq__` may expect its own kind.
        return result
    assert not equals_anything
    return result


if __name__ == "__main__":
    main()
