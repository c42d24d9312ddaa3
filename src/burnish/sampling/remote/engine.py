"""Sample from a model in training on vLLM or SGLang, which get its weights before each use."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from burnish.models.moe.routing import find_routers
from burnish.models.shape import meta_model
from burnish.sampling import Request, Response, SamplingParams, Session
from burnish.sampling.remote import CLIENTS
from burnish.sampling.remote.adapter_check import check_adapter
from burnish.sampling.remote.checks import EngineSpec
from burnish.sampling.remote.client import ImagePrompt, WeightSnapshot
from burnish.sampling.remote.images import image_prompt
from burnish.sampling.remote.launch import open_pool
from burnish.sampling.remote.pool import ReplicaPool
from burnish.sampling.remote.probe import Probe
from burnish.sampling.remote.replica import EngineFailure, Replica
from burnish.sampling.remote.session import RemoteSession
from burnish.sampling.remote.transfer import Transfer
from burnish.sampling.remote.weight_sync import ServedModel, WeightSync
from burnish.utils.errors import InputError

log = logging.getLogger(__name__)


class RemoteEngine:
    def __init__(
        self, spec: EngineSpec, model: ServedModel, slots: int, closing: ExitStack
    ) -> None:
        self.spec, self._model, self._slots = spec, model, slots
        self.sync = spec.sync
        """The route by which the weights go."""
        self.weight_sync = WeightSync(spec, model)
        closing.callback(self.weight_sync.clear)
        self._servers = closing.enter_context(ExitStack())
        self._transfer: Transfer | None = None
        self._pool: ReplicaPool | None = None
        self._checked: set[SamplingParams] = set()
        self._route_checked = self._adapter_checked = self._lacked_routing = False
        routers = find_routers(meta_model(spec.model)) if spec.model.replays_routing else None
        self._routing = routers[1] if routers else None
        self._probe = Probe(spec, model)

    @property
    def keeps_copy(self) -> bool:
        """Whether the weights that the servers hold are in a folder, and can come from one."""
        return self.sync == "disk" or self.spec.model.settings.lora is not None

    @contextmanager
    def serving(
        self, version: int, params: SamplingParams | None, stored: tuple[Path, int] | None
    ) -> Iterator[Session]:
        """Send the model's weights, or `stored` ones with their version, and take requests.

        The weights are sent each time. Their version does not show that a server has lost them in
        its sleep, or that the trainer has gone back to a checkpoint.
        """
        sleeps, params = self.spec.sleeps, params or self.spec.params
        assert params is not None
        if reason := CLIENTS[self.spec.config.name].unsupported_sampling(params):
            raise InputError(f"{reason}.")
        copy, version = stored or (None, version)
        send = self._send if self._route_checked else self._send_first
        pool, weights = send(version, copy, params)
        if not stored and (kind := replace(params, max_new_tokens=1)) not in self._checked:
            self._probe.check_logprobs_mode(pool, weights, params)
            self._probe.check_model(pool, weights, params)
            self._checked.add(kind)
            self._model.make_room(release_cache=False)  # The check brought its weights back.
        if weights.is_adapter and not self._adapter_checked:
            scratch = weights.folder.parent
            self._adapter_checked = check_adapter(pool, weights, self._probe.tokens[0], scratch)
        session = RemoteSession(pool, weights, self._with_images, self._with_checked_routing)
        yield session
        session.drain()  # The weights must not change under a request.
        if sleeps:
            pool.sleep()

    def _with_images(self, request: Request) -> ImagePrompt:
        self.spec.check_images()
        assert self.spec.model.processor is not None
        return image_prompt(request, self.spec.model.processor)

    def _with_checked_routing(self, request: Request, response: Response) -> Response:
        tokens = len(request.prompt) + len(response.tokens) - 1
        routing = self._routing.checked(response.routing, tokens) if self._routing else None
        if self._routing and routing is None and not self._lacked_routing:
            self._lacked_routing = True
            log.warning(
                "A response from %s came %s, so it is trained with the trainer's own. Replaying "
                "needs vLLM with --enable-return-routed-experts. Or set model.router_replay=false.",
                self.spec.config.name,
                "without its routing" if response.routing is None else "with impossible routing",
            )
        return replace(response, routing=routing)

    def _send(
        self, version: int, copy: Path | None, params: SamplingParams, zeros: bool = False
    ) -> tuple[ReplicaPool, WeightSnapshot]:
        sleeps = self.spec.sleeps
        weights = self.weight_sync.publish(version, self.sync, copy)
        self._model.make_room(release_cache=sleeps)  # Servers wake into what torch keeps cached.
        self._pool = pool = self._pool or self._connect(weights, params)
        if self._transfer:
            self._transfer.send(weights, pool.replicas, sleeps, zeros, retry=self._route_checked)
            self._model.make_room(release_cache=sleeps)
        else:
            pool.load(weights, wake=sleeps)
        return pool, weights

    def _resend(self, replica: Replica) -> WeightSnapshot:
        assert self._transfer is not None
        weights = self.weight_sync.publish(self._model.version, self.sync)
        self._transfer.send(weights, [replica], retry=True)
        self._model.make_room(release_cache=False)
        return weights

    def _send_first(
        self, version: int, copy: Path | None, params: SamplingParams
    ) -> tuple[ReplicaPool, WeightSnapshot]:
        """Check the route on the way. If `auto` chose it, go on by disk when it fails."""
        engine = self.spec.config
        try:
            if not self.keeps_copy:
                self._probe.check_zeros(*self._send(version, None, params, zeros=True))
            pool, weights = self._send(version, copy, params)
            if weights.is_streamed:
                self._probe.check_arrival(pool, weights)
        except EngineFailure as error:
            is_absent = engine.url and not self._pool
            if engine.sync != "auto" or self.sync == "disk" or is_absent:
                raise
            log.warning(
                "engine.sync: the weights go by disk, since %s failed: %s. Setting it to disk "
                "skips this trial.",
                *(self.sync, error.reason),
            )
            self._give_up_route()
            pool, weights = self._send(version, copy, params)
        log.info("The servers get the weights by %s.", self.sync)
        self._route_checked = True
        return pool, weights

    def _give_up_route(self) -> None:
        if self._transfer:
            self._transfer.close()
        self.sync, self._transfer = "disk", None
        if self.spec.config.starts_servers:  # They may hang, and were not started to read a disk.
            self._servers.close()
            self._pool = None

    def _connect(self, weights: WeightSnapshot, params: SamplingParams) -> ReplicaPool:
        spec = self.spec
        pool = open_pool(
            spec.config,
            spec.model,
            spec.hardware,
            self._servers,
            owner=weights.owner,
            slots=self._slots,
            longest=spec.longest,
            log_dir=spec.folder,
            weights=weights,
            sampling=params,
            context=spec.context,
            sleeps=spec.sleeps,
            shares_gpus=spec.shares_gpus,
            returns_routing=self._routing is not None,
        )
        if weights.is_streamed:
            self._transfer = Transfer(spec, weights.route, pool, self._model.buckets)
            self._servers.callback(self._transfer.close)
            pool.resend = self._resend
        return pool
