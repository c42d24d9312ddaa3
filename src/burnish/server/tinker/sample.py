"""One `sample` request in the worker, from its prompt to its protobuf result."""

import secrets
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tinker.proto import tinker_public_pb2 as pb

from burnish.sampling import Adapter, LocalEngine, Request, SamplingParams
from burnish.sampling.local.sequence import SequenceState
from burnish.server.tinker import schemas, wire
from burnish.trainer import SharedBase
from burnish.utils.errors import InputError
from burnish.utils.seeds import derive_seed

_EMPTY_CELL = -99999.0  # With the token 0, it marks a position that has no top-k.
_GREEDY_BELOW = 1e-5  # Dividing by less can overflow.


@dataclass
class _Response:
    """It outlasts its row in the engine, which newer weights replace."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_tokens: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
    stop_reason: "pb.StopReason.ValueType | None" = None
    row: SequenceState | None = None
    start: int = 0  # The row's tokens come after this many.


class Sample:
    def __init__(
        self, base: SharedBase, spec: schemas.SamplerSpec, asked: schemas.Sample, scratch: Path
    ) -> None:
        self.spec, self.adapter, self._asked, self._base = spec, spec.adapter, asked, base
        self._images, given = scratch, asked.sampling_params
        prompt, images = wire.read_input(asked.prompt.chunks, base.spec, scratch)
        limit = given.max_tokens or max(1, base.max_length - len(prompt))
        if len(prompt) + limit > base.max_length:
            raise InputError(
                f"max_tokens: {limit} tokens after a prompt of {len(prompt)} exceed the model's "
                f"context of {base.max_length}."
            )
        top = asked.topk_sample_logprobs
        if max(top, asked.topk_prompt_logprobs) > base.spec.vocabulary:
            raise InputError(f"A top-k may have at most the model's {base.spec.vocabulary} tokens.")
        if asked.num_samples * limit * top > wire.MAX_CELLS:
            raise InputError("topk_sample_logprobs: the result is too large. Lower max_tokens.")
        stops: list[Any] = [given.stop] if isinstance(given.stop, str) else given.stop or []
        self._stop_texts = [stop for stop in stops if isinstance(stop, str)]
        ends = frozenset() if given.stop == [] else base.spec.tokens.stop_ids
        self._params = SamplingParams(
            max_new_tokens=limit,
            stop_ids=ends | {stop for stop in stops if isinstance(stop, int)},
            temperature=given.temperature if given.temperature >= _GREEDY_BELOW else 0,
            top_p=given.top_p,
            top_k=max(given.top_k, 0),
        )
        self._request = Request(prompt, (), images, top_logprobs=top)
        self._seed = secrets.randbits(63) if given.seed is None else given.seed
        self._responses = [_Response() for _ in range(asked.num_samples)]
        self._result: pb.SampleResponse | None = None

    @property
    def lengths(self) -> list[int]:
        """The longest that each unfinished response can become, with its prompt."""
        longest = len(self._request.prompt) + self._params.max_new_tokens
        return [longest for response in self._responses if response.stop_reason is None]

    def start(self, engine: LocalEngine, adapter: Adapter | None) -> None:
        """Start the responses, or go on with those that `pause` has left unfinished."""
        if self._result is None:
            self._result = self._score_prompt(engine, adapter)
        for index, response in enumerate(self._responses):
            if response.stop_reason is None:
                response.start = done = len(response.tokens)
                prompt = (*self._request.prompt, *response.tokens)
                seeds = (derive_seed(self._seed, index, done),)
                params = replace(self._params, max_new_tokens=self._params.max_new_tokens - done)
                request = replace(self._request, prompt=prompt, seeds=seeds)
                (response.row,) = engine.submit(request, params, adapter).rows

    def pause(self) -> None:
        for response in self._responses:
            if response.row:
                response.row.cancelled, response.row = True, None

    def close(self) -> None:
        self.pause()
        if self._request.images:
            shutil.rmtree(self._images, ignore_errors=True)

    def result(self) -> bytes | None:
        """Take in the engine's new tokens, and return the result if every response has ended."""
        for response in self._responses:
            self._advance(response)
        if self._result is None or any(each.stop_reason is None for each in self._responses):
            return None
        for each in self._responses:
            self._result.sequences.add(
                stop_reason=each.stop_reason,
                tokens=wire.packed(each.tokens, "<i4"),
                logprobs=wire.packed(each.logprobs, "<f4"),
                topk_sampled_logprobs=_top_k(each.top_tokens, each.top_logprobs),
            )
        return self._result.SerializeToString()

    def _advance(self, response: _Response) -> None:
        while (row := response.row) and response.stop_reason is None:
            if row.error:
                raise row.error
            if (index := len(response.tokens) - response.start) == len(row.tokens):
                return
            response.tokens.append(row.tokens[index])
            response.logprobs.append(row.logprobs[index])
            response.top_tokens += row.top_tokens[index : index + 1]
            response.top_logprobs += row.top_logprobs[index : index + 1]
            if row.tokens[index] in self._params.stop_ids or self._has_stop_text(response.tokens):
                response.stop_reason, row.cancelled = pb.STOP_REASON_STOP, True
            elif len(response.tokens) == self._params.max_new_tokens:
                response.stop_reason = pb.STOP_REASON_LENGTH

    def _has_stop_text(self, tokens: list[int]) -> bool:
        if not self._stop_texts:
            return False
        # A token has at least one byte. One more is read, since the first may lose its space.
        count = 1 + max(len(stop.encode()) for stop in self._stop_texts)
        text = self._base.spec.tokenizer.decode(tokens[-count:], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in self._stop_texts)

    def _score_prompt(self, engine: LocalEngine, adapter: Adapter | None) -> pb.SampleResponse:
        asked, prompt, result = self._asked, self._request.prompt, pb.SampleResponse()
        top, last = asked.topk_prompt_logprobs, asked.prompt_logprobs_last_n
        if last and (last >= len(prompt) or not asked.prompt_logprobs):
            raise InputError("prompt_logprobs_last_n needs prompt logprobs, and a longer prompt.")
        if not (asked.prompt_logprobs or top or asked.target_prompt_logprobs):
            return result
        others, cells = self._other_targets()
        targets = torch.tensor(np.column_stack([np.array(prompt[1:], np.int64), others.clip(0)]))
        targets = targets if asked.target_prompt_logprobs else targets[-(last or len(prompt)) :]
        scores = engine.score_prompt(self._request, targets, top, adapter)
        shown = last or len(targets)

        def padded(values: torch.Tensor, filler: float) -> wire.Array:
            whole = np.full((len(prompt), *values.shape[1:]), filler)
            whole[len(prompt) - shown :] = values[len(values) - shown :].numpy()
            return whole

        if asked.prompt_logprobs:
            result.prompt_logprobs = wire.packed(padded(scores.logprobs[:, 0], np.nan), "<f4")
        if table := _top_k(padded(scores.top_tokens, 0), padded(scores.top_logprobs, _EMPTY_CELL)):
            result.topk_prompt_logprobs.CopyFrom(table)
        if given := asked.target_prompt_logprobs:
            values = wire.packed(np.where(others < 0, 0, scores.logprobs[:, 1:])[cells], "<f4")
            tensor = result.target_prompt_logprobs
            tensor.MergeFrom(pb.Tensor(dense=values, dtype=pb.DTYPE_FLOAT32, shape=given.shape))
            if given.sparse_crow_indices is not None:
                tensor.sparse_csr.values = values
                tensor.sparse_csr.crow_indices = wire.packed(given.sparse_crow_indices, "<i8")
                tensor.sparse_csr.col_indices = wire.packed(given.sparse_col_indices, "<i8")
        return result

    def _other_targets(self) -> tuple[wire.Array, Any]:
        """Return `target_prompt_logprobs` with -1 where it asks for nothing, and its cells."""
        rows = len(self._request.prompt) - 1
        if (given := self._asked.target_prompt_logprobs) is None:
            return np.zeros((rows, 0), np.int64), ...
        try:
            dense = np.full(wire.checked_shape(given.shape), -1)
            cells: Any = tuple(np.indices(dense.shape).reshape(2, -1))
            if given.sparse_crow_indices is not None:
                parts = given.sparse_crow_indices, given.sparse_col_indices or []
                cells = wire.sparse_cells(*(np.array(part, np.int64) for part in parts))
            dense[cells] = given.data
            if len(dense) == rows and dense.max(initial=0) < self._base.spec.vocabulary:
                return dense, cells
        except (ValueError, LookupError):
            pass
        raise InputError(f"target_prompt_logprobs must be [{rows}, K], of token ids or -1.")


def _top_k(tokens: Any, logprobs: Any) -> pb.TopkLogprobs | None:
    if not np.size(tokens):
        return None
    length, k = np.shape(tokens)
    ids, values = wire.packed(tokens, "<i4"), wire.packed(logprobs, "<f4")
    return pb.TopkLogprobs(token_ids=ids, logprobs=values, k=k, length=length)
