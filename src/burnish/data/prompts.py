"""Read rows as prompts in token ids, with what rewards need to score a response."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import repeat
from operator import attrgetter
from string import ascii_uppercase
from typing import Any

import numpy as np
import xxhash
from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from burnish.batch import Image
from burnish.config.data import DataConfig, InlineRows, SourceConfig, Split
from burnish.data.dataset import FACTS, Dataset, RowKeys, RowTable, build_splits
from burnish.data.encoder import Encoder, RenderedRow
from burnish.data.loader import SourceLoader
from burnish.data.parsers.columns import normalize_name, scalar_text
from burnish.data.row_file import RowFile
from burnish.data.rows import ROW_ERRORS, BadRow, RowStats
from burnish.data.sources import Role, stable_json
from burnish.templates import Message
from burnish.utils.errors import InputError, first_line, join_names

_JINJA = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
)


class PromptTemplate:
    def __init__(self, template: str, chat: bool) -> None:
        """`chat` is whether the model has a chat template."""
        self._known = {"chat": chat, "letters": ascii_uppercase}
        try:
            self._template, parsed = _JINJA.from_string(template), _JINJA.parse(template)
        except TemplateSyntaxError as error:
            raise InputError(f"prompt: line {error.lineno} is not valid Jinja: {error}.") from None
        names = meta.find_undeclared_variables(parsed)
        for node in parsed.find_all((nodes.Getattr, nodes.Call, nodes.Getitem)):
            names |= _key_in_row(node)
        self.columns = frozenset(map(normalize_name, names))
        """The normalized names of the columns that the template places itself."""

    def __call__(self, row: Mapping[str, Any], prompt: Any) -> Any:
        """Render the row's prompt, which may be None. Of a chat, render the last message."""
        if isinstance(prompt, list):
            *earlier, last = prompt
            return [*earlier, {**last, "content": self(row, last["content"])}]
        columns = {name(key): value for name in (normalize_name, str) for key, value in row.items()}
        given = {} if prompt is None else {"prompt": prompt}
        try:
            text = self._template.render(self._known | columns | given | {"row": row})
        except UndefinedError as error:
            cause = f"in the prompt template, {error}. The columns are: {join_names(row)}"
            raise BadRow(cause) from None
        except Exception as error:  # A template can fail as any Python expression can.
            raise BadRow(f"the prompt template fails: {first_line(error)}") from None
        if not text.strip():
            raise BadRow("the prompt template gives no text")
        return text


def _key_in_row(node: nodes.Node) -> set[str]:
    """Find the name in `row.name`, `row["name"]` or `row.get("name")`."""
    match node:
        case nodes.Getattr(node=nodes.Name(name="row"), attr=key):
            return {key}
        case nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=key)):
            return {key}
        case nodes.Call(node=nodes.Getattr(node=nodes.Name(name="row")), args=[nodes.Const(), *_]):
            return {node.args[0].as_const()}
    return set()


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Prompt:
    """A prompt to sample responses to, with its row and its reference answer."""

    prompt: str | list[Message]
    """It may be empty, or end in an empty message, if an environment or agent opens the episode."""
    tokens: tuple[int, ...]
    answer: str | None
    row: Mapping[str, Any]
    place: str
    images: tuple[Image, ...] = ()
    system: str = ""
    """The row's own system prompt, where a column has it."""
    tools: list[dict[str, Any]] | None = None
    """The tools that the prompt offers, each as OpenAI describes a function."""
    template_args: Mapping[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template. They override `data.template_args`."""
    reference: Any = None
    """The answer column's value as the data holds it, which may be a list or a mapping."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A dataclass's own way takes several times as long, and every row goes through it."""
        return Prompt, _fields_of(self)


_fields_of = attrgetter(*(entry.name for entry in fields(Prompt)))


def load_prompts(
    settings: DataConfig,
    encoder: Encoder,
    max_length: int,
    keep_long: bool = False,
    needs_prompt: bool = True,
) -> dict[Split, Dataset[Prompt]]:
    """Read and split the recipe's prompts. Drop those beyond `max_length`, unless `keep_long`.

    Without `needs_prompt`, an environment or an agent opens the episodes of rows that have none.
    """
    is_chat = encoder.template is not None
    template = PromptTemplate(settings.prompt, is_chat) if settings.prompt else None

    def prepare(source: SourceConfig | InlineRows, split: Split) -> RowTable[Prompt]:
        return _table(
            source, split, settings, encoder, max_length, template, keep_long, needs_prompt
        )

    return build_splits(settings, prepare)


def load_task_prompts(
    settings: DataConfig,
    encoder: Encoder | None,
    template: PromptTemplate | None,
    context: float = math.inf,
    needs_prompt: bool = True,
) -> Dataset[Prompt]:
    """Return all rows of `settings.train`, however long. Without an encoder, they are only read.

    Of a prompt that is far longer than `context`, only a start that passes it is tokenized.
    """

    def prepare(source: SourceConfig | InlineRows, _: Split) -> RowTable[Prompt]:
        return _table(source, "task", settings, encoder, context, template, True, needs_prompt)

    return build_splits(settings, prepare)["train"]


def fingerprint_bytes(prompt: Prompt) -> bytes:
    """Return the row and its tokens for hashing, with its images' digests in place of paths."""
    content = stable_json([prompt.row, prompt.tokens])
    for image in prompt.images:
        content = content.replace(stable_json(image.path), b"") + stable_json(image.digest)
    return content


def _table(
    source: SourceConfig | InlineRows,
    role: Role,
    settings: DataConfig,
    encoder: Encoder | None,
    limit: float,
    template: PromptTemplate | None,
    keep_long: bool,
    needs_prompt: bool,
) -> RowTable[Prompt]:
    images = encoder.image_use if encoder else None
    placed = template.columns if template else None
    loader = SourceLoader(source, role, settings, "prompts", images, placed, needs_prompt)
    stats, digest, facts, image_tokens = loader.stats, xxhash.xxh3_128(), bytearray(), 0
    # The caller's own rows are in memory anyway, and a reward may need their very objects.
    is_callers = isinstance(source, InlineRows) and not hasattr(source.rows, "features")
    kept: list[Prompt] | RowFile[Prompt] = [] if is_callers else RowFile()
    prompts = _read(loader, template)
    rows = _tokenize(prompts, encoder, limit, stats) if encoder else zip(prompts, repeat(False))
    for prompt, is_partial in rows:
        digest.update(fingerprint_bytes(prompt))
        if (length := len(prompt.tokens)) > limit and not keep_long:
            size = f"{'over ' * is_partial}{length} tokens"
            fit = f"where {limit} fit beside sampling.max_new_tokens"
            stats.count("dropped", "too long", f"{prompt.place}, with {size} {fit}")
        else:
            kept.append(prompt)
            facts += np.array(_facts(prompt), FACTS).tobytes()
            image_tokens += sum(image.length for image in prompt.images)
    return RowTable(
        name=loader.source.name,
        read=kept.__getitem__,
        facts=np.frombuffer(facts, FACTS),
        stats=stats,
        fingerprint=digest.hexdigest(),
        image_tokens=image_tokens,
        modified=loader.source.modified,
    )


def _facts(row: Prompt) -> tuple[int, ...]:
    prompt, length = row.prompt, len(row.tokens)
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    if not texts[-1]:  # Only its columns tell such a row from the others.
        texts.append(stable_json(row.row).decode())
    return *RowKeys.of(texts, texts, images=row.images), length, 0, length, True


def _read(loader: SourceLoader, template: PromptTemplate | None) -> Iterator[Prompt]:
    for place, example, row, found in loader:
        try:
            prompt = template(row, example.prompt) if template else example.prompt or ""
            prompt, images = found.place_in_prompt(prompt) if found else (prompt, ())
            yield Prompt(
                prompt=prompt,
                tokens=(),
                answer=(scalar_text(example.reference) or "").strip() or None,
                row=row,
                place=place,
                images=images,
                system=example.system,
                tools=example.tools,
                template_args=example.template_args,
                reference=example.reference,
            )
        except ROW_ERRORS as cause:
            loader.stats.reject(place, cause)


def _tokenize(
    prompts: Iterator[Prompt], encoder: Encoder, limit: float, stats: RowStats
) -> Iterator[tuple[Prompt, bool]]:
    """Yield each prompt with its tokens, and whether those are only the start of it."""

    def render() -> Iterator[RenderedRow[Prompt]]:
        for p in prompts:
            try:
                text = encoder.renderer.prompt(
                    p.prompt, p.tools, p.system, p.images, p.template_args
                )
                yield RenderedRow(p.place, p, [text])
            except ROW_ERRORS as cause:
                stats.reject(p.place, cause)

    for row, ((text,),) in encoder.encode_rows(render(), stats, limit, close=False):
        row.count_notes(stats)
        yield replace(row.item, tokens=tuple(text.ids), images=text.images), text.partial
