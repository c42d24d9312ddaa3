"""A real model that gives one fixed reply to everything, so that its true score is known."""

import string
from importlib.resources import files

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

_SPECIAL = ["<unk>", "<|im_start|>", "<|im_end|>"]


def save_parrot(folder, reply, template="qwen2_5", context=2048):
    """The reply is one token that no text is split into. The layers do nothing.

    Given a list of replies, it says each as often as the others.
    """
    replies = [reply] if isinstance(reply, str) else reply
    names, first = [*_SPECIAL, *string.printable, *replies], -len(replies)
    core = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=(files("trl") / "chat_templates" / f"{template}.jinja").read_text(),
        unk_token="<unk>",
        eos_token="<|im_end|>",
        additional_special_tokens=["<|im_start|>"],
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(names),
        num_hidden_layers=1,
        max_position_embeddings=context,
        eos_token_id=2,
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        layer, embedding, head = model.model.layers[0], model.model.embed_tokens, model.lm_head
        for module in (layer.self_attn.o_proj, layer.mlp.down_proj, embedding, head):
            module.weight.zero_()
        embedding.weight[:first, 0] = embedding.weight[first:, 1] = 1
        head.weight[first:, 0] = head.weight[2, 1] = 5
    model.save_pretrained(folder)
    return str(folder)
