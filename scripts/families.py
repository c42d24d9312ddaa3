"""Try SFT and GRPO, with default LoRA, on a tiny model of every causal family in transformers.

    python -m scripts.families [FAMILY ...]

Losses and gradient norms are compared with those of stock transformers and PEFT, which read one
sequence at a time. That is in fp32. A second pass, in bf16, tries SFT of all weights and GRPO with
the adapter, with a tolerance that allows for rounding.

A family is fast if its sequences are packed, slow if they are not, and refused if Burnish says why
it cannot train it. Anything else is a failure, and the exit status is then 1.
"""

import argparse
import gc
import json
import logging
import math
import multiprocessing
import os
import resource
import sys
import textwrap
import traceback
from collections.abc import Callable, Sequence
from contextlib import chdir
from functools import partial
from importlib import import_module
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import burnish
from burnish.models import nf4
from burnish.models.hf_config import model_class
from burnish.utils.errors import InputError
from scripts import tiny_families
from tests.helpers import tiny

FAMILIES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VERDICTS = ("fast", "slow", "refused", "failed")
_SECONDS, _BYTES = 120, 6 * 2**30
# Rounding also sends some tokens to other experts, which changes their whole gradient.
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.2}
_TEXTS = ("one prefix, two ends", "one prefix, 3 endings.", "short")
_ROWS = [{"text": text} for text in _TEXTS]
_PROMPTS = ("what is 1 + 2?", "what now?")
_REWARDS = (1.0, 0.0, 0.0)
_SLOW = "runs one sequence at a time, which is much slower: "
_SHARED_IMPORTS = (
    *("peft.utils.transformers_weight_conversion", "transformers.models.llama.modeling_llama"),
    *("burnish.runs.run", "burnish.algorithms.sft", "burnish.algorithms.policy_gradient"),
)


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def try_family(family: str) -> Outcome:
    """Build and train it in the working folder. A wrong result raises an AssertionError."""
    tiny_families.save_model(family, Path("base"))
    # Beside a model's config, transformers may replace a tokenizer with the family's own kind.
    tiny.tokenizer().save_pretrained("tokenizer")
    logger, notices = logging.getLogger("burnish.models"), BufferingHandler(sys.maxsize)
    logger.addHandler(notices)
    try:
        _check_sft()
        _check_grpo("fp32")
        reason = _reason_to_be_slow(notices)
        _check_all_weights("bf16")
        _check_grpo("bf16")
    except InputError as error:
        if Path("sft/model").exists() or not str(error).startswith("model.name"):
            raise
        if "cannot be loaded" in str(error) and _loads_in_transformers():
            raise  # That is how any exception in Burnish's own loading is reported.
        return Outcome("refused", str(error))
    finally:
        logger.removeHandler(notices)
    assert _reason_to_be_slow(notices) == reason, f"in bf16 alone, {_reason_to_be_slow(notices)}"
    return Outcome("slow" if reason else "fast", reason)


def _reason_to_be_slow(notices: BufferingHandler) -> str:
    reasons = (record.getMessage().partition(_SLOW)[2] for record in notices.buffer)
    return next(filter(None, reasons), "")


def _loads_in_transformers() -> bool:
    try:
        tiny.plain("base")
    except Exception:
        return False
    return True


def _check_sft() -> None:
    """Check the first step against the base, and the second against the first one's adapter."""
    first, second = _train("sft", _ROWS, {"name": "base", "lora": {}}, {"name": "sft"}, steps=2)
    model = _stock("sft/checkpoints/step-1")
    with model.disable_adapter(), torch.no_grad():
        _expect("the first loss of SFT", first["loss"], _sft_loss(model).item())
        # Comparing with the stock model cannot show that both read the token which they predict.
        tokens = _tokens_of(_TEXTS[0])
        whole, start = _logprobs(model, tokens)[:8], _logprobs(model, tokens[:9])
        assert torch.allclose(whole, start, atol=1e-3), "its predictions read later tokens"
    loss = _sft_loss(model)
    _expect("the second loss of SFT", second["loss"], loss.item())
    _expect("the gradient norm of SFT", second["grad_norm"], _gradient_norm(model, loss))


def _check_all_weights(precision: str) -> None:
    (first,) = _train("all", _ROWS, {"name": "base"}, {"name": "sft"}, steps=1, precision=precision)
    _expect("the loss of all weights", first["loss"], _sft_loss(_stock()).item(), precision)
    _expect_gradient("all weights", first["grad_norm"], None, _sft_loss, precision)


def _check_grpo(precision: str) -> None:
    """Continue the adapter of SFT, so that the sampler has to apply it."""
    sampled: list[tuple[str, list[int], float]] = []

    def reward(question: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        values = list(_REWARDS) * len(_PROMPTS)
        sampled.extend(zip(question, completion_ids, values, strict=True))
        return values

    (metrics,) = _train(
        f"grpo-{precision}",
        [{"question": prompt} for prompt in _PROMPTS],
        {"name": "sft/model", "lora": {}},
        {"name": "grpo", "group_size": len(_REWARDS)},
        steps=1,
        precision=precision,
        reward=[reward],
        sampling={"max_new_tokens": 5},
    )
    gap = metrics["sampler_gap"]
    assert gap < _TOLERANCES[precision], f"in {precision}, the sampler's gap is {gap:.2g}"
    loss_of = partial(_grpo_loss, sampled)
    _expect_gradient("GRPO", metrics["grad_norm"], "sft/model", loss_of, precision)


def _grpo_loss(sampled: Sequence[tuple[str, list[int], float]], model: Any) -> torch.Tensor:
    rewards, terms = torch.tensor(_REWARDS), []
    for question, response, value in sampled:
        chat = [{"role": "user", "content": question}]
        prompt = tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True).input_ids
        advantage = (value - rewards.mean()) / rewards.std()
        terms.append(-advantage * _logprobs(model, prompt + response)[-len(response) :])
    return torch.cat(terms).mean()


def _train(
    output: str, rows: Sequence[Any], model: Any, method: Any, steps: int, **sections: Any
) -> list[dict[str, Any]]:
    Path(f"{output}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": model | {"tokenizer": "tokenizer"},
        "method": method,
        "data": {"train": f"{output}.jsonl"},
        "train": {"steps": steps, "batch_size": len(rows), "save_every": 1},
        "optimizer": {"lr": 0.01, "schedule": "constant", "warmup_ratio": 0},
        "device": "cpu",
        "precision": "fp32",
        "output": output,
    }
    return burnish.train(recipe | sections).metrics


def _stock(adapter: str | None = None, dtype: torch.dtype = torch.float32) -> Any:
    import peft

    config = transformers.AutoConfig.from_pretrained("base")
    model = model_class(config, value_head=False).from_pretrained(
        "base", dtype=dtype, attn_implementation="eager", use_kernels=False
    )
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model.eval()


def _tokens_of(text: str) -> list[int]:
    return [*tiny.tokenizer()(text).input_ids, tiny.EOS]


def _sft_loss(model: Any) -> torch.Tensor:
    return -torch.cat([_logprobs(model, _tokens_of(text)) for text in _TEXTS]).mean()


def _logprobs(model: Any, tokens: Sequence[int]) -> torch.Tensor:
    ids = torch.tensor([tokens])
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0]
    return logits.float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def _gradient_norm(model: Any, loss: torch.Tensor) -> float:
    loss.backward()
    gradients = [p.grad.float() for p in model.parameters() if p.grad is not None]
    return torch.nn.utils.get_total_norm(gradients).item()


def _expect(what: str, actual: float, expected: float, precision: str = "fp32") -> None:
    message = f"in {precision}, {what} is {actual:.6g}, and the stock model's {expected:.6g}"
    assert expected and math.isclose(actual, expected, rel_tol=_TOLERANCES[precision]), message


def _expect_gradient(
    what: str, norm: float, adapter: str | None, loss_of: Callable[[Any], Any], precision: str
) -> None:
    """In bf16, allow as well for the stock model's own error, which some random models magnify."""

    def stock_norm(dtype: torch.dtype) -> float:
        return _gradient_norm(model := _stock(adapter, dtype), loss_of(model))

    expected = stock_norm(torch.float32)
    if precision == "bf16" and abs(norm - expected) < 2 * abs(
        stock_norm(torch.bfloat16) - expected
    ):
        return
    _expect(f"the gradient norm of {what}", norm, expected, precision)


def _child(family: str, folder: str, pipe: Connection, verbose: bool) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS, _SECONDS))
    for stream in () if verbose else (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    with chdir(folder):
        try:
            pipe.send(try_family(family))
        except Exception as error:
            traceback.print_exc()
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            message = textwrap.shorten(str(error), 300)
            pipe.send(Outcome("failed", f"{type(error).__name__}: {message} ({place})"))


def try_in_fork(family: str, verbose: bool) -> Outcome:
    """A fork starts with everything imported, and its limits and crashes are its own."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with TemporaryDirectory() as folder:
        process = context.Process(target=_child, args=(family, folder, sender, verbose))
        process.start()
        process.join(10 * _SECONDS)
        process.kill()
    if receiver.poll():
        return receiver.recv()
    return Outcome("failed", "it crashed, or ran out of time or memory")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "families", nargs="*", metavar="FAMILY", help="a model_type; by default all"
    )
    parser.add_argument("--verbose", action="store_true", help="show logs and tracebacks")
    options = parser.parse_args(arguments)
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"transformers has no causal family {min(unknown)}")
    torch.set_num_threads(1)  # A fork cannot use its parent's threads.
    nf4.import_bitsandbytes()
    for name in _SHARED_IMPORTS:
        import_module(name)
    gc.freeze()
    found: dict[str, list[str]] = {verdict: [] for verdict in VERDICTS}
    for family in options.families or FAMILIES:
        verdict, detail = try_in_fork(family, options.verbose)
        found[verdict].append(family)
        print(f"{family:26}{verdict:9}{detail}".rstrip(), flush=True)
    print(f"\nWith transformers {transformers.__version__}:")
    for verdict, families in found.items():
        names = f": {', '.join(families)}" if families and verdict != "fast" else ""
        print(textwrap.fill(f"{len(families)} {verdict}{names}", 100, subsequent_indent="  "))
    return 1 if found["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
