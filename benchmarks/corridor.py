"""The environment of the `tools` workload, as TRL defines one, and a model that can play it."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

MODEL_FOLDER = Path(__file__).parents[1] / "build" / "corridor-model"
TURNS, LONGEST_WAIT = 8, 2.0
_TEACHING_STEPS, _CHATS_IN_STEP = 32, 2

_resets: Counter[int] = Counter()


class Corridor:
    """Each turn but the last opens a door, whose answer is the next door's key.

    The keys differ between a group's episodes, so these share only their prompt and first call.
    Both systems get the same keys and waits, in whatever order they start a group's episodes.
    """

    def reset(self, number: int, doors: int, group_size: int, **_: Any) -> None:
        self._place, self._doors = _resets[number] % group_size, doors
        self._chance = random.Random(number * group_size + self._place)
        _resets[number] += 1

    async def open_door(self, key: int) -> str:
        """Open the next door.

        Args:
            key: Its key.
        """
        await asyncio.sleep(self._chance.uniform(0, LONGEST_WAIT))
        self._doors -= 1
        return _behind(self._doors, _key(self._chance))

    def get_reward(self) -> float:
        """No two episodes of a group tie, so none can be skipped."""
        return float(self._place)


def rows(batch_size: int, group_size: int) -> Iterator[dict[str, Any]]:
    """The warmup step's episodes have one door, since a whole step takes TRL minutes."""
    chance = random.Random(0)
    for number in count():
        doors = 1 if number < batch_size else TURNS - 1
        prompt = [_opening(_key(chance))]
        yield {"prompt": prompt, "number": number, "doors": doors, "group_size": group_size}


def teach_if_missing(base: str) -> None:
    """Fine-tune a model until it calls the tool for as long as it is given keys."""
    from transformers.utils import get_json_schema

    import burnish

    if MODEL_FOLDER.exists():
        return
    chance, tools = random.Random(1), [get_json_schema(Corridor().open_door)]
    with burnish.Trainer(base, chat_template="chatml", max_length=1024) as trainer:
        for _ in range(_TEACHING_STEPS):
            chats = (_played(chance.randrange(1, TURNS), chance) for _ in range(_CHATS_IN_STEP))
            episodes = [burnish.Episode.from_messages(c, trainer, tools=tools) for c in chats]
            targets = sum(episode.target_count for episode in episodes)
            trainer.forward_backward([episode.scaled(1 / targets) for episode in episodes])
            trainer.optim_step(lr=1e-4)
        trainer.save_model(MODEL_FOLDER)


def _played(doors: int, chance: random.Random) -> list[dict[str, Any]]:
    chat = [_opening(key := _key(chance))]
    for left in reversed(range(doors)):
        call = {"type": "function", "function": {"name": "open_door", "arguments": {"key": key}}}
        chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
        chat.append({"role": "tool", "content": _behind(left, key := _key(chance))})
    return [*chat, {"role": "assistant", "content": "Done."}]


def _key(chance: random.Random) -> int:
    return chance.randrange(100, 1000)


def _opening(key: int) -> dict[str, Any]:
    return {"role": "user", "content": f"Open every door. The first key is {key}."}


def _behind(doors_left: int, key: int) -> str:
    return f"The next key is {key}." if doors_left > 0 else "You are outside."
