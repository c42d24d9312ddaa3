"""Stand-ins for vLLM and SGLang on loopback, each backed by a plain transformers model.

Routes, fields, defaults and quirks follow the source of vLLM 0.30 and SGLang 1.0.1. They draw a
token from a seed as the local engine does, so that a run on one must equal a local run.
"""

import base64
import io
import json
import shutil
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import peft
import PIL.Image
import torch
import transformers
from safetensors.torch import load_file, save_file

from burnish.config.model import ModelConfig
from burnish.models import open_model
from tests.helpers import tiny, vision
from tests.helpers.fake_transfers import SglangReceiver, VllmReceiver


class Refusal(Exception):
    def __init__(self, status, message=""):
        self.status, self.message = status, message


class StandInEngine(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, kind, folder, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.kind, self.folder, self.url = kind, folder, f"http://127.0.0.1:{self.server_port}"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.refuses = lambda body: None
        """Gives the status with which a request is to fail, if any."""
        self.before = lambda route, body: None
        """Called first. It may wait, or raise a `Refusal`."""
        self.ignored = set()
        """Routes that answer as usual, and do nothing."""
        self.tempered = kind == "sglang"
        """vLLM's processed_logprobs; SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB."""
        self.context, self.own_stop, self.keeps_weights_asleep = 512, tiny.EOS, True
        self.applies_adapters = True
        """vLLM loads an adapter whose names match none of its layers, and computes the base."""
        self.routed_experts = None
        """With this function, it reports what that makes of the routing, as vLLM does if asked."""
        self.key, self.revision = None, None
        """SGLang's for all routes, or vLLM's for those under /v1; the Hub revision of vLLM."""
        self.gpus, self.backend = [0], None
        """The GPU of each of its ranks, and the backend in vLLM's --weight-transfer-config."""
        self.routes, self.lock = [], threading.RLock()
        self.restart()

    def restart(self):
        with self.lock:
            self.model, self.adapters, self.label = _load(self.folder), {}, "default"
            self.cache, self.asleep, self.path = {}, False, self.folder
            self.receiver = (VllmReceiver if self.kind == "vllm" else SglangReceiver)(self)

    def take(self, tensors):
        """Compute with these tensors of a checkpoint. Any that is missing is random."""
        with TemporaryDirectory() as scratch:
            folder = shutil.copytree(self.folder, Path(scratch, "model"))
            stored = load_file(path := folder / "model.safetensors")
            assert {*tensors} <= {*stored}, f"no parameter for {sorted({*tensors} - {*stored})}"
            taken = {
                k: tensors.get(k, torch.randn_like(v)).view(v.shape) for k, v in stored.items()
            }
            save_file(taken, path, {"format": "pt"})
            self.model = _load(str(folder))

    def take_adapter(self, name, config, tensors):
        with TemporaryDirectory() as folder:
            Path(folder, "adapter_config.json").write_text(json.dumps(config))
            save_file(tensors, Path(folder, "adapter_model.safetensors"))
            self._change_adapters("/load_lora_adapter", {"lora_name": name, "lora_path": folder})

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, route, body):
        self.before(route, body)
        self.routes.append(route)
        if status := self.refuses(body):
            raise Refusal(status)
        if route == "/v1/models":
            names = [{"id": name, "parent": "tiny"} for name in [*self.adapters]]
            card = {"id": "tiny", "owned_by": self.kind, "max_model_len": self.context}
            card["root"] = self.folder if self.kind == "vllm" else self.path
            return {"data": [card, *names]}
        if route in self.ignored:
            return {"success": True, "results": []}
        with self.lock, torch.no_grad():
            if receive := getattr(self.receiver, route[1:], None):
                try:
                    return receive(**body)
                except Exception as error:
                    raise Refusal(self.receiver.failure, repr(error)) from None
            return self._vllm(route, body) if self.kind == "vllm" else self._sglang(route, body)

    def _vllm(self, route, body):
        match route:
            case "/tokenize":
                return {"tokens": self.tokenizer(body["prompt"]).input_ids}
            case "/v1/completions" if "prompt_logprobs" in body:
                pairs = zip(body["prompt"][1:], self._logprobs(body["prompt"])[1:], strict=True)
                entries = [{str(token): {"logprob": logprob}} for token, logprob in pairs]
                return {"choices": [{"prompt_logprobs": [None, *entries]}]}
            case "/v1/completions":
                return {"choices": [self._completion(body)]}
            case "/inference/v1/generate":
                return self._with_images(body)
            case "/collective_rpc":
                assert body["method"] == "reload_weights"
                self.model = _load(body["kwargs"]["weights_path"])
                return {"results": [None]}
            case "/reset_prefix_cache":
                self.cache.clear()
                return {"success": True}
            case "/reset_encoder_cache":
                return None
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/weight_info":
                return {"weight_version": self.label}
            case "/server_info":
                return {"vllm_config": f"revision={self.revision}, tokenizer_revision=None, "}
            case "/is_sleeping":
                return {"is_sleeping": self.asleep}
            case "/sleep" | "/wake_up":
                self._set_asleep(route == "/sleep")
            case _:
                self._change_adapters(route.removeprefix("/v1"), body)
        return None

    def _completion(self, body):
        if body["model"] not in ("tiny", *self.adapters):
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        stops = {*body["stop_token_ids"], *(() if body.get("ignore_eos") else [self.own_stop])}
        tokens, logprobs = self._generate(
            body["model"], body["prompt"], body, body["seed"], body["max_tokens"], stops
        )
        ending = "stop" if tokens[-1] in stops else "length"
        return {
            "token_ids": tokens if body.get("return_token_ids") else None,
            "logprobs": {"token_logprobs": logprobs},
            "finish_reason": ending,
            "routed_experts": self.routed_experts and self._routing(body, tokens),
        }

    def _with_images(self, body):
        """It expands each image's token with the model's own processor."""
        urls = (part["url"].partition("base64,")[2] for part in body["content_parts"])
        pictures = [PIL.Image.open(io.BytesIO(base64.b64decode(url))) for url in urls]
        processor = open_model(ModelConfig(name=self.folder)).processor.hf_processor
        text, asked = self.tokenizer.decode(body["token_ids"]), body["sampling_params"]
        inputs = processor(text=[text], images=[pictures], add_special_tokens=False)
        prompt, stops = [*map(int, inputs["input_ids"][0])], asked["stop_token_ids"]
        tokens, logprobs = self._generate(
            body["model"], prompt, asked, asked["seed"], asked["max_tokens"], stops, pictures
        )
        choice = {
            "token_ids": tokens,
            "logprobs": {"content": [{"logprob": logprob} for logprob in logprobs]},
            "finish_reason": "stop" if tokens[-1] in stops else "length",
        }
        return {"choices": [choice], "prompt_token_ids": body["return_token_ids"] and prompt}

    def _routing(self, body, tokens):
        """A .npy file in base64, with a row for each token but the last."""
        model, chosen = self.adapters.get(body["model"], self.model), []
        with ExitStack() as hooks:
            for router in (m for m in model.modules() if type(m).__name__.endswith("Router")):
                hooks.enter_context(router.register_forward_hook(lambda *c: chosen.append(c[2][2])))
            model(torch.tensor([[*body["prompt"], *tokens[:-1]]]))
        routing = torch.stack(chosen, 1).numpy().astype(np.uint8)
        np.save(file := io.BytesIO(), self.routed_experts(routing))
        return base64.b64encode(file.getvalue()).decode()

    def _sglang(self, route, body):
        match route:
            case "/generate" if "logprob_start_len" in body:
                tokens = body.get("input_ids") or self.tokenizer(body["text"]).input_ids
                start = body["logprob_start_len"]
                pairs = zip(
                    [None, *self._logprobs(tokens)[start + 1 :]], tokens[start:], strict=True
                )
                return {"meta_info": {"input_token_logprobs": [[*pair, None] for pair in pairs]}}
            case "/generate":
                return self._generation(body, body["sampling_params"])
            case "/update_weights_from_disk":
                self.model, self.label = _load(body["model_path"]), body["weight_version"]
                self.path = body["model_path"]
                self.cache = {} if body.get("flush_cache", True) else self.cache
                return {"success": True}
            case "/model_info":
                return {"weight_version": self.label, "model_path": self.path}
            case "/server_info":
                return {
                    "model_path": self.folder,
                    "weight_version": "default",
                    "tp_size": len(self.gpus),
                    "pp_size": 1,
                    "enable_memory_saver": True,
                    "enable_weights_cpu_backup": self.keeps_weights_asleep,
                }
            case "/release_memory_occupation" | "/resume_memory_occupation":
                self._set_asleep(route == "/release_memory_occupation")
            case _:
                self._change_adapters(route, body)
        return None

    def _generation(self, body, asked):
        if (adapter := body.get("lora_path")) not in (None, *self.adapters):
            raise Refusal(400, f"Got LoRA adapter that has never been loaded: {adapter}")
        if asked["top_k"] < 1 and asked["top_k"] != -1:
            raise Refusal(400, "top_k must be -1 (disable) or at least 1")
        stops = () if asked.get("ignore_eos") else {*asked["stop_token_ids"], self.own_stop}
        seed, limit = asked["sampling_seed"], asked["max_new_tokens"]
        tokens, logprobs = self._generate(adapter, body["input_ids"], asked, seed, limit, stops)
        info = {
            "finish_reason": {"type": "stop" if tokens[-1] in stops else "length"},
            "weight_version": self.label,
            "output_token_logprobs": [[*pair, None] for pair in zip(logprobs, tokens, strict=True)],
        }
        return {"output_ids": tokens, "meta_info": info}

    def _change_adapters(self, route, body):
        if route not in ("/load_lora_adapter", "/unload_lora_adapter"):
            raise Refusal(404)
        if ((name := body["lora_name"]) in self.adapters) == (route == "/load_lora_adapter"):
            raise Refusal(400, f"{name} is loaded already, or does not exist")
        if self.adapters.pop(name, None) is None:
            self.adapters[name] = _load(self.folder, self.applies_adapters and body["lora_path"])

    def _set_asleep(self, asleep):
        """It wakes with the weights that it was started on, as some versions of vLLM did."""
        if self.asleep and not asleep:
            self.model = _load(self.folder)
        self.asleep = asleep

    def _generate(self, adapter, prompt, asked, seed, limit, stops, pictures=()):
        if self.receiver.paused or self.receiver.tensors is not None:
            raise Refusal(400, "in the middle of a weight update")
        if self.asleep or len(prompt) + limit > self.context:
            raise Refusal(400, "asleep, or beyond the context")
        model, chance = self.adapters.get(adapter, self.model), np.random.default_rng(seed)
        tokens, logprobs = [], []
        while len(tokens) < limit and not (tokens and tokens[-1] in stops):
            key = adapter, *prompt, *tokens  # A prefix cache, which outlives a change of weights.
            if pictures:  # Its key does not tell them apart, so nothing is read from the cache.
                logits = vision.plain_logits(model, self.folder, prompt, pictures, tokens)
                self.cache[key] = logits[-1].double()
            elif key not in self.cache:
                self.cache[key] = model(torch.tensor([key[1:]])).logits[0, -1].double()
            token, logprob = self._draw(self.cache[key], asked, chance.random())
            tokens.append(token)
            logprobs.append(logprob)
        return tokens, logprobs

    def _draw(self, logits, asked, uniform):
        """A setting that is not sent takes a checkpoint's default, which here is top_k=1."""
        tempered = kept = logits / (asked["temperature"] or 1)
        if allowed := asked.get("allowed_token_ids"):
            kept = torch.full_like(logits, -torch.inf)
            kept[allowed] = tempered[allowed]
        if (top_k := asked.get("top_k", 1)) > 0:
            kept = transformers.TopKLogitsWarper(top_k)(None, kept[None])[0]
        if asked["top_p"] < 1:
            kept = transformers.TopPLogitsWarper(asked["top_p"])(None, kept[None])[0]
        drawn = torch.searchsorted(kept.softmax(-1).cumsum(-1), uniform, right=True)
        token = int(drawn if asked["temperature"] else logits.argmax())
        reported = (kept if self.kind == "vllm" else tempered) if self.tempered else logits
        return token, reported.log_softmax(-1)[token].item()

    def _logprobs(self, tokens):
        table = self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return [None, *table[range(len(tokens) - 1), tokens[1:]].tolist()]


_LOADING = threading.Lock()  # transformers changes global state as it loads.


def _load(folder, adapter=None):
    with _LOADING:
        reads_images = Path(folder, "preprocessor_config.json").exists()
        model = vision.plain_model(folder).float() if reads_images else tiny.plain(folder)
        return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        own = self.server
        is_guarded = own.key and (own.kind == "sglang" or self.path.startswith("/v1"))
        try:
            if is_guarded and self.headers["Authorization"] != f"Bearer {own.key}":
                raise Refusal(401, "Unauthorized")
            status, answer = 200, self.server.answer(self.path, body)
        except Refusal as refusal:
            status, answer = refusal.status, refusal.message or None
        content = b"" if answer is None else json.dumps(answer).encode()
        with suppress(ConnectionError):  # The client may have given up.
            self.send_response(status)
            self.send_header("Content-Type", "application/json" if content else "text/plain")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
