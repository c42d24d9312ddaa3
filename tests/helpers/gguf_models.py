"""Tiny models of the families that GGUF holds, each with its family's kind of tokenizer."""

import json
from functools import cache

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.helpers import tiny
from tests.helpers.scripted_models import TEMPLATES

TEXT = (
    "It's 120 km, and they've 2345 more.\n\n    How long is the trip?  The train isn't there.\n"
    "def add(a, b):\n\treturn a + b  # CamelCase/paths, caf\u00e9, "
    "\u0928\u092e\u0938\u094d\u0924\u0947"
)
_CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_SIZE = 480
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _trained(pre_tokenizer, alphabet=()):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizer
    size = len(alphabet) + 120
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=[*alphabet], show_progress=False
    )
    core.train_from_iterator([TEXT, TEXT.lower()], trainer)
    model = json.loads(core.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(m) for m in model["merges"]]


def _numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def _byte_level(cls, special, **names):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens, merges = _trained(splitter, pre_tokenizers.ByteLevel.alphabet())
    tokenizer = cls(vocab=_numbered(tokens + special), merges=merges, **names)
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def _with_pattern(pattern, bos, eos, others):
    def build(vocab, merges):
        core = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        core.pre_tokenizer, core.decoder = (
            pre_tokenizers.Sequence([split, as_bytes]),
            decoders.ByteLevel(),
        )
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, vocab[bos])])
        return transformers.TokenizersBackend(tokenizer_object=core, bos_token=bos, eos_token=eos)

    return _byte_level(build, [bos, eos, *others])


def _sentencepiece(cls, special, **names):
    tokens, merges = _trained(pre_tokenizers.Metaspace())
    lines = [pair for pair in merges if "\n" not in "".join(pair)]  # As in real vocabularies.
    tokens = [t for t in tokens if len(t) == 1 or t in {"".join(pair) for pair in lines}]
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = _numbered(special + bytes_ + tokens + ["\n\n"])
    tokenizer = cls(vocab=vocab, merges=[*lines, ("\n", "\n")], add_bos_token=True, **names)
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


@cache
def tokenizer_for(template):
    gemma = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    if template == "llama3_1":
        headers = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
        pattern = TikTokenConverter().pattern
        tokenizer = _with_pattern(pattern, "<|begin_of_text|>", "<|end_of_text|>", headers)
    elif template == "mistral_v2":
        tokenizer = _with_pattern(_TEKKEN, "<s>", "</s>", ["[INST]", "[/INST]"])
    elif template == "mistral":
        tokenizer = _sentencepiece(transformers.LlamaTokenizer, ["<unk>", "<s>", "</s>"])
    elif template == "gemma3":
        turns = ["<start_of_turn>", "<end_of_turn>"]
        tokenizer = _sentencepiece(transformers.GemmaTokenizer, gemma + turns)
    elif template == "gemma4":
        turns = ["<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", '<|"|>']
        tokenizer = _sentencepiece(transformers.GemmaTokenizer, gemma + turns)
    else:
        cls = transformers.Qwen3_5Tokenizer if "3_5" in template else transformers.Qwen2Tokenizer
        tokenizer = _byte_level(cls, _CHATML, eos_token="<|im_end|>")
        tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    return tokenizer


_ROPE = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = _ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 16.0}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e3, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_FULL = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
_DELTA = {"linear_value_head_dim": 32}
_LARGE_GEMMA4 = tiny.GEMMA4_EXPERTS | {
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    **{"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
}
FAMILIES = {
    "llama3": ("llama", "llama3_1", {"rope_parameters": _LLAMA3}),
    "mistral": ("mistral", "mistral", {"sliding_window": None}),
    "tekken": ("mistral", "mistral_v2", {"sliding_window": None}),
    "qwen2": ("qwen2", "qwen2_5", _FULL | {"head_dim": 16}),
    "qwen3": ("qwen3", "qwen3", {"rope_parameters": _ROPE | {"rope_type": "yarn"}}),
    "qwen3_moe": ("qwen3_moe", "qwen3", {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5", "qwen3_5_think", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", "qwen3_5_think", _DELTA),
    "gemma3": ("gemma3_text", "gemma3", {"rope_parameters": _GEMMA3_ROPE}),
    "gemma4": ("gemma4_text", "gemma4", {"use_double_wide_mlp": True}),
    "gemma4_moe": ("gemma4_text", "gemma4", _LARGE_GEMMA4),
}


def save_family(folder, family, **overrides):
    kind, template, settings = FAMILIES[family]
    tokenizer = tokenizer_for(template)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
    sizes = {"vocab_size": _SIZE, "initializer_range": 0.08}
    sizes |= {"vocab_size_per_layer_input": _SIZE} if "gemma4" in kind else {}
    tiny.save_model(folder, kind, **settings | ids | sizes | overrides)
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def logprobs(model, ids):
    return model(torch.tensor([ids])).logits[0].float().log_softmax(-1)
