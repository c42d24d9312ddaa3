"""Score token ids on a running vLLM or SGLang server, as distillation does with its teacher."""

import math
from collections.abc import Sequence
from typing import Any

import httpx

from burnish.sampling.remote import CLIENTS
from burnish.sampling.remote.client import is_loopback, key_advice, parsing_reply, route_url
from burnish.utils.calls import CallError, public_url
from burnish.utils.calls.http import get_json, http_client, post_json
from burnish.utils.secrets import bearer_key


class LogprobClient:
    """A blocking connection that threads can share. A call that fails raises `CallError`."""

    timeout = 300.0

    def __init__(self, url: str, http: httpx.Client) -> None:
        self._url, self._http = url, http
        self.name = public_url(url)
        with parsing_reply():
            card = get_json(http, route_url(url, "/v1/models"))["data"][0]
            if card["owned_by"] not in CLIENTS:
                raise CallError("is neither a vLLM nor an SGLang server", retry=False)
            self._engine = CLIENTS[card["owned_by"]]
            self.model: str = card["id"]
            self.context: int | None = card.get("max_model_len")

    def tokenize(self, text: str) -> list[int]:
        """Return the text's token ids. The server may put special tokens before them."""
        with parsing_reply():
            return self._engine.tokenize(self._post, self.model, text)

    def logprobs(self, tokens: Sequence[int], start: int) -> list[float]:
        """Return the log-probability of each token from `start` on, which must be at least 1."""
        with parsing_reply():
            scored = self._engine.prompt_logprobs(self._post, self.model, list(tokens), start)
            if [token for token, _ in scored] != list(tokens[start:]):
                raise CallError("scored other tokens than it was sent", retry=False)
            if not all(math.isfinite(logprob) for _, logprob in scored):
                raise CallError("gave a log-probability that is not finite")
        return [logprob for _, logprob in scored]

    def close(self) -> None:
        self._http.close()

    def _post(self, route: str, **body: Any) -> Any:
        return post_json(self._http, route_url(self._url, route), body)


def connect(url: str, key_variable: str | None = None) -> LogprobClient:
    """No key is sent by default, since an engine's is meant for another server."""
    key = bearer_key("method", key_variable)
    http = http_client(LogprobClient.timeout, key, proxies=not is_loopback(url))
    try:
        return LogprobClient(url, http)
    except CallError as error:
        http.close()
        advice = key_advice(error, key_variable, "method.api_key_env to the variable that holds it")
        raise CallError(f"{error}{advice}", error.retry, error.status) from None


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))
