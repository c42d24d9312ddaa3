"""The results as Markdown. Any of them may be missing, or hold only an `error`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from statistics import median
from typing import Any

from benchmarks.measurement import Measurement, same_work

Results = Mapping[str, Any]

_NOT_RUN = {"error": "not run"}
_GIB = 2**30
_LONGEST_CELL = 160
_MOST_FAILURES = 20


def render(results: Results) -> str:
    """The targets come last, so that the end of the output shows them."""
    sections = {
        "Tests": _tests(results),
        "Steps": _steps(results),
        "Profile": _profile(results),
        "Memory": _memory(results),
        "Weight sync": _sync(results),
        "Warnings": _warnings(results),
        "Targets": _table(("Work", "Target", "Measured", "Met"), _targets(results)),
    }
    texts = {title: "\n".join(lines) for title, lines in sections.items()}
    parts = [f"## {title}\n\n{text}" for title, text in texts.items() if text]
    return "\n\n".join(["# GPU report", "\n".join(_header(results)), *parts])


def _header(results: Results) -> Iterator[str]:
    setup = results.get("setup", {})
    if "error" in setup:
        yield f"**Nothing could be measured:** {setup['error']}\n"
    if results["size"] == "tiny":
        yield "**This is a rehearsal with tiny models, and its figures mean nothing.**\n"
    yield f"- Device: {setup.get('device', 'unknown')}. The weights are random."
    yield f"- Rows: {results['rows']}."
    versions = (f"{name} {found or 'missing'}" for name, found in results["versions"].items())
    yield f"- Packages: {', '.join(versions)}."
    yield f"- It took {results['seconds']} s." if "seconds" in results else "- It has not ended."


def _tests(results: Results) -> Iterator[str]:
    if not (tests := results.get("tests")):
        return
    counts = Counter(outcome for outcome, _ in tests["outcomes"].values())
    yield (", ".join(f"{n} {outcome}" for outcome, n in counts.items()) or "None ran") + "."
    if "error" in tests:
        yield f"The stage ended early: {tests['error']}"
    if others := [(name, *found) for name, found in tests["outcomes"].items() if found[1]]:
        yield ""
        yield from _table(("Test", "Outcome", "Cause"), others[:_MOST_FAILURES])


def _steps(results: Results) -> Iterator[str]:
    rows = []
    for name in dict.fromkeys([*_trained(results), *results.get("trl", {})]):
        ours = results.get("burnish", {}).get(name, _NOT_RUN)
        rows.append((name, "Burnish", *_step_cells(ours, ours)))
        for settings, theirs in results.get("trl", {}).get(name, {}).items():
            rows.append((name, f"TRL, {settings}", *_step_cells(theirs, ours)))
    titles = "Work", "System", "Step, s", "Range, s", "Tokens", "Peak, GiB", "Burnish's speedup"
    return _table(titles, rows)


def _step_cells(result: Results, ours: Results) -> tuple[str, ...]:
    if "error" in result:
        return f"Left out: {result['error']}", "", "", "", ""
    run, speedup = _measurement(result), ""
    if result is not ours and "error" not in ours:
        ratio = _speedup(ours, result)
        speedup = f"{ratio:.2f}x" if ratio else "Left out: the tokens differ by more than 5%"
    seconds, peak = median(run.seconds[1:]), run.peak_bytes / _GIB
    return f"{seconds:.3g}", run.spread, f"{run.step_tokens:,.0f}", f"{peak:.1f}", speedup


def _profile(results: Results) -> Iterator[str]:
    if not (profile := results.get("profile")):
        return
    if "error" in profile:
        yield f"Left out: {profile['error']}"
        return
    halves = profile["sampling"], profile["learning"]
    rows = [
        ("Time, s", *(f"{half['seconds']:.3g}" for half in halves)),
        ("Kernels launched", *(f"{half['launches']:,}" for half in halves)),
        ("Idle, of that time", *(f"{half['idle']:.0%}" for half in halves)),
    ]
    rows += [
        (kind, *(f"{half['kinds'][kind]:.0%}" for half in halves)) for kind in halves[0]["kinds"]
    ]
    yield "The kinds are shares of the busy time. report.json also names the costliest kernels.\n"
    yield from _table(("A GRPO step", "Sampling", "Learning"), rows)


def _memory(results: Results) -> Iterator[str]:
    keys = "predicted_bytes", "peak_bytes", "tensor_bytes"
    rows = [
        (name, *(f"{run[key] / _GIB:.1f}" for key in keys), f"{_memory_error(run):+.0%}")
        for name, run in _trained(results).items()
        if "error" not in run
    ]
    return _table(("Work", "Predicted, GiB", "Reserved, GiB", "In tensors, GiB", "Error"), rows)


def _sync(results: Results) -> Iterator[str]:
    def cells(run: Results) -> tuple[str, ...]:
        if "seconds" in run:
            return "Passed", *(f"{run[key]:.2g}" for key in ("seconds", "gap", "moved"))
        return (
            f"Failed: {run['error']}" if "error" in run else f"Not run: {run['skipped']}",
            "",
            "",
            "",
        )

    titles = "Route", "Outcome", "A sync, s", "Gap, nats", "An update, nats"
    return _table(titles, ((route, *cells(run)) for route, run in results.get("sync", {}).items()))


def _warnings(results: Results) -> Iterator[str]:
    jobs = [*results.get("burnish", {}).values(), results.get("profile", {})]
    return (f"- {text}" for text in dict.fromkeys(t for j in jobs for t in j.get("warnings", ())))


def _targets(results: Results) -> Iterator[tuple[str, ...]]:
    def row(work: str, target: str, name: str, judge: Any) -> tuple[str, ...]:
        ours = results.get("burnish", {}).get(name, _NOT_RUN)
        measured, is_met = (ours["error"], None) if "error" in ours else judge(ours)
        return work, target, measured, {True: "yes", False: "no", None: "unknown"}[is_met]

    def against_trl(work: str, name: str, least: float) -> tuple[str, ...]:
        trials = results.get("trl", {}).get(name, {}).values()

        def judge(ours: Results) -> tuple[str, bool | None]:
            found = (_speedup(ours, theirs) for theirs in trials if "error" not in theirs)
            if not (ratios := [ratio for ratio in found if ratio]):
                return "TRL was not measured", None
            among = f"{len(ratios)} of {len(trials)} settings"
            return f"{min(ratios):.2f}x its best, from {among}", min(ratios) >= least

        return row(work, f"{least:g}x TRL", name, judge)

    def decoding(ours: Results) -> tuple[str, bool]:
        return f"{1e3 * ours['step_seconds']:.2f} ms", ours["step_seconds"] <= 3.5e-3

    def step(ours: Results) -> tuple[str, bool]:
        return f"{(seconds := median(ours['seconds'][1:])):.2f} s", seconds <= 1.7

    def rate(ours: Results) -> tuple[str, bool]:
        return f"{_rate(ours):,.0f} tokens/s", _rate(ours) >= 14200

    yield row("Qwen2.5-1.5B, a decoding step of 128 rows", "3.5 ms", "decode", decoding)
    yield row("The same, a GRPO step of 16 x 8 x 256 tokens", "1.7 s", "grpo", step)
    yield against_trl("That step", "grpo", 4)
    yield row("Qwen2.5-7B, LoRA SFT on full rows of 4,096", "14,200 tokens/s", "sft-7b", rate)
    yield against_trl("GSM8K SFT with LoRA", "sft", 1.5)
    yield against_trl("GSM8K DPO with LoRA", "dpo", 2)
    errors = [_memory_error(run) for run in _trained(results).values() if "error" not in run]
    measured, met = _NOT_RUN["error"], "unknown"
    if errors:
        measured = f"{min(errors):+.0%} to {max(errors):+.0%} on {len(errors)} of the workloads"
        met = "yes" if max(map(abs, errors)) <= 0.15 else "no"
    yield "Predicted memory", "within 15%", measured, met


def _trained(results: Results) -> dict[str, Results]:
    return {name: run for name, run in results.get("burnish", {}).items() if name != "decode"}


def _measurement(result: Results) -> Measurement:
    return Measurement(result["seconds"], result["tokens"], result["peak_bytes"])


def _rate(result: Results) -> float:
    """Return tokens a second. The median spares either side a step that compiled a new shape."""
    steps = zip(result["tokens"][1:], result["seconds"][1:], strict=True)
    return median(tokens / seconds for tokens, seconds in steps)


def _speedup(ours: Results, theirs: Results) -> float | None:
    is_fair = same_work(_measurement(ours), _measurement(theirs))
    return _rate(ours) / _rate(theirs) if is_fair else None


def _memory_error(run: Results) -> float:
    return run["predicted_bytes"] / run["peak_bytes"] - 1


def _table(titles: tuple[str, ...], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    if rows := list(rows):
        for row in (titles, ["---"] * len(titles), *rows):
            cells = (" ".join(cell.replace("|", "/").split())[:_LONGEST_CELL] for cell in row)
            yield f"| {' | '.join(cells)} |"
