"""A plan, as data and as text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from burnish.config.serialization import dump_yaml
from burnish.utils.console import escape_control, format_gib, pluralize

_GREEN, _PLAIN = "\x1b[1;32m", "\x1b[0m"
_LONGEST_PIECE = 1200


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

    def summary(self, color: bool = False, ascii_only: bool = False) -> str:
        left, right = ("[[", "]]") if ascii_only else ("⟦", "⟧")
        marks = (_GREEN + left, right + _PLAIN) if color else (left, right)
        sections = {
            "Recipe": [dump_yaml(self.recipe).rstrip()],
            "Data": list(self._data()),
            "Episode": self.episode,
            "Rewards": self.rewards,
            "Fast paths": self.fast_paths,
            "Warnings": self.warnings,
        }
        texts = {title: escape_control("\n".join(lines)) for title, lines in sections.items()}
        samples = "\n\n".join(self._samples(marks))
        texts[f"Sample rows, with what is trained in {left} {right}"] = samples
        texts["Memory"] = "\n".join(self._memory())
        parts = [f"# {title}\n\n{text}" for title, text in texts.items() if text]
        return "\n\n".join([*parts, escape_control(self.overview)])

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

    def _memory(self) -> Iterator[str]:
        on_device = {name: size for name, size in self.memory.items() if size and name != "host"}
        yield from (f"{name:<12}{format_gib(size):>11}" for name, size in on_device.items())
        yield f"{'peak':<12}{format_gib(self.peak_bytes):>11} of {format_gib(self.limit_bytes)}"
        if self.memory["host"]:
            host = format_gib(self.memory["host"])
            yield f"{'host':<12}{host:>11} of CPU memory, for offloaded activations and routing"
        yield f"{'on disk':<12}{format_gib(self.disk_bytes):>11}"
        if self.traffic_bytes:
            yield f"{'sent':<12}{format_gib(self.traffic_bytes):>11} by each process in each step"
        yield from ["", *self.advice] if self.advice else ()

    def _samples(self, marks: tuple[str, str]) -> Iterator[str]:
        for number, sequences in enumerate(self.samples, start=1):
            for sequence in sequences:
                text = "".join(_marked(piece, marks) for piece in sequence["pieces"])
                yield f"--- row {number}, {sequence['label']} ---\n{text}"


def _marked(piece: dict[str, Any], marks: tuple[str, str]) -> str:
    text, half = escape_control(piece["text"]), _LONGEST_PIECE // 2
    if len(text) > _LONGEST_PIECE:
        text = f"{text[:half]} [{len(text) - 2 * half:,} more characters] {text[-half:]}"
    return text.join(marks) if piece["trained"] else text
