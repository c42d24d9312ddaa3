"""Check that a change leaves training as it was, bit for bit.

    python -m benchmarks.fingerprints --output before.json
    python -m benchmarks.fingerprints --against before.json [CASE ...]

Each case is a run of three steps on a tiny random model, through `burnish.train` alone. Its
fingerprint is its metrics, and a hash of its samples and of each of its weight and optimizer files.
Fingerprints compare only on one machine, with the same libraries.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import socket
import string
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from fnmatch import fnmatch
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import burnish

Fingerprint = dict[str, Any]

_RECIPE = {
    "model": {"name": "llama"},
    "train": {"steps": 3, "batch_size": 3, "micro_batch_tokens": 2048, "max_length": 480},
    "optimizer": {"lr": 1e-3, "weight_decay": 0.01, "warmup_steps": 1, "schedule": "cosine"},
    "eval": {"every": 2},
    "device": "cpu",
    "precision": "fp32",
}
_PAIRS = ["data={train: pairs.jsonl, eval: held-out-pairs.jsonl}"]
_RL = [
    "data={train: prompts.jsonl, eval: held-out-prompts.jsonl}",
    "reward=task.py:checksum",
    "method.group_size=4",
    "sampling.max_new_tokens=10",
]
_METHODS = {
    **{name: [f"method.name={name}", *_PAIRS] for name in ("sft", "dpo", "reward")},
    **{
        name: [f"method.name={name}", *_RL]
        for name in ("grpo", "dapo", "gspo", "rloo", "reinforce", "ppo")
    },
    "distill": ["method.name=distill", *_RL, "method.teacher=teacher"],
}
_SFT, _DPO, _GRPO, _PPO = (_METHODS[name] for name in ("sft", "dpo", "grpo", "ppo"))
_LORA = ["model.lora.rank=4", "optimizer.lr=1e-2"]
_DROPOUT = ["model.dropout={hidden: 0.1, attention: 0.1, feed_forward: 0.1}"]
_MICRO_BATCHES = ["train.micro_batch_tokens=24"]
_UPDATES = ["method.updates=2", "method.epochs=2"]
_PRETRAIN = ["method.pretrain.data=texts.jsonl"]
_ROUTER_LOSS = ["model.name=mixtral", "model.router_loss=0.1"]
_ONE_PROCESS = {
    **_METHODS,
    "sft-lora": [*_SFT, *_LORA, "model.lora.dropout=0.1"],
    "dpo-lora": [*_DPO, *_LORA, "method.sft_weight=0.5"],
    "grpo-lora": [*_GRPO, *_LORA, "method.kl.coef=0.1"],
    "ppo-lora": [*_PPO, *_LORA, "method.critic.warmup_steps=1"],
    "sft-bf16": [*_SFT, "precision=bf16"],
    "sft-bf16-pure": [*_SFT, "precision=bf16-pure", "optimizer.rounding=stochastic"],
    "grpo-bf16": [*_GRPO, "precision=bf16"],
    "sft-fp16": [*_SFT, "precision=fp16"],
    "grpo-fp16-overflow": [
        *_GRPO,
        "precision=fp16",
        "method.divide_by_std=false",
        "reward={source: 'task.py:checksum', weight: 300}",
    ],
    "sft-dropout": [*_SFT, *_DROPOUT, *_MICRO_BATCHES],
    "dpo-dropout": [*_DPO, *_DROPOUT],
    "ppo-dropout": [*_PPO, *_DROPOUT, *_UPDATES],
    "sft-micro-batches": [*_SFT, *_MICRO_BATCHES, "train.gradient_checkpointing=true"],
    "dpo-micro-batches": [*_DPO, *_MICRO_BATCHES],
    "reward-micro-batches": [*_METHODS["reward"], *_MICRO_BATCHES],
    "grpo-micro-batches": [*_GRPO, *_MICRO_BATCHES],
    "ppo-micro-batches": [*_PPO, *_MICRO_BATCHES],
    "grpo-updates": [*_GRPO, *_UPDATES],
    "gspo-updates": [*_METHODS["gspo"], *_UPDATES],
    "ppo-updates": [*_PPO, *_UPDATES, "method.gae_lambda=0.9", "method.reward_norm=standardize"],
    "grpo-kl-in-loss": [*_GRPO, "method.kl={coef: 0.1, target: 0.01, horizon: 8}"],
    "grpo-kl-in-reward": [*_GRPO, "method.kl={coef: 0.1, where: reward}"],
    "ppo-kl-in-reward": [*_PPO, "method.kl={coef: 0.1, where: reward}"],
    "grpo-entropy": [*_GRPO, "method.entropy_bonus=0.1"],
    "grpo-pretrain": [*_GRPO, *_PRETRAIN, "method.updates=2"],
    "grpo-lag": [*_GRPO, "engine.lag=1"],
    "grpo-token-importance": [*_GRPO, "method.importance=token", "precision=bf16"],
    "grpo-sequence-importance": [*_GRPO, "method.importance=sequence", "engine.lag=1"],
    "dapo-ties": [*_METHODS["dapo"], "reward=task.py:rare"],
    "grpo-ties": [*_GRPO, "reward=task.py:rare", "method.skip_truncated=true"],
    "distill-jsd": [*_METHODS["distill"], "method.divergence=jsd"],
    "sft-router-loss": [*_SFT, *_ROUTER_LOSS, *_MICRO_BATCHES],
    "grpo-router-loss": [*_GRPO, *_ROUTER_LOSS],
    "grpo-calculator": [*_GRPO, "environment={name: calculator, max_turns: 2}"],
    "ppo-two-turns": [*_PPO, "environment.name=task.py:TwoTurns", "method.gamma=0.9"],
}
_TWO_PROCESSES = {
    **{f"{name}-fsdp": settings for name, settings in _METHODS.items()},
    "sft-zero2": [*_SFT, *_MICRO_BATCHES, "parallel={strategy: deepspeed, stage: 2}"],
    "ppo-zero2": [*_PPO, "parallel={strategy: deepspeed, stage: 2}"],
    "grpo-zero3": [*_GRPO, "method.kl.coef=0.1", "parallel={strategy: deepspeed, stage: 3}"],
    "grpo-unsharded": [*_GRPO, *_MICRO_BATCHES, "parallel.shard=none"],
    "grpo-pretrain-fsdp": [*_GRPO, *_PRETRAIN, *_MICRO_BATCHES, "method.updates=2"],
}

_TASK = """
def checksum(completions, **_):
    return [sum(str(text).encode()) % 11 / 10 for text in completions]

def rare(completions, **_):
    return [float(sum(str(text).encode()) % 5 == 1) for text in completions]

class TwoTurns:
    def reset(self, messages, row, seed):
        self.turns = 0
        return messages

    def step(self, reply):
        self.turns += 1
        return "again", len(reply["content"]) / 10, self.turns == 2
"""
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_VOCABULARY = ["<pad>", "</s>", "<unk>", *string.printable]
_EOS = _VOCABULARY.index("</s>")
# Ranks are forked from a process that has these, since importing takes longer than the runs.
_PRELOADED = [
    "__main__",
    "peft",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
]


def _save_model(folder: str, model_type: str, seed: int, **settings: int) -> None:
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(_VOCABULARY),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=512,
        initializer_range=0.15,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=_EOS,
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    # A shared direction favors the end token, so that responses differ in length.
    model.get_input_embeddings().weight.data[:, 0] = 2.0
    model.lm_head.weight.data[_EOS, 0] = 2.5
    model.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(_VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=_TEMPLATE,
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
    ).save_pretrained(folder)


def _write_inputs() -> None:
    _save_model("llama", "llama", seed=0)
    _save_model("teacher", "llama", seed=1)
    _save_model("mixtral", "mixtral", seed=2, num_local_experts=3, num_experts_per_tok=2)
    pairs = [
        {"prompt": f"row {n**3}", "chosen": "yes" + " yes" * (n % 3), "rejected": f"no {n * 7}"}
        for n in range(12)
    ]
    prompts = [{"prompt": pair["prompt"]} for pair in pairs]
    files = {
        "pairs": pairs[:8],
        "held-out-pairs": pairs[8:],
        "prompts": prompts[:8],
        "held-out-prompts": prompts[8:],
        "texts": [{"text": f"text {n}" + " more" * n} for n in range(5)],
    }
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("task.py").write_text(_TASK)


def _train(overrides: list[str]) -> None:
    torch.set_num_threads(1)
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        burnish.train(_RECIPE, overrides)


def _train_as_rank(overrides: list[str], rank: int, port: int) -> None:
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        WORLD_SIZE="2",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
    )
    _train(["parallel.shard=full", *overrides, "parallel.processes=2"])


def _train_in_two_processes(overrides: list[str]) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = [context.Process(target=_train_as_rank, args=(overrides, n, port)) for n in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        raise RuntimeError("A rank failed.")


def _hash_tensors(path: Path) -> str:
    """Hash a file's tensors, whatever their order and its metadata."""
    digest = hashlib.sha256()
    for name, tensor in sorted(load_file(path).items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def _fingerprint(case: str) -> Fingerprint:
    folder = Path("runs", case)
    if case in _ONE_PROCESS:
        _train([*_ONE_PROCESS[case], f"output={folder}"])
    else:
        _train_in_two_processes([*_TWO_PROCESSES[case], f"output={folder}"])
    fingerprint: Fingerprint = {}
    for line in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        for key, value in line.items():
            if not key.startswith("seconds"):
                fingerprint[f"step {line['step']} {key}"] = value
    for path in sorted(folder.rglob("*.safetensors")):
        fingerprint[str(path.relative_to(folder))] = _hash_tensors(path)
    if (samples := folder / "samples.jsonl").exists():
        fingerprint[samples.name] = hashlib.sha256(samples.read_bytes()).hexdigest()[:16]
    return fingerprint


def _differences(before: Fingerprint, after: Fingerprint) -> Iterator[str]:
    for key in before | after:
        old, new = (repr(side[key]) if key in side else "absent" for side in (before, after))
        if old != new:
            yield f"{key}: {old} -> {new}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["*"], help="names, or patterns with *")
    parser.add_argument("--output", type=Path, help="write the fingerprints to this file")
    parser.add_argument("--against", type=Path, help="print what differs from this file")
    arguments = parser.parse_args()
    known = [*_ONE_PROCESS, *_TWO_PROCESSES]
    for pattern in arguments.cases:
        if not any(fnmatch(case, pattern) for case in known):
            parser.error(f"No case matches {pattern}. The cases are {', '.join(known)}.")
    cases = [case for case in known if any(fnmatch(case, name) for name in arguments.cases)]
    baseline = json.loads(arguments.against.read_text()) if arguments.against else None
    transformers.logging.disable_progress_bar()

    fingerprints, failed = {}, []
    with TemporaryDirectory() as folder, chdir(folder):
        _write_inputs()
        for case in cases:
            try:
                fingerprints[case] = _fingerprint(case)
            except (burnish.BurnishError, RuntimeError) as error:
                faults = [f"failed: {error}"]
            else:
                expected = fingerprints[case] if baseline is None else baseline.get(case, {})
                faults = list(_differences(expected, fingerprints[case]))
            verdict = "FAILED" if faults else "recorded" if baseline is None else "same"
            print(f"{case}: {verdict}", *faults, sep="\n    ", flush=True)
            if faults:
                failed.append(case)
    if arguments.output:
        arguments.output.write_text(json.dumps(fingerprints, indent=1) + "\n")
    if failed:
        sys.exit(f"{len(failed)} of {len(cases)} cases failed or differ: {' '.join(failed)}")


if __name__ == "__main__":
    main()
