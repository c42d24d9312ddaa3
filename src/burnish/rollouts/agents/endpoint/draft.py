"""A response that is put together from several of the engine's, and from given tokens."""

from itertools import pairwise

import numpy as np

from burnish.batch.episode import Routing
from burnish.rollouts.call_tree import CallPrompt
from burnish.rollouts.recorder import EpisodeRecorder
from burnish.sampling import Request, Response
from burnish.utils.seeds import derive_seed


class Draft:
    def __init__(
        self, recorder: EpisodeRecorder, prompt: CallPrompt, seed: int, limit: int
    ) -> None:
        self._recorder, self._prompt, self._seed, self.limit = recorder, prompt, seed, limit
        self.tokens: list[int] = []
        self.forced: set[int] = set()
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._entropies: list[float | None] = []
        self._routing: Routing | None = None
        self._draws = self._version = 0

    @property
    def has_stop_token(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._recorder.params.stop_ids

    @property
    def text_tokens(self) -> list[int]:
        return self.tokens[:-1] if self.has_stop_token else self.tokens

    async def draw(self, count: int, allowed: tuple[int, ...] | None = None) -> None:
        """Add up to this many of the model's tokens."""
        # A seed that was used again would repeat its random numbers, and so favor certain tokens.
        seed = derive_seed(self._seed, self._draws) if self._draws else self._seed
        self._draws += 1
        prompt = self._prompt
        request = Request((*prompt.tokens, *self.tokens), (seed,), prompt.images, allowed)
        part = await self._recorder.sample(request, min(count, self.limit - len(self.tokens)))
        self.forced |= {len(self.tokens) + position for position in part.forced}
        self.tokens += part.tokens
        self._logprobs += part.logprobs
        self._versions += part.weight_versions
        self._version = self._versions[-1]
        # The engine gives only the sum, so a part that is cut keeps its share of that.
        self._entropies += [part.entropy and part.entropy / len(part.tokens)] * len(part.tokens)
        if part.routing is not None:
            # An engine may have read the earlier tokens again, and routed them otherwise.
            earlier = part.routing[:0] if self._routing is None else self._routing
            self._routing = np.concatenate([earlier, part.routing[len(earlier) :]])

    def put(self, token: int) -> None:
        """Add a token that is certain. A draw must follow, for the routing to be complete."""
        self.tokens.append(token)
        self._logprobs.append(0.0)
        self._versions.append(self._version)
        self._entropies.append(0.0)

    def cut(self, length: int) -> None:
        for values in (self.tokens, self._logprobs, self._versions, self._entropies):
            del values[length:]
        if self._routing is not None:
            self._routing = self._routing[: len(self._prompt.tokens) + length - 1]

    def response(self, is_stopped: bool) -> Response:
        """`is_stopped` says that a stop of the client's own has ended it."""
        entropies = [entropy for entropy in self._entropies if entropy is not None]
        changes = enumerate(pairwise(self._versions), start=1)
        return Response(
            tokens=tuple(self.tokens),
            logprobs=tuple(self._logprobs),
            stop_reason="stop" if is_stopped or self.has_stop_token else "length",
            weight_version=self._versions[0],
            entropy=sum(entropies) if len(entropies) == len(self.tokens) else None,
            routing=self._routing,
            later_versions=tuple((at, new) for at, (old, new) in changes if new != old),
            forced=tuple(sorted(self.forced)),
        )
