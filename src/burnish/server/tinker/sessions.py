"""The live sessions, with their training clients and samplers. They last until the server stops."""

import asyncio
import logging
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from burnish.server.quota import bytes_in
from burnish.server.service import Service
from burnish.server.tinker import schemas
from burnish.server.tinker.checkpoints import SCHEME, path_of
from burnish.server.tinker.futures import Futures, Order, Result
from burnish.server.tinker.host import ModelHost
from burnish.server.tinker.schemas import ClientSpec, Lora, SamplerSpec
from burnish.utils.errors import BurnishError, InputError
from burnish.utils.http_error import HTTPError

log = logging.getLogger(__name__)

MAX_SESSIONS, MAX_SAMPLERS = 256, 2**16
MAX_SNAPSHOTS = 16
"""A training client keeps this many unnamed saves for its samplers, by their last use."""
AUTOSAVE, AUTOSAVE_SECONDS = "weights/autosave", 7 * 86400
_STOP_SECONDS, _SWEEP_SECONDS = 60.0, 30.0


@dataclass(eq=False)
class Session:
    id: str
    service: Service
    """This is the service as the session's key sees it."""
    scratch: Path
    last_seen: float = field(default_factory=time.monotonic)
    models: dict[str, "Model"] = field(default_factory=dict)
    samplers: dict[str, "Sampler"] = field(default_factory=dict)

    def add_sampler(self, number: int, sampler: "Sampler") -> dict[str, Any]:
        if len(self.samplers) >= MAX_SAMPLERS:
            raise InputError(f"A session has at most {MAX_SAMPLERS:,} samplers. Start another.")
        self.samplers.setdefault(id := f"{self.id}:sample:{number}", sampler)
        return {"sampling_session_id": id}


@dataclass(eq=False)
class Model:
    """A training client. Its weights and its optimizer are in its host's process."""

    session: Session
    host: ModelHost
    base_model: str
    spec: ClientSpec
    order: Order = field(default_factory=Order)
    snapshots: dict[Path, None] = field(default_factory=dict)  # The least recently used is first.
    inflight: Path | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    has_unsaved_steps: bool = False

    async def forward_backward(self, body: bytes) -> Result:
        return await self.host.call("forward_backward", self.spec, body)

    async def optim_step(self, body: bytes) -> Result:
        params = schemas.OptimStep.model_validate_json(body).adam_params
        metrics = await self.host.call("optim_step", self.spec, params)
        self.has_unsaved_steps = True
        return {"metrics": metrics}

    async def save(self, kind: str, body: bytes) -> Result:
        save, service = schemas.Save.model_validate_json(body), self.session.service
        if kind == "sampler_weights" and save.sampling_session_seq_id is not None:
            sampler = await self._snapshot(save.kind == "inflight")
            return self.session.add_sampler(save.sampling_session_seq_id, sampler)
        name, is_state = f"{kind}/{save.path or save.seq_id}", kind == "weights"
        with suppress(HTTPError):
            if is_state and not save.overwrite:
                taken = path_of(service.checkpoints.get(f"{SCHEME}{self.spec.id}/{name}"))
                raise InputError(f"{taken} exists. Choose another name, or pass overwrite=True.")
        self._check_quota(self.sizes["state" if is_state else "adapter"])
        folder = service.checkpoints.new_folder()
        await self.host.call("save", self.spec, folder, kind)
        path = self._record(name, folder, save.user_metadata, save.ttl_seconds)
        self.has_unsaved_steps &= not is_state
        return {"path": path}

    def autosave(self) -> None:
        """Keep what the worker has parked, under a name that the client has not used itself."""
        self._check_quota(bytes_in([self.spec.parked]))
        saved, name = self.session.service.checkpoints.all(), AUTOSAVE
        while any((each.namespace, each.name) == (self.spec.id, name) for each in saved):
            name += "_"
        self._record(name, self.spec.parked, None, AUTOSAVE_SECONDS)

    def _check_quota(self, size: int) -> None:
        service = self.session.service
        if excess := service.quota.excess(service.key, size):
            raise InputError(excess)

    def _record(self, name: str, folder: Path, metadata: Any, ttl: int | None) -> str:
        service = self.session.service
        details = {"base_model": self.base_model, "user_metadata": metadata}
        checkpoint = service.checkpoints.add(self.spec.id, name, folder, details, ttl)
        service.quota.add(service.key, checkpoint.body["size_bytes"])
        return path_of(checkpoint)

    async def _snapshot(self, is_inflight: bool) -> "Sampler":
        folder = self.spec.scratch / secrets.token_hex(8)
        await self.host.call("snapshot", self.spec, folder, is_inflight)
        self.inflight = folder if is_inflight else self.inflight
        self.snapshots[folder] = None
        if len(self.snapshots) > MAX_SNAPSHOTS:
            del self.snapshots[oldest := next(f for f in self.snapshots if f != self.inflight)]
            shutil.rmtree(oldest, ignore_errors=True)
        return Sampler(self.host, self.base_model, folder, model=self, is_inflight=is_inflight)


@dataclass(frozen=True)
class Sampler:
    host: ModelHost
    base_model: str
    adapter: Path | None = None
    model_path: str | None = None
    model: Model | None = None
    is_inflight: bool = False

    async def sample(self, session: Session, request: schemas.Sample) -> Result:
        model = self.model
        adapter = model.inflight if model and self.is_inflight else self.adapter
        if model and adapter:
            if adapter not in model.snapshots:
                raise InputError(
                    f"A training client keeps only the {MAX_SNAPSHOTS} unnamed snapshots that were "
                    "last used. To keep one for good, use save_weights_for_sampler(name)."
                )
            model.snapshots[adapter] = model.snapshots.pop(adapter)
        elif adapter and not adapter.is_dir():
            raise InputError(f"{self.model_path} has been deleted or replaced.")
        follows = model.spec.id if model and self.is_inflight else None
        spec = SamplerSpec(session.service.key, session.id, adapter, follows)
        return await self.host.call("sample", spec, request)


class Sessions:
    """It is used from the event loop alone. Another key's session is not found."""

    def __init__(self, service: Service) -> None:
        self._service, self.futures = service, Futures(service.redactor.hide)
        self.hosts = {name: ModelHost(service, name) for name in service.settings.models}
        self._sessions: dict[str, Session] = {}
        self._ending: set[asyncio.Task[None]] = set()

    def create(self, service: Service) -> Session:
        if len(self._of_key(service)) >= MAX_SESSIONS:
            raise HTTPError(429, f"A key may have {MAX_SESSIONS} sessions. Close some.")
        id = secrets.token_hex(12)
        self._sessions[id] = Session(id, service, service.scratch / f"tinker-{id}")
        return self._sessions[id]

    def get(self, service: Service, id: str) -> Session:
        """Return the session with this id, or that of this model or sampler."""
        session = self._sessions.get(id.partition(":")[0])
        if session is None or session.service.key != service.key:
            raise HTTPError(
                404,
                "There is no such session. One ends when it is closed or silent, or when the "
                f"server stops. Go on from a checkpoint, such as {SCHEME}MODEL_ID/{AUTOSAVE}.",
            )
        session.last_seen = time.monotonic()
        return session

    def model(self, service: Service, id: str) -> Model:
        if model := self.get(service, id).models.get(id):
            return model
        raise HTTPError(404, f"There is no training client {id!r:.100}.")

    def sampler(self, service: Service, id: str) -> Sampler:
        if sampler := self.get(service, id).samplers.get(id):
            return sampler
        raise HTTPError(404, f"There is no sampler {id!r:.100}.")

    def registered(self, base_model: str) -> str:
        """Return the registered name of a model, which may also be given as its Hub id or path."""
        models = self._service.settings.models
        names = [name for name, location in models.items() if location == base_model]
        if base_model in models or names:
            return base_model if base_model in models else names[0]
        raise InputError(f"base_model: {base_model!r:.200} is not one of {', '.join(models)}.")

    def create_model(
        self,
        session: Session,
        request: schemas.NewModel,
        base_model: str,
        lora: Lora,
        state: tuple[Path, bool] | None = None,
    ) -> dict[str, Any]:
        """`state` is a checkpoint to start from, and whether to load its optimizer too."""
        id, service = f"{session.id}:train:{request.model_seq_id}", session.service
        host = self.hosts[self.registered(base_model)]
        seed = secrets.randbits(62) if lora.seed is None else lora.seed
        lora, scratch = lora.model_copy(update={"seed": seed}), session.scratch / id.split(":")[-1]
        spec = ClientSpec(id, lora, service.checkpoints.new_folder(), scratch)

        async def create() -> Result:
            most = service.settings.tinker_clients
            if sum(len(each.models) for each in self._of_key(service)) >= most:
                raise InputError(
                    f"A key may have {most} training clients at once. Close a ServiceClient, or "
                    "ask the server's operator to raise --tinker-clients."
                )
            if id in session.models:
                raise InputError(f"{id} has been created before.")
            session.models[id] = model = Model(session, host, base_model, spec)
            async with model.order.turn(0):
                try:
                    model.sizes = await host.call("create", spec, state)
                except BurnishError:
                    del session.models[id]
                    raise
                run = {"base_model": base_model, "user_metadata": request.user_metadata}
                service.checkpoints.add_run(id, run | {"lora": lora.model_dump()})
            return {"model_id": id}

        return self.futures.start(f"{id}:0", service.key, create)

    def in_order(
        self,
        service: Service,
        head: schemas.Numbered,
        work: Callable[[Model, bytes], Awaitable[Result]],
        body: bytes,
    ) -> dict[str, Any]:
        """Queue a request of a training client. If it fails, it has still used up its number."""
        model = self.model(service, head.model_id)

        async def run() -> Result:
            async with model.order.turn(head.seq_id):
                return await work(model, body)

        id, is_next = f"{head.model_id}:{head.seq_id}", head.seq_id == model.order.next
        return self.futures.start(id, service.key, run, len(body), is_next)

    def sample(self, service: Service, request: schemas.Sample, size: int) -> dict[str, Any]:
        id = request.sampling_session_id
        work = partial(self.sampler(service, id).sample, self.get(service, id), request)
        answer = self.futures.start(id := f"{id}:{request.seq_id}", service.key, work, size)
        return answer | {"sample_sequence_ids": [f"{id}:{i}" for i in range(request.num_samples)]}

    def end(self, session: Session, saves: bool) -> None:
        """Free a session, once its training clients' requests have run."""
        del self._sessions[session.id]
        self._ending.add(task := asyncio.create_task(self._end(session, saves)))
        task.add_done_callback(self._ending.discard)

    async def watch(self) -> None:
        """End silent sessions, and remove what has expired."""
        service, timeout = self._service, self._service.settings.tinker_timeout
        while True:
            await asyncio.sleep(min(_SWEEP_SECONDS, timeout / 4))
            for session in [*self._sessions.values()]:
                if time.monotonic() - session.last_seen > timeout:
                    self.end(session, saves=True)
            self.futures.forget_expired()
            try:
                for key in (None, *service.settings.keys):
                    service.for_key(key).checkpoints.delete_expired()
            except Exception:  # A full disk must not keep sessions from ending.
                log.exception("Expired checkpoints could not be deleted.")

    async def close(self) -> None:
        for host in self.hosts.values():
            host.is_stopping = True
        for session in [*self._sessions.values()]:
            self.end(session, saves=True)
        if self._ending:
            await asyncio.wait(self._ending, timeout=_STOP_SECONDS)
        for host in self.hosts.values():
            await host.close()

    def _of_key(self, service: Service) -> list[Session]:
        return [each for each in self._sessions.values() if each.service.key == service.key]

    async def _end(self, session: Session, saves: bool) -> None:
        for host in {sampler.host for sampler in session.samplers.values()}:
            with suppress(BurnishError):
                await host.call("cancel_samples", session.id, starts_process=False)
        for model in [*session.models.values()]:
            await model.order.drain()
            keeps = saves and model.has_unsaved_steps
            try:
                await model.host.call("release", model.spec, keeps, starts_process=False)
                if keeps and model.spec.parked.is_dir():
                    model.autosave()
                    continue
            except BurnishError as error:
                log.warning("%s could not be saved: %s", model.spec.id, error)
            shutil.rmtree(model.spec.parked, ignore_errors=True)
        shutil.rmtree(session.scratch, ignore_errors=True)
