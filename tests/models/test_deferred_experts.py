"""Before sharding, experts that would have to be stacked stay in their files."""

import pytest
import torch

from burnish import InputError
from burnish.config.model import ModelConfig
from burnish.models import choose_hardware, open_model
from burnish.models.lazy_load import take_values
from burnish.models.load import load_mapped
from burnish.models.lora.targets import expert_weights
from burnish.models.saved_weights import SavedWeights

STORED_APART = ["qwen3_moe", "mixtral", "qwen3_next", "deepseek_v3", "nemotron_h", "kimi_linear"]


def load(folder, defers, **settings):
    source = open_model(ModelConfig(name=folder, **settings))
    return load_mapped(source, choose_hardware("cpu", "bf16"), 0, defers)


@pytest.mark.parametrize(
    ("kind", "lora"), [*((kind, None) for kind in STORED_APART), ("qwen3_moe", {}), ("mixtral", {})]
)
def test_they_take_no_memory_and_are_read_as_transformers_reads_them(model_folder, kind, lora):
    stock, deferred = (load(model_folder(kind), defers, lora=lora) for defers in (False, True))
    stacks = expert_weights(deferred.hf_model).values()
    assert stacks and all(stack.untyped_storage().nbytes() <= 4 for stack in stacks)
    saved, expected = (SavedWeights(p, torch.bfloat16).tensors for p in (deferred, stock))
    assert saved.keys() == expected.keys()
    ours = {name: take_values(p) for name, p in deferred.named_parameters()}
    torch.testing.assert_close(
        ours | dict(deferred.named_buffers()),
        dict(stock.named_parameters()) | dict(stock.named_buffers()),
        rtol=0,
        atol=0,
    )


def test_experts_that_are_stored_stacked_are_mapped(model_folder):
    stacks = expert_weights(load(model_folder("gpt_oss"), True).hf_model).values()
    assert all(stack.isfinite().all() for stack in stacks)


def test_a_stack_of_another_shape_is_refused_as_it_is_read(model_folder):
    policy = load(model_folder("qwen3_moe"), True, config={"moe_intermediate_size": 32})
    with pytest.raises(
        InputError, match=r"model\.config: .*experts\.gate_up_proj has another shape"
    ):
        take_values(next(iter(expert_weights(policy.hf_model).values())))
