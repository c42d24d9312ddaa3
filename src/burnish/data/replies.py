"""The held-out rows of SFT or preference data as problems, whose answer is the last reply."""

from collections.abc import Iterator

from burnish.data.examples import Chat, Pair, Text
from burnish.data.parts import Part
from burnish.data.preparing import Examples, example_keys
from burnish.data.problems import Problem, Prompt
from burnish.data.records import BadRow, Tally
from burnish.data.sources import find_origin
from burnish.data.store import Encoded
from burnish.data.tokenising import Encoder
from burnish.recipe.data import Data, Role


def reply_problems(
    settings: Data, role: Role, part: Part[Encoded], encoder: Encoder, pairs: bool, tally: Tally
) -> Iterator[Problem]:
    """`part` holds only tokens, so its rows are read again, and recognised by their prompts."""
    held_out = set(part.facts["prompt"].tolist())
    role = role if settings.sources(role) else "train"
    for source in settings.sources(role):
        origin, columns = find_origin(source, role), settings.columns_of(source)
        for place, example in Examples(origin, columns, settings, pairs, bool(encoder.processor)):
            better = example.chosen if isinstance(example, Pair) else example
            if example_keys(better).prompt in held_out:
                with tally.reading(place):
                    yield _problem(better, place, encoder)


def _problem(example: Chat | Text, place: str, encoder: Encoder) -> Problem:
    prompt: Prompt
    if isinstance(example, Text):
        prompt, answer, tools = example.prompt, example.completion, None
    else:
        last, tools = max(example.replies, default=0), example.tools
        prompt, answer = example.messages[:last], example.messages[last]["content"]
    if not prompt or not (answer := answer.strip()):
        raise BadRow("it has no prompt with a reply in words")
    _, tokens, images = encoder.prompt(prompt, tools, images=example.images)
    return Problem(prompt, tokens, answer, {"prompt": prompt, "answer": answer}, place, images)
