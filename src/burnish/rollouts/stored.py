"""The stored form of rollouts that have been sampled and scored, but not yet learned from."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from burnish.batch import Image, TokenSequence
from burnish.batch.routing import decode_routing, encode_routing
from burnish.data import Prompt
from burnish.rewards import RewardContext, RewardResult
from burnish.rewards.environments.observations import temporary_image
from burnish.rollouts.rollout import Rollout, RolloutGenerator
from burnish.rollouts.trajectory import Trajectory, flatten_groups
from burnish.sampling import Response
from burnish.utils.errors import check_format

FORMAT_VERSION = 1
_ROLLOUT_FIELDS = ("step", "cursor", "rows", "weight_version")
# The stored name of each plain field of a trajectory. What only rewards read is left out.
_STORED_NAMES = {"finish_reason": "ending"} | {
    name: name
    for name in ("text", "opening", "tools", "messages", "branches", "failure", "added", "limit")
}


def write_rollouts(path: Path, rollouts: Collection[Rollout]) -> None:
    content = {"format_version": FORMAT_VERSION, "rollouts": [*map(_dump_rollout, rollouts)]}
    for trajectory in (t for rollout in rollouts for t in flatten_groups(rollout.sampled)):
        shown = {image for sequence in trajectory.sequences for image in sequence.images}
        for image in shown - {*trajectory.problem.images}:  # Their own files will not last.
            (copy := _image_file(path, image.digest)).parent.mkdir(exist_ok=True)
            shutil.copyfile(image.path, copy)
    # What a reward logs may be anything. It ends up as text in samples.jsonl in any case.
    path.write_text(json.dumps(content, default=str))


def read_rollouts(path: Path, generator: RolloutGenerator, steps: int) -> list[Rollout]:
    content = json.loads(path.read_bytes())
    check_format(content["format_version"], FORMAT_VERSION, path)
    return [_load_rollout(stored, generator, steps, path) for stored in content["rollouts"]]


def _dump_rollout(rollout: Rollout) -> dict[str, Any]:
    """Prompts are left out, since the cursor finds them again."""
    kept = {id(group) for group in rollout.groups}
    return {name: getattr(rollout, name) for name in _ROLLOUT_FIELDS} | {
        "metrics": {
            name: [*map(float, logged)] for name, logged in rollout.context.metrics.items()
        },
        "counts": rollout.context.counts,
        "groups": [
            {"kept": id(group) in kept, "outcomes": [*map(_dump_trajectory, group)]}
            for group in rollout.sampled
        ],
    }


def _dump_trajectory(trajectory: Trajectory) -> dict[str, Any]:
    return {
        "sequences": [
            {"tokens": s.tokens, "trained": s.trained, "images": [*map(asdict, s.images)]}
            | ({} if s.routing is None else {"routing": encode_routing(s.routing)})
            for s in trajectory.sequences
        ],
        "turns": [vars(turn) for turn in trajectory.turns],
        "transcript": {key: getattr(trajectory, name) for name, key in _STORED_NAMES.items()},
        "score": {
            "reward": trajectory.score.reward,
            "parts": trajectory.score.parts,
            "gap": trajectory.score.gap,
        },
        "extras": trajectory.extras,
    }


def _load_rollout(
    stored: Mapping[str, Any], generator: RolloutGenerator, steps: int, file: Path
) -> Rollout:
    metrics, counts = defaultdict(list, stored["metrics"]), Counter(stored["counts"])
    context = RewardContext(stored["step"] - 1, steps, metrics, counts)
    rollout = Rollout(**{name: stored[name] for name in _ROLLOUT_FIELDS}, context=context)
    for cursor, group in enumerate(stored.get("groups", ()), rollout.cursor):
        loaded = [_load_trajectory(t, generator.prompt_at(cursor), file) for t in group["outcomes"]]
        rollout.sampled.append(loaded)
        rollout.groups += [loaded] * group["kept"]
    return rollout


def _load_trajectory(stored: Mapping[str, Any], problem: Prompt, file: Path) -> Trajectory:
    # The data may have moved since, and the prompt knows where its images are now.
    paths = {image.digest: image.path for image in problem.images}

    def image(fields: Mapping[str, Any]) -> Image:
        if (digest := fields["digest"]) not in paths:  # The checkpoint may soon be deleted.
            paths[digest] = temporary_image(_image_file(file, digest).read_bytes()).path
        return Image(**{**fields, "path": paths[digest]})

    score, transcript = stored["score"], stored["transcript"]
    return Trajectory(
        problem=problem,
        sequences=tuple(
            TokenSequence(
                tuple(s["tokens"]),
                tuple(s["trained"]),
                tuple(map(image, s["images"])),
                decode_routing(s.get("routing")),
            )
            for s in stored["sequences"]
        ),
        turns=[Response(**{k: _as_tuples(v) for k, v in t.items()}) for t in stored["turns"]],
        score=RewardResult(score["reward"], score["parts"], score["gap"]),
        extras=stored["extras"],
        **{name: transcript[key] for name, key in _STORED_NAMES.items() if key in transcript},
    )


def _image_file(rollouts: Path, digest: int) -> Path:
    return rollouts.with_name("rollout-images") / f"{digest:032x}"


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
