"""Write migrating.md from the importers' tables: python docs/migrating.py"""

import json
import textwrap
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from burnish.importers import axolotl, hf_trainer, llama_factory, trl, trl_script
from burnish.importers.detect import TABLES
from burnish.importers.table import Entry, ImportTable

HEADER = """# Migrating from another tool

```sh
burnish import axolotl.yml > recipe.yaml
burnish import train.sh reward=math data.train=rows.jsonl > recipe.yaml
burnish plan recipe.yaml
```

`burnish import` converts another tool's config to a Burnish recipe or study, and detects the tool
from the file's content. Batch sizes become global batch sizes, in rows over all devices. The tool's
defaults are written out where they differ from Burnish's. In Python, `burnish.import_config(FILE)`
returns `settings`, `notes` and `needs`. To write a recipe yourself, see
[TRL's and verl's names](trl-and-verl.md).

TRL, Axolotl and LLaMA-Factory count a batch for each GPU, and their configs do not say how many
there are. For eight, add `parallel.processes=8` to the import, unless a script's launcher has it.

Standard error lists the fields that need no setting, that now behave a little differently or that
were not carried over, and what you must still supply. A value of the wrong type is an error, and so
is an unsupported value without which the run would be a different experiment.

- **Python modules are parsed, never run.** Burnish understands classes and their base classes in
  the same folder, instances, default factories, `__post_init__`, arithmetic, branches and plain
  functions. Of several configs, it takes the one named `config`, or else the result of
  `get_config`, or else the last.
- **Shell scripts are parsed too,** with their variables, arrays, arithmetic, quotes and continued
  lines. A script must start exactly one training run.
- **Values that only running would reveal** are reported, and replaced by a default. Examples are
  `$(date)`, the result of a loop, and a variable that is set inside a shell's `if`.
- **An environment variable** in a string becomes `${env.NAME}`. Elsewhere, the file's default is
  used, and the variable is reported.
- **Tokens, keys and passwords** are never printed.

In the importers' tables, Default is the tool's own default, which applies if a config omits the
field. The mappings follow each tool's source and clients, as of TRL 1.20, Unsloth 2026.10, Axolotl
0.21, LLaMA-Factory 0.9.5 and verl 0.9. Fields that only tune speed, memory or logging are left out.
`python docs/migrating.py` generates this page.
"""


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n\n"


def section(table: ImportTable, entries: Iterable[Entry] | None = None, more: str = "") -> str:
    head = f"\n## {table.tool}\n\n" if table.tool == "verl" else f"\n## {title(table.tool)}\n\n"
    return head + paragraph(table.about) + more + rows(entries or table.entries)


def title(text: str) -> str:
    return text[0].upper() + text[1:]


def rows(entries: Iterable[Entry]) -> str:
    """Neighbors that differ only in their names share a row."""
    lines = ["| Field | Default | Setting | Notes |\n|---|---|---|---|\n"]
    for rest, same in groupby(entries, cells):
        lines.append(f"| {', '.join(map(names, same))} | {rest} |\n")
    return "".join(lines)


def names(entry: Entry) -> str:
    section = entry.name[: entry.name.rfind(".") + 1]
    aliases = (alias.removeprefix(section) for alias in entry.names[1:])
    return " or ".join(f"`{name}`" for name in (entry.name, *aliases))


def cells(entry: Entry) -> str:
    default = "" if entry.default is None else plain(entry.default)
    settings = ", ".join(f"`{name}`" for name in entry.settings) or "none"
    return f"{default} | {settings} | {notes(entry)}"


def listing(lead: str, pairs: Mapping[str, object], verb: str = "is") -> str:
    items = ", ".join(f"`{name}` {verb} `{plain(value)}`" for name, value in pairs.items())
    return paragraph(f"{lead}: {items}.")


def trl_section() -> str:
    rates = {method: own["learning_rate"] for method, own in trl.DEFAULTS.items()}
    text = listing("Each trainer has its own default learning rate", rates, "has")
    text += listing("On the command line, an adapter has these defaults", trl.ADAPTER)
    text += listing("`LoraConfig` has others", trl_script.PEFT)
    text += listing("So has Unsloth", trl_script.UNSLOTH_ADAPTER | trl_script.UNSLOTH)
    text = section(trl.table("sft"), [*trl.COMMON, *trl.SCRIPT_ONLY], text)
    shown = [*hf_trainer.TABLE.entries]
    for method, entries in trl.METHODS.items():
        if own := [entry for entry in entries if entry not in shown]:
            text += f"\n### Also for {method}\n\n{rows(own)}"
        shown += own if method == "grpo" else []
    return text + "\nRLOO shares GRPO's fields for sampling and rewards, and has 2 generations.\n"


def renaming_section(table: ImportTable, tool: Any) -> str:
    text = listing("It has its own names for shared fields", tool.RENAMES)
    text += listing("Their defaults differ", tool.DEFAULTS)
    return section(table, [*tool.FIRST, *tool.LAST], text)


def notes(entry: Entry) -> str:
    sentences = [entry.doc, entry.unless and f"`{entry.unless}` takes precedence."]
    if isinstance(entry.convert, Mapping):
        changed = {old: new for old, new in entry.convert.items() if new not in (None, old, [old])}
        pairs = ", ".join(f"`{plain(old)}` is `{plain(new)}`" for old, new in changed.items())
        sentences.append(pairs and f"{pairs}.")
        if entry.type is str:
            sentences.append(f"It takes {', '.join(entry.convert)}.")
    elif entry.convert:
        sentences.append(entry.convert.__doc__)
    return " ".join(" ".join(filter(None, sentences)).split())


def plain(value: object) -> str:
    return json.dumps(value).replace('"', "")


def render() -> str:
    popular = (
        section(hf_trainer.TABLE),
        trl_section(),
        renaming_section(axolotl.table("sft"), axolotl),
        renaming_section(llama_factory.TABLE, llama_factory),
    )
    return "".join((HEADER, *popular, *map(section, TABLES)))


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render())
