"""Build the rewards that a recipe lists."""

from collections.abc import Mapping, Sequence

from burnish.config.rewards import RewardConfig
from burnish.rewards.base import AnswerGrader, Reward
from burnish.rewards.code.grader import CodeReward
from burnish.rewards.function import FunctionReward
from burnish.rewards.graders.choice import ChoiceReward
from burnish.rewards.graders.text import ExactReward, FormatReward
from burnish.rewards.graders.tool_calls import ToolCallReward
from burnish.rewards.gym import GymReward
from burnish.rewards.inputs import TextDecoder
from burnish.rewards.judge import JudgeReward
from burnish.rewards.math.grader import MathReward
from burnish.rewards.remote import RemoteReward
from burnish.utils import user_code
from burnish.utils.errors import InputError, did_you_mean
from burnish.utils.secrets import redact

_GRADERS = (MathReward, ChoiceReward, ExactReward, ToolCallReward, GymReward, CodeReward)
BUILTINS: dict[str, type[Reward]] = {
    kind.name: kind for kind in (*_GRADERS, FormatReward, JudgeReward)
}
"""The built-in rewards by name. `config.rewards` lists the settings that each one takes."""

ANSWER_GRADERS = {name: kind for name, kind in BUILTINS.items() if issubclass(kind, AnswerGrader)}


def load_rewards(
    configs: Sequence[RewardConfig],
    device: str,
    decoder: TextDecoder,
    recorded: Mapping[str, str] | None = None,
    files: user_code.LoadedFiles | None = None,
) -> list[Reward]:
    """Return a reward for each config. One whose default name is taken gets a numbered name."""
    taken = [config.name for config in configs if config.name]
    for name in (name for name in taken if taken.count(name) > 1):
        raise InputError(f"reward: two rewards have the name {name!r}. Rename one.")
    rewards = [_load(config, device, decoder, recorded or {}, files) for config in configs]
    for position, reward in enumerate(rewards, start=1):
        while not reward.settings.name and reward.name in taken:
            reward.name = f"{reward.name}_{position}"
        reward.name = reward.settings.name or reward.name
        taken.append(reward.name)
    return rewards


def _load(
    settings: RewardConfig,
    device: str,
    decoder: TextDecoder,
    recorded: Mapping[str, str],
    files: user_code.LoadedFiles | None,
) -> Reward:
    source = settings.source
    match settings.kind:
        case str(name) if name in BUILTINS:
            return BUILTINS[name](settings)
        case "url":
            return RemoteReward(settings, decoder)
        case "model":
            from burnish.rewards.model import ModelReward  # Only this one needs torch.

            return ModelReward(settings, device, recorded.get(str(source)))
        case "function" if not isinstance(source, list):
            return FunctionReward(user_code.load(source, "reward", files), settings, decoder)
    hint = "Write your own as file.py:function or a URL, and a reward model as model:NAME."
    if ".py" not in str(source):
        hint = f"{did_you_mean(str(source), BUILTINS)} {hint}"
    raise InputError(redact(f"reward: {source!r} is not a reward. {hint}"))
