"""Turn a run's records back into what its rewards were given."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from burnish.config import Recipe
from burnish.data import Encoder, Prompt, pinned_sources
from burnish.data.rows import BadRow
from burnish.data.sources import stable_json
from burnish.evaluation.eval_model import open_eval_model, recipe_of
from burnish.evaluation.splits import RunSplits
from burnish.rewards import EnvContext, RewardInput
from burnish.rollouts.metrics import row_key
from burnish.storage import RunDir
from burnish.storage.samples import Record, as_chat
from burnish.templates import ChatTemplateError, Message, ParsedReply
from burnish.utils.errors import rewrite_error
from burnish.utils.secrets import redact_samples

_DATA_ADVICE = "The rewards need the run's rows. If they are elsewhere now, give them as --data."


def read_again(
    folder: RunDir, data: Any, trust_remote_code: bool
) -> tuple[Recipe, Encoder, list[Prompt]]:
    """Return the run's recipe, and its rows as training read them. No weights are loaded."""
    manifest, stored = folder.manifest, folder.manifest["recipe"]
    only_training = {"eval": None, "test": None} | ({} if data is None else {"train": data})
    folder.manifest = manifest | {"recipe": stored | {"data": stored["data"] | only_training}}
    base = open_eval_model(stored["model"]["name"], folder.path, "cpu", "fp32", trust_remote_code)
    with (
        rewrite_error(lambda message: f"{message} {_DATA_ADVICE}" if data is None else message),
        pinned_sources(manifest.get("revisions")),
    ):
        recipe = recipe_of(folder)
        encoder = Encoder.of(base.source.as_in_run(manifest["choices"]), recipe.data.system_prompt)
        splits = RunSplits.load(recipe, encoder, manifest)
    # Once rows have been added, a ratio may hold out some that were trained on.
    return recipe, splits.encoder, [row for rows in splits.loaded.values() for row in rows]


class SampleReader:
    """Makes what a reward is given from a record, whose row it finds in the data."""

    def __init__(self, encoder: Encoder, rows: Sequence[Prompt]) -> None:
        self.encoder, self.rows = encoder, rows
        self._by_key = {row_key(row): row for row in rows}
        self.changed_rows: set[str] = set()

    def read(self, record: Record) -> RewardInput | str:
        """Return the sample, or why there is none."""
        if record["stop_reason"] == "failure":
            return "the episode failed"
        if isinstance(problem := self._row_of(record), str):
            return problem
        text, tools = record["response"], record.get("tools", problem.tools)
        if not (messages := record.get("messages")):
            reply = self._parse(problem.tokens, text, tools, record.get("tool_calls"))
            return RewardInput(problem, self._tokens(record), text, reply=reply)
        opening = record.get("opening") or as_chat(problem.prompt)
        *earlier, last = (n for n, message in enumerate(messages) if message["role"] == "assistant")
        before = self._chat_tokens(problem, [*opening, *messages[:last]], tools)
        reply = self._parse(before, text, tools, messages[last].get("tool_calls"))
        reply = replace(reply, content=messages[last]["content"])
        first, tokens = self._chat_tokens(problem, opening, tools), self._tokens(record)
        scene = EnvContext(opening, tools, first, before, tokens)
        said = (token for n in earlier for token in self._turn_tokens(messages[n]))
        return RewardInput(problem, (*said, *tokens), text, messages, scene, reply)

    def _row_of(self, record: Record) -> Prompt | str:
        if problem := self._by_key.get(key := record.get("row", "")):
            return problem
        alike = self._by_prompt.get(stable_json(record["prompt"]), {})
        if len(alike) != 1:
            return "several rows have its prompt" if alike else "its row is not in the data"
        self.changed_rows |= {key} if key else set()
        return next(iter(alike.values()))

    @cached_property
    def _by_prompt(self) -> dict[bytes, dict[str, Prompt]]:
        """This finds rows that have been edited, and those of version 0.1, which wrote no keys."""
        found: dict[bytes, dict[str, Prompt]] = defaultdict(dict)
        prompts = redact_samples([row.prompt for row in self._by_key.values()])
        for prompt, (key, row) in zip(prompts, self._by_key.items(), strict=True):
            found[stable_json(prompt)][key] = row
        return found

    def _parse(self, prompt: Sequence[int], text: str, tools: Any, calls: Any) -> ParsedReply:
        """The text has the default markers of reasoning, and may have lost those of its calls."""
        parser = self.encoder.parser
        reply = parser.parse(parser.parse_tokens(prompt, ()).prefill, text, tools)
        if calls and not reply.tool_calls:
            reply = replace(reply, content="", has_malformed_call=False)
        return replace(reply, text=text, tool_calls=calls or reply.tool_calls)

    def _tokens(self, record: Record) -> tuple[int, ...]:
        tokens, end = self._encode(record["response"]), self.encoder.tokenizer.eos_token_id
        return tokens if record["stop_reason"] == "length" or end is None else (*tokens, end)

    def _turn_tokens(self, turn: Message) -> tuple[int, ...]:
        calls = (stable_json(call["function"]).decode() for call in turn.get("tool_calls", ()))
        return self._encode("".join([turn.get("thinking", ""), turn["content"], *calls]))

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.encoder.tokenizer.encode(text, add_special_tokens=False))

    def _chat_tokens(self, problem: Prompt, chat: list[Message], tools: Any) -> tuple[int, ...]:
        with suppress(BadRow, ChatTemplateError):  # A run does not keep its tools' images.
            render = self.encoder.renderer.prompt_text
            return self._encode(render(chat, tools, problem.images, problem.template_args))
        return self._encode("\n".join(message["content"] for message in chat))
