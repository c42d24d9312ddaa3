"""The process that holds one base model, with every session's adapters on it.

The server sends calls, each with an `id`, a `method` and `arguments`, and gets a `result` for each.
This process says what memory it will `need`, which the server `grants` or not.
"""

import logging
import secrets
import time
from collections import deque
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from burnish.models.runtime import release_memory
from burnish.models.save import write_model
from burnish.server.tinker import schemas
from burnish.server.tinker.client import TrainingClient, lora_settings
from burnish.server.tinker.memory import Memory
from burnish.server.tinker.sample import Sample
from burnish.server.tinker.samplers import Samplers
from burnish.server.tinker.schemas import ClientSpec, SamplerSpec
from burnish.trainer import SharedBase
from burnish.utils.errors import BurnishError, InputError, report_write_errors

log = logging.getLogger(__name__)


class TinkerWorker:
    def __init__(self, location: str, precision: str, scratch: Path, descriptor: int) -> None:
        self._location, self._precision, self._scratch = location, precision, scratch
        self._pipe = Connection(descriptor)
        self._calls: deque[dict[str, Any]] = deque()
        self._clients: dict[str, TrainingClient] = {}

    def serve(self) -> None:
        """Each client has one call here at a time, so they take turns. Sampling gets equal time."""
        while True:
            while self._pipe.poll() or not (self._calls or self._is_sampling):
                self._calls.append(self._pipe.recv())
            started = time.monotonic()
            for call in [call for call in self._calls if call["method"] == "sample"]:
                self._calls.remove(call)
                self._run(**call)
            if self._calls:
                self._run(**self._calls.popleft())
            deadline = 2 * time.monotonic() - started
            while self._is_sampling:
                self._samplers.step()
                if time.monotonic() > deadline:
                    break

    def create(self, spec: ClientSpec, state: tuple[Path, bool] | None) -> dict[str, int]:
        """Return the sizes of its checkpoints."""
        estimate = self._memory.estimate(self._base.spec_with(lora_settings(self._base, spec.lora)))
        self._samplers.free_caches()  # What a long sample has left would stand in its way.
        self._memory.claim_client(spec.id, estimate)
        try:
            client = TrainingClient(self._base, spec, self._memory)
            if state:
                folder, with_optimizer = state
                self._base.check_adapter(folder)
                trainer = client.trainer
                (trainer.load_state if with_optimizer else trainer.load_weights)(folder)
            elif spec.parked.is_dir():
                client.unpark()
        except BaseException:
            self._memory.release(spec.id)
            raise
        self._clients[spec.id] = client
        return {"adapter": estimate.saved_model, "state": estimate.saved_checkpoint}

    def forward_backward(self, spec: ClientSpec, body: bytes) -> bytes:
        if self._base.hardware.device.type != "cpu":
            self._samplers.free_caches()
        return self._client(spec).forward_backward(body)

    def optim_step(self, spec: ClientSpec, params: schemas.AdamParams) -> dict[str, float]:
        return self._client(spec).optim_step(params)

    def save(self, spec: ClientSpec, folder: Path, kind: str) -> None:
        trainer = self._client(spec).trainer
        (trainer.save_state if kind == "weights" else trainer.save_model)(folder)
        if kind == "sampler_weights":
            self._samplers.remember(folder, trainer.worker.policy)

    def snapshot(self, spec: ClientSpec, folder: Path, is_inflight: bool) -> None:
        """Write the adapter alone, and without waiting for the disk, since it comes every step."""
        policy = self._client(spec).trainer.worker.policy
        with report_write_errors(folder):
            write_model(policy.model, folder)
        self._samplers.remember(folder, policy)
        if is_inflight:
            self._samplers.follow(spec.id, folder)

    def cancel_samples(self, session: str) -> None:
        if self._is_sampling:
            self._samplers.cancel(session, InputError("The session has ended."))

    def release(self, spec: ClientSpec, parks: bool) -> None:
        if client := self._clients.pop(spec.id, None):
            self._memory.release(spec.id)
            with client.trainer:
                if parks:
                    client.park()

    def park_all(self) -> None:
        for client in [*self._clients.values()]:
            try:
                self.release(client.spec, parks=True)
            except (BurnishError, OSError) as error:  # The others can still be saved.
                log.error("%s could not be saved: %s", client.spec.id, error)

    @cached_property
    def _base(self) -> SharedBase:
        return SharedBase(self._location, precision=self._precision)

    @cached_property
    def _memory(self) -> Memory:
        return Memory(self._base, self._borrow)

    @cached_property
    def _samplers(self) -> Samplers:
        return Samplers(self._base, self._memory, self._reply)

    @property
    def _is_sampling(self) -> bool:
        return "_samplers" in vars(self) and self._samplers.is_busy

    def _client(self, spec: ClientSpec) -> TrainingClient:
        if spec.id not in self._clients:
            if not spec.parked.is_dir():
                raise BurnishError("This training client has been lost. Go on from a checkpoint.")
            self.create(spec, None)
        return self._clients[spec.id]

    def _add_sample(self, id: int, spec: SamplerSpec, asked: schemas.Sample) -> None:
        images = self._scratch / f"tinker-{spec.session}" / secrets.token_hex(8)
        self._samplers.add(id, Sample(self._base, spec, asked, images))

    def _run(self, id: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            if method == "sample":
                self._add_sample(id, *arguments)
            else:
                self._reply(id, getattr(self, method)(*arguments))
        except Exception as error:
            self._reply(id, error)

    def _reply(self, id: int, result: Any) -> None:
        """Send an error as a plain one, whose type the server can load without torch."""
        match result:
            case torch.AcceleratorError():  # The device is of no more use to this process.
                raise result
            case BurnishError():
                kind = InputError if isinstance(result, InputError) else BurnishError
                result = kind(str(result).removeprefix("model.name: "))
            case torch.OutOfMemoryError() | MemoryError():
                result = BurnishError("The model ran out of memory. Use shorter sequences.")
                release_memory()
            case Exception():
                log.error("A call failed.", exc_info=result)
                result = BurnishError("The model failed. The server's log has the cause.")
        self._pipe.send({"id": id, "result": result})

    def _borrow(self, total: int) -> bool:
        self._pipe.send({"need": total, "is_first": "_memory" not in vars(self)})
        while "grants" not in (message := self._pipe.recv()):
            self._calls.append(message)
        return bool(message["grants"])
