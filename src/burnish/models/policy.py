"""A language model as one module, which maps a batch to its targets' log-probabilities."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.batch import Batch, PrefixTree, to_device
from burnish.models.attention import AttentionFn, TreeAttention
from burnish.models.attention.images import with_bidirectional_images
from burnish.models.attention.ulysses import SequenceGroup
from burnish.models.fused_head import FusedSoftmax, fused_softmax_works
from burnish.models.hardware import Hardware
from burnish.models.hf_config import largest_setting
from burnish.models.lm_head import (
    Chunk,
    LogitTransform,
    PlainSoftmax,
    RecomputedLogprobs,
    Softmax,
    TokenLoss,
    fused_loss,
    plan_chunks,
)
from burnish.models.moe.routing import Routers
from burnish.models.recurrent import Recurrence, TreeRecurrence
from burnish.models.vision.encoder import ImageEncoder
from burnish.models.vision.processor import Processor
from burnish.models.vision.tower import text_model

CHUNK_LOGITS = {"cpu": 2**24, "mps": 2**25, "cuda": 2**27}


class PolicyOutput(NamedTuple):
    outputs: Tensor  # The shape is [targets, 1], or [targets, 2] with the entropies.
    loss: Tensor | None = None

    @property
    def logprobs(self) -> Tensor:
        """Return each target's log-probability after temperature, or its value head score."""
        return self.outputs[:, 0]


class Policy(nn.Module):
    """A transformers causal or reward model, or a PEFT model around one, that runs on batches."""

    def __init__(
        self, model: nn.Module, hardware: Hardware, processor: Processor | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.hardware = hardware
        self.vision = ImageEncoder(self.hf_model, processor) if processor else None
        self.supports_packing = False  # If false, each sequence gets a forward pass of its own.
        self.is_recurrent = False  # Some of its layers carry a state, which `recur` takes care of.
        self.min_forward_passes = 0  # Without packing, dummy passes keep the ranks in step.
        self.sequence: SequenceGroup | None = None
        self.attention_dropout = 0.0
        self.routers: Routers | None = None  # With these, training replays the sampler's routing.
        self.value_head = self.hf_model.get_output_embeddings() is None
        self.config = config = self.hf_model.config.get_text_config()
        self.vocab_size: int = self.hf_model.get_input_embeddings().weight.shape[0]
        self.width: int = self.hf_model.get_input_embeddings().weight.shape[1]
        # Inkling pads its embedding with rows that are never predicted.
        self._unpadded: int | None = getattr(config, "unpadded_vocab_size", None)
        self.vocab_size = self._unpadded or self.vocab_size
        heads = largest_setting(config, "num_attention_heads") or 1
        self.head_dim: int = largest_setting(config, "head_dim") or self.width // heads
        self.chunk_rows = max(1, CHUNK_LOGITS[hardware.device.type] // self.vocab_size)
        self._logit_transform = LogitTransform.of(config)
        self._fuses_head = False

    @property
    def hf_model(self) -> Any:
        """Return the transformers model. Adapters sit inside its modules, so they still apply."""
        model: Any = self.model
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @property
    def text_model(self) -> Any:
        return text_model(self.hf_model)

    @property
    def layers(self) -> list[nn.Module]:
        """Return the text model's decoder layers."""
        return [m for m in self.text_model.modules() if isinstance(m, GradientCheckpointingLayer)]

    def reuse_image_features(self) -> AbstractContextManager[None]:
        """Return a context in which each image is encoded once, so no weight may change in it.

        The vision tower's gradient is whole only once the block has ended.
        """
        return self.vision.reuse_features() if self.vision else nullcontext()

    def forward(
        self,
        batch: Batch,
        temperature: float = 1.0,
        loss_of: TokenLoss | None = None,
        entropy: bool = False,
    ) -> PolicyOutput:
        """Score a batch. A loss that is a sum over tokens is fused with the head."""
        group, device = self.sequence, self.hardware.device
        if group is None:
            return self._head(self.read(batch.tree), batch, temperature, loss_of, entropy)
        count = len(batch.targets)
        local = batch.host_targets[group.shard(torch.arange(count))]
        hidden = self._read_sequence_parallel(batch.tree, group)
        shard = Batch(batch.tree, local.to(device), local)
        outputs = self._head(hidden, shard, temperature, None, entropy).outputs
        return PolicyOutput(group.all_gather(outputs, count))

    def enable_fused_head(self) -> None:
        """Use the compiled softmax, if the hardware compiles and it passes its check."""
        hardware = self.hardware
        self._fuses_head = (
            hardware.compiles
            and not self.value_head
            and fused_softmax_works(
                self._logit_transform, self.vocab_size, hardware.dtype, hardware.device
            )
        )

    def _head(
        self,
        hidden: Tensor,
        batch: Batch,
        temperature: float,
        loss_of: TokenLoss | None,
        entropy: bool,
    ) -> PolicyOutput:
        targets, head = batch.targets, self.hf_model.get_output_embeddings()
        hidden = hidden.to(self.hardware.dtype)  # Mamba keeps its residual in fp32.
        if self.value_head:
            scores = self.hf_model.score(hidden.index_select(0, targets.position)).float()
            return PolicyOutput(scores, loss_of(scores, targets) if loss_of else None)
        positions, chunks = plan_chunks(batch.host_targets, self.chunk_rows, entropy, hidden.device)
        hidden = hidden.index_select(0, positions)
        transform = replace(self._logit_transform, temperature=temperature)

        def softmax(rows: Tensor, chunk: Chunk) -> Softmax:
            # A single row would be compiled for separately.
            kind = FusedSoftmax if self._fuses_head and len(rows) > 1 else PlainSoftmax
            return kind(self._raw_logits(rows), transform, chunk)

        if loss_of is not None:
            return PolicyOutput(*fused_loss(hidden, softmax, chunks, targets, loss_of))
        trained = [p for p in head.parameters() if p.requires_grad]
        return PolicyOutput(RecomputedLogprobs.apply(softmax, chunks, hidden, *trained))

    def read(
        self, tree: PrefixTree, attend: AttentionFn | None = None, recur: Recurrence | None = None
    ) -> Tensor:
        """Return the final hidden state of each token of the tree, as [tokens, hidden]."""
        if tree.images and not self.vision:
            raise ValueError("this model reads no images")
        tokens = to_device(tree.tokens, self.hardware.device)
        if self.supports_packing:
            positions = to_device(tree.positions, self.hardware.device)
            attend = attend or self.tree_attention(tree)
            if self.is_recurrent:
                recur = recur or TreeRecurrence.of(tree, self.hardware)
            if tree.images and self.vision:
                tokens, positions, extras = self.vision.inputs(tree)
                return self.hidden(tokens, positions, attend, recur, **extras)
            return self.hidden(tokens, positions, attend, recur)
        if any(segment.parent >= 0 for segment in tree.segments):
            raise ValueError("this model cannot share prefixes; build its batches with share=False")
        rows = [tokens[None, segment.start : segment.stop] for segment in tree.segments]
        rows += [tokens[None, :1]] * (self.min_forward_passes - len(rows))
        states = [self.text_model(row, use_cache=False)[0][0] for row in rows]
        return torch.cat(states)[: len(tree)]

    def tree_attention(self, tree: PrefixTree) -> AttentionFn:
        dropout = self.attention_dropout * self.training
        attend = TreeAttention(tree, self.hardware, dropout)
        if not (tree.images and self.vision):
            return attend
        looks_ahead = self.vision.looks_ahead
        return with_bidirectional_images(attend, tree, looks_ahead, self.hardware, dropout)

    def _read_sequence_parallel(self, tree: PrefixTree, group: SequenceGroup) -> Tensor:
        tokens, positions = (
            group.shard(to_device(column, self.hardware.device))
            for column in (tree.tokens, tree.positions)
        )
        hidden = self.hidden(
            tokens, positions, group.attention(self.tree_attention(tree), len(tree))
        )
        return group.all_gather(hidden, len(tree))

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: AttentionFn,
        recur: Recurrence | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Run the text model on ids or embeddings. `positions` are [tokens] or [axes, tokens]."""
        inputs |= {"recur": recur} if self.is_recurrent else {}
        inputs["input_ids" if tokens.ndim == 1 else "inputs_embeds"] = tokens[None]
        output = self.text_model(
            **inputs, position_ids=positions.unsqueeze(-2), use_cache=False, attend=attend
        )
        return output[0][0]

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the logits that the stock forward gives for hidden states, in at least fp32."""
        transform = replace(self._logit_transform, temperature=temperature)
        return transform(self._raw_logits(hidden.to(self.hardware.dtype)))

    def _raw_logits(self, hidden: Tensor) -> Tensor:
        logits = self.hf_model.get_output_embeddings()(hidden)
        return logits[..., : self._unpadded].contiguous() if self._unpadded else logits
