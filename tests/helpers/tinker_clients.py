"""Tinker's real SDK, pointed at a server of the test's own."""

import io
import os
import tarfile
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import httpx
import numpy as np
import peft
import tinker
import torch
from safetensors.torch import load_file
from tinker import types

from burnish.server.tinker.worker import TinkerWorker
from tests.helpers import reference
from tests.helpers.job_servers import CannedPlanner, local

KEYS = {"ada": "ada-0123456789abcdef", "bob": "tml-bob-0123456789abcdef"}
PAIRS = reference.random_pairs()
ADAM = types.AdamParams(learning_rate=1e-2, eps=1e-8)


class WorkerThread:
    """It stands in for the worker's process, whose imports take longer than these tests."""

    def __init__(self, environment, niceness, descriptors):
        self._descriptor = os.dup(descriptors[0])

    def start(self, task, hear):
        def serve():
            with suppress(EOFError, OSError):
                TinkerWorker(*task.args[:-1], self._descriptor).serve()

        threading.Thread(target=serve, daemon=True).start()

    def end(self):
        pass


@contextmanager
def pointed_at(url):
    """Without these variables, the SDK would call its vendor."""
    with mock.patch.dict(os.environ, TINKER_BASE_URL=url, TINKER_TELEMETRY="0"):
        yield


@contextmanager
def tinker_server(folder, model, **settings):
    settings = {"keys": KEYS, "tinker_precision": "fp32"} | settings
    with (
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
        local(folder, model, listen=True, planner=CannedPlanner, **settings) as server,
        pointed_at(server.url),
        mock.patch("burnish.server.borrowed.ChildProcess", WorkerThread),
    ):
        yield server


def api_key(name):
    return "tml-" + KEYS[name].removeprefix("tml-")


def service_for(name="ada"):
    return tinker.ServiceClient(api_key=api_key(name))


def rest_for(name="ada"):
    """The SDK reuses the connections of an equal address and key, so the address is given."""
    return tinker.RestClient(base_url=os.environ["TINKER_BASE_URL"], api_key=api_key(name))


def new_client(service, model="tiny", rank=4, seed=0, **options):
    return service.create_lora_training_client(model, rank, seed, **options).result()


def datum(tokens, **inputs):
    tensors = {k: types.TensorData.from_numpy(np.asarray(v)) for k, v in inputs.items()}
    return types.Datum(model_input=types.ModelInput.from_ints(tokens), loss_fn_inputs=tensors)


def supervised(pairs=PAIRS):
    return [
        datum(
            [*p, *r][:-1],
            target_tokens=[*p, *r][1:],
            weights=np.float32([0] * (len(p) - 1) + [1] * len(r)),
        )
        for p, r in pairs
    ]


def train(client, data=None, steps=1, adam=ADAM):
    for _ in range(steps):
        passed = client.forward_backward(data or supervised(), "cross_entropy")
        client.optim_step(adam).result()
    return passed.result()


def download(server, path, folder, key="ada"):
    """Unpack a checkpoint's adapter, fetched by a link that needs no key."""
    run, name = path.removeprefix("tinker://").split("/", 1)
    route = f"/api/v1/training_runs/{run}/checkpoints/{name}/external_weights_urls"
    links = server.client.get(route, headers={"authorization": f"Bearer {KEYS[key]}"}).json()
    with tarfile.open(fileobj=io.BytesIO(httpx.get(links["archive"]).content)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def weights_at(server, path, folder, key="ada"):
    return load_file(download(server, path, folder, key) / "adapter_model.safetensors")


def weights_of(server, client, folder, key="ada"):
    """Return the adapter's weights as one vector."""
    path = client.save_weights_external("now").result().path
    weights = weights_at(server, path, folder, key)
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def plain_copy(server, client, folder, model=None):
    """Return the client's model as PEFT loads its download, in float64."""
    download(server, client.save_weights_external("now").result().path, folder)
    base = model or reference.plain_model(server.model)
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).double().eval()


def plain_table(model, tokens, temperature=1.0):
    return (model(input_ids=torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1)
