"""A plan, as data and as text."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from burnish.config.methods import METHODS
from burnish.config.serialization import dump_yaml
from burnish.utils.console import escape_control, format_gib, pluralize

_GREEN, _PLAIN = "\x1b[1;32m", "\x1b[0m"
_LONGEST_PIECE = 1200
_SAVINGS = ("gradient_checkpointing", "tiled_feed_forward", "offload_activations")
_RECIPE_ON_REQUEST = "--show-recipe prints every setting, with the automatic choices filled in."


@dataclass(frozen=True)
class PlanReport:
    overview: str
    recipe: dict[str, Any]
    """With every default filled in."""
    steps: int
    data: dict[str, dict[str, Any]]
    """For train, eval and test: counts of rows and tokens, and of what happened to rows."""
    warnings: list[str]
    samples: list[list[dict[str, Any]]]
    """The first rows' sequences, each in pieces of text that are trained or not."""
    peak_bytes: int
    """The most memory that each process is predicted to hold on its device."""
    memory: dict[str, int]
    """Its parts. Of activations, cache and loading, only the largest counts, and host does not."""
    limit_bytes: int
    fits: bool
    advice: list[str]
    """If it does not fit: by how much, and changes that together make it fit."""
    disk_bytes: int
    """The most that checkpoints and the result take."""
    rewards: list[str] = field(default_factory=list)
    """A line for each, with what a function or a server made of a trial response."""
    episode: list[str] = field(default_factory=list)
    """With an environment or an agent, how one episode went. It is the first of `samples`."""
    traffic_bytes: int = 0
    """With several processes: the most that one is predicted to send while it learns, each step."""
    fast_paths: list[str] = field(default_factory=list)
    """A line for each that the model is expected to take, or the reason that it takes none."""
    target: str | None = None
    """The GPUs that it is for, such as 8 x H100, if not this machine's."""
    step_seconds: float | None = None
    """An estimate from arithmetic, if the device's speed is known."""
    seconds: float | None = None
    """The same for all steps and their held-out evaluations."""
    step_parts: dict[str, float] = field(default_factory=dict)
    """A step's seconds of sampling, compute, communication, weight_sync and offloading."""
    network_bytes: int = 0
    """The part of `traffic_bytes` that leaves the node."""
    choices: dict[str, Any] = field(default_factory=dict)
    """The layout and the sizes that were `auto`, by their keys."""
    needed_settings: dict[str, Any] = field(default_factory=dict)
    """What `train` must be given on the target, to do as planned."""
    engine_memory: dict[str, int] = field(default_factory=dict)
    """What each GPU of an inference server holds while it is awake."""
    host_memory: dict[str, int] = field(default_factory=dict)
    """What the first node keeps in CPU memory, apart from `memory`."""

    def summary(self, color: bool = False, ascii_only: bool = False, recipe: bool = False) -> str:
        """Return the plan as text, which with `recipe` ends with every setting."""
        left, right = ("[[", "]]") if ascii_only else ("⟦", "⟧")
        marks = (_GREEN + left, right + _PLAIN) if color else (left, right)

        def text(lines: Iterable[str]) -> str:
            return escape_control("\n".join(lines))

        sections = {
            "Warnings": text(self.warnings),
            "Data": text(self._data()),
            f"Sample rows, with what is trained in {left} {right}": "\n\n".join(
                self._samples(marks)
            ),
            "Episode": text(self.episode),
            "Rewards": text(self.rewards),
            "Layout": text(self._layout()),
            "Memory": text(self._memory()),
            "Time of a step": text(self._time()),
            "Fast paths": text(self.fast_paths),
            "Recipe": text([dump_yaml(self.recipe).rstrip() if recipe else _RECIPE_ON_REQUEST]),
        }
        parts = [f"# {title}\n\n{body}" for title, body in sections.items() if body]
        return "\n\n".join([text(self._lead()), *parts])

    def _lead(self) -> Iterator[str]:
        yield self.overview
        processes = self.recipe["parallel"]["processes"]
        if self.fits:
            peak, limit = format_gib(self.peak_bytes), format_gib(self.limit_bytes)
            # A target's CPU memory is taken to be enough, so a large need must not go unseen.
            host = sum(size for name, size in self.host_memory.items() if name != "checkpoint")
            beside = f", and {format_gib(host)} of a node's CPU memory" * (host > self.limit_bytes)
            each = " for each process" * (processes > 1)
            yield f"It fits, in about {peak} of {limit}{each}{beside}."
        else:
            yield "It does not fit. " + "\n  ".join(self.advice)
        if self.seconds is None or self.step_seconds is None:
            yield "The speed of this device is not known. For a time, name a GPU: --target H100"
        elif self.fits:
            is_rl = METHODS[self.recipe["method"]["name"]].row_kind == "prompts"
            yield (
                f"Estimated time: {_duration(self.seconds)}, at {_duration(self.step_seconds)} a "
                f"step{', if every response reaches its limit' * is_rl}. This is arithmetic, "
                "not a measurement, and may be off by a factor of two."
            )
        if self.needed_settings:
            yield f"Train it there with {as_overrides(self.needed_settings)}."

    def short_samples(self) -> list[list[dict[str, Any]]]:
        """Return `samples` without the middles of long pieces."""
        return [
            [sequence | {"pieces": [*map(_shortened, sequence["pieces"])]} for sequence in row]
            for row in self.samples
        ]

    def _data(self) -> Iterator[str]:
        for role, part in self.data.items():
            trained = f", {part['trained_tokens']:,} trained" if part["trained_tokens"] else ""
            dropped, cut = (
                sum(e["rows"] for e in part[k].values()) for k in ("dropped", "truncated")
            )
            yield (
                f"{role}: {pluralize(part['rows'], 'row')}, {part['tokens']:,} tokens{trained}; "
                f"the longest has {part['longest']:,}; {dropped:,} dropped, {cut:,} truncated"
            )
            for source in part["sources"]:
                share = f", {n:,} in each epoch" if (n := source.get("rows_an_epoch")) else ""
                yield f"  from {source['name']}: {pluralize(source['rows'], 'row')}{share}"
            yield from (
                f"  read as {name}: {pluralize(n, 'row')}" for name, n in part["formats"].items()
            )

    def _layout(self) -> Iterator[str]:
        chosen = {key: v for key, v in self.choices.items() if v and not key.startswith("train.")}
        if chosen.keys() - {"engine.slots"}:
            yield from (as_overrides({key: value}) for key, value in chosen.items())

    def _time(self) -> Iterator[str]:
        parts = {name: seconds for name, seconds in self.step_parts.items() if seconds}
        if len(parts) < 2 or not self.fits:
            return
        yield from (f"{name:<14}{_duration(seconds):>11}" for name, seconds in parts.items())
        if sending := parts.get("communication"):
            share, sent = sending / parts["compute"], format_gib(self.traffic_bytes)
            far = f", {format_gib(n)} of it to other nodes" if (n := self.network_bytes) else ""
            yield f"Communication is {share:.0%} of compute. Each process sends {sent}{far}."
        if self.step_seconds and self.step_seconds < 0.999 * sum(parts.values()):
            yield "Sampling overlaps with training."

    def _memory(self) -> Iterator[str]:
        yield from _sizes({name: size for name, size in self.memory.items() if name != "host"})
        yield f"{'peak':<14}{format_gib(self.peak_bytes):>11} of {format_gib(self.limit_bytes)}"
        if self.memory.get("engine_asleep"):
            yield "The engine and a training pass take turns, so the peak is less than the sum."
        if self.engine_memory:
            yield "On each GPU of a server:"
            yield from _sizes(self.engine_memory, "  ")
        for name, size in (item for item in self.host_memory.items() if item[1]):
            use = "a checkpoint that is being written, if there is room"
            use = use if name == "checkpoint" else name
            yield f"{'host':<14}{format_gib(size):>11} of CPU memory on a node, for {use}"
        yield f"{'on disk':<14}{format_gib(self.disk_bytes):>11}"
        train = self.recipe["train"]
        savings = (f", with {name}" for name in _SAVINGS if train[name])
        yield f"Micro-batches have up to {train['micro_batch_tokens']:,} tokens{''.join(savings)}."

    def _samples(self, marks: tuple[str, str]) -> Iterator[str]:
        for number, sequences in enumerate(self.short_samples(), start=1):
            for sequence in sequences:
                text = "".join(_marked(piece, marks) for piece in sequence["pieces"])
                yield f"--- row {number}, {sequence['label']} ---\n{text}"


def as_overrides(settings: Mapping[str, Any]) -> str:
    """Return the settings as words for a shell."""
    values = {key: json.dumps(v, separators=(",", ": ")) for key, v in settings.items()}
    return " ".join(shlex.quote(f"{key}={text}".replace('"', "")) for key, text in values.items())


def _sizes(parts: Mapping[str, int], indent: str = "") -> Iterator[str]:
    return (f"{indent + name:<14}{format_gib(size):>11}" for name, size in parts.items() if size)


def _duration(seconds: float) -> str:
    """Two digits are more than an estimate has."""
    units = {"days": 86400, "h": 3600, "min": 60}
    unit = next((name for name, size in units.items() if seconds >= 2 * size), "s")
    return f"{float(f'{seconds / units.get(unit, 1):.2g}'):g} {unit}"


def _shortened(piece: dict[str, Any]) -> dict[str, Any]:
    text, half = escape_control(piece["text"]), _LONGEST_PIECE // 2
    if len(text) > _LONGEST_PIECE:
        text = f"{text[:half]} [{len(text) - 2 * half:,} more characters] {text[-half:]}"
    return piece | {"text": text}


def _marked(piece: dict[str, Any], marks: tuple[str, str]) -> str:
    return piece["text"].join(marks) if piece["trained"] else piece["text"]
