"""Stand-ins for vLLM and SGLang on loopback, each backed by a plain transformers model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

from tests import tiny


class StandInEngine(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, kind, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.kind, self.url = kind, f"http://127.0.0.1:{self.server_port}"
        self.model = tiny.plain(folder).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.refuses = lambda body: None
        """Gives the status with which a request is to fail, if any."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, route, body):
        match self.kind, route:
            case _, "/v1/models":
                return {"data": [{"id": "tiny", "owned_by": self.kind, "max_model_len": 512}]}
            case "vllm", "/tokenize":
                return {"tokens": self.tokenizer(body["prompt"]).input_ids}
            case "vllm", "/v1/completions":
                pairs = zip(body["prompt"][1:], self._logprobs(body["prompt"])[1:], strict=True)
                entries = [{str(token): {"logprob": logprob}} for token, logprob in pairs]
                return {"choices": [{"prompt_logprobs": [None, *entries]}]}
            case "sglang", "/generate":
                tokens = body.get("input_ids") or self.tokenizer(body["text"]).input_ids
                start = body["logprob_start_len"]
                pairs = zip(
                    [None, *self._logprobs(tokens)[start + 1 :]], tokens[start:], strict=True
                )
                return {"meta_info": {"input_token_logprobs": [[*pair, None] for pair in pairs]}}

    @torch.no_grad()
    def _logprobs(self, tokens):
        table = self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return [None, *table[range(len(tokens) - 1), tokens[1:]].tolist()]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        status = self.server.refuses(body)
        answer = None if status else self.server.answer(self.path, body)
        content = json.dumps(answer).encode()
        self.send_response(status or (200 if answer else 404))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
