"""Tiny random vision-language models, pictures for them, and their stock forward pass."""

import copy
import json
from pathlib import Path

import numpy as np
import peft
import PIL.Image
import torch
import transformers

from burnish.config.model import ModelConfig
from burnish.data import Encoder
from burnish.data.images import read_image
from burnish.models import open_model
from tests.helpers import multimodal, tiny

FAMILIES = ("idefics3", "qwen2_5_vl")
RECENT = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "mistral3", "gemma3", "gemma4", "gemma4_causal")
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_TOKENS = {
    "idefics3": [
        *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    ],
    **dict.fromkeys(("qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl"), _QWEN_TOKENS),
    "mistral3": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    **{name: ["<|image|>", "<|image>", "<image|>"] for name in ("gemma4", "gemma4_causal")},
}
PLACEHOLDER = len(tiny.VOCABULARY)
_PARTS = "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}"
_TEXT_OR_PARTS = "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"
_WRITTEN = {  # What a template writes for an image, where that is not the first of its tokens.
    "<|image_pad|>": "<|vision_start|><|image_pad|><|vision_end|>",
    "<image_soft_token>": "<start_of_image>",
}
_TEXT = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4, "initializer_range": 0.15}


def _idefics3(**text):
    tower = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    config = transformers.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"} | text,
        vision_config=tower,
        image_token_id=PLACEHOLDER,
        scale_factor=2,
        pad_token_id=0,
    )
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    return config, images, {"processor_class": "Idefics3Processor", "image_seq_len": 4}


_QWEN_IDS = {
    "image_token_id": PLACEHOLDER,
    "vision_start_token_id": PLACEHOLDER + 1,
    "vision_end_token_id": PLACEHOLDER + 2,
    "video_token_id": PLACEHOLDER + 3,
}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}


def _qwen2_5_vl():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    tower = {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "window_size": 16}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_TEXT | {"rope_parameters": rope},
        vision_config=_TOWER | tower | {"fullatt_block_indexes": [1]},
        **_QWEN_IDS,
    )
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
    return config, images, {"processor_class": "Qwen2_5_VLProcessor"}


def _qwen3(family, text, tower):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    sizes = {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=_TEXT
        | {"head_dim": 32, "rope_parameters": rope | {"partial_rotary_factor": 1.0}}
        | text,
        vision_config=_TOWER | sizes | tower,
        **_QWEN_IDS,
    )
    return config, _qwen2_5_vl()[1], {"processor_class": "Qwen3VLProcessor"}


def _qwen3_5(family="qwen3_5", **experts):
    text = {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    return _qwen3(family, text | experts, {})


def _qwen3_5_moe():
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    return _qwen3_5("qwen3_5_moe", num_experts=4, num_experts_per_tok=2, **sizes)


def _qwen3_vl():
    return _qwen3("qwen3_vl", {"num_hidden_layers": 3}, {"deepstack_visual_indexes": [0, 1]})


def _mistral3():
    config = transformers.Mistral3Config(
        text_config=_TEXT | {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
        vision_config=_TOWER | _LAYERS | {"model_type": "pixtral", "image_size": 32},
        image_token_index=PLACEHOLDER,
    )
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
    settings = {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2}
    return config, images, settings


def _gemma3():
    """The window is shorter than an image."""
    text = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
    config = transformers.Gemma3Config(
        text_config=_TEXT | text | {"num_hidden_layers": 4, "head_dim": 32},
        vision_config=_TOWER | _LAYERS | {"image_size": 24, "vision_use_head": False},
        mm_tokens_per_image=9,
        image_token_index=PLACEHOLDER,
        boi_token_index=PLACEHOLDER + 1,
        eoi_token_index=PLACEHOLDER + 2,
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    return config, images, {"processor_class": "Gemma3Processor", "image_seq_length": 9}


def _gemma4(bidirectional="vision"):
    """It has per-layer embeddings, layers that share keys, and a tower for sound."""
    text = multimodal.GEMMA4_TEXT | _TEXT | {"num_hidden_layers": 4, "initializer_range": 0.05}
    text |= {"vocab_size_per_layer_input": 64, "use_bidirectional_attention": bidirectional}
    tower = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128}
    sound = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma4Config(
        text_config=text,
        vision_config=_TOWER
        | _LAYERS
        | tower
        | {"pooling_kernel_size": 2, "initializer_range": 0.05},
        audio_config=sound | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
        image_token_id=PLACEHOLDER,
        boi_token_id=PLACEHOLDER + 1,
        eoi_token_id=PLACEHOLDER + 2,
    )
    images = transformers.Gemma4ImageProcessorPil(
        patch_size=4, pooling_kernel_size=2, max_soft_tokens=70
    )
    return config, images, {"processor_class": "Gemma4Processor"}


_BUILDERS = {
    "idefics3": _idefics3,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5_moe,
    "qwen3_vl": _qwen3_vl,
    "mistral3": _mistral3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_causal": lambda: _gemma4(None),
}


def save_model(folder, family, **options):
    config, images, settings = _BUILDERS[family](**options)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # Gemma 3's projector starts at zero.
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    images.save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps(settings))
    # Like SmolVLM's as first published, its template knows no plain-text content.
    content, tokens = _PARTS if family == "idefics3" else _TEXT_OR_PARTS, _TOKENS[family]
    content = content.replace("IMAGE", _WRITTEN.get(tokens[0], tokens[0]))
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("{{ m.content }}\n", content + "</s>"))
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    if family.startswith("gemma"):
        named = dict(zip(("image_token", "boi_token", "eoi_token"), tokens, strict=True))
        named |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<audio>")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
        tokenizer.save_pretrained(folder)
    return str(folder)


def model_folder(family, factory):
    """Made once for all tests, which must not change it."""
    folder = factory.getbasetemp() / f"vision-{family}"
    return str(folder) if folder.exists() else save_model(folder, family)


def noise(seed, width=24, height=16):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


def encode(folder, text, *pictures):
    images = [read_image(picture, Path()) for picture in pictures]
    return Encoder.of(open_model(ModelConfig(name=folder))).prompt(text, images=images)


def plain_model(folder, policy=None):
    """In float64. With a policy, it takes on that policy's adapter and weights."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder,
        dtype=torch.float64,
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,
    )
    if policy is not None:
        if hasattr(policy.model, "active_peft_config"):
            model = peft.get_peft_model(model, copy.deepcopy(policy.model.active_peft_config))
        model.double().load_state_dict(policy.model.state_dict())
    return model.eval()


def plain_logits(model, folder, prompt, pictures, response=()):
    """Run the stock forward pass on the whole sequence, with the stock image processor's pixels.

    The images take a spare token, so that a placeholder in the response is an ordinary one, as it
    is for `generate`.
    """
    hf_model = model.get_base_model() if hasattr(model, "peft_config") else model
    spare = max({*range(_TEXT["vocab_size"])} - {*prompt, *response})
    hf_model.config.image_token_id = hf_model.base_model.image_token_id = spare
    ids = torch.tensor([[*(spare if t == PLACEHOLDER else t for t in prompt), *response]])
    inputs, family = {}, hf_model.config.model_type
    if pictures:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        options = {"patch_size": 8} if family == "mistral3" else {}
        inputs = dict(processor([pictures], return_tensors="pt", **options))
        inputs["pixel_values"] = inputs["pixel_values"].to(hf_model.dtype)
        for name in ("num_crops", "num_soft_tokens_per_image"):
            inputs.pop(name, None)
        if family == "mistral3":
            inputs["image_sizes"] = torch.as_tensor(inputs["image_sizes"])
        elif family != "idefics3":
            name = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
            inputs[name] = (ids == spare).int()
    logits = model(input_ids=ids, **inputs, use_cache=False).logits[0]
    hf_model.config.image_token_id = hf_model.base_model.image_token_id = PLACEHOLDER
    hf_model.base_model.rope_deltas = None  # Qwen would otherwise apply them to the next text.
    return logits


def plain_logprobs(model, folder, prompt, response):
    pictures = [image.open() for image in prompt.images]
    logits = plain_logits(model, folder, prompt.tokens, pictures, response)[-len(response) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), list(response)]


def count_tower_passes(policy):
    """A list that gains an entry each time the tower runs."""
    passes = []
    body = policy.hf_model.base_model
    tower = next(part for name, part in body.named_children() if name.startswith("vis"))
    tower.register_forward_hook(lambda *_: passes.append(1))
    return passes
