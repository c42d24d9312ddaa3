"""Attention over flat batches, plugged into stock models through transformers' interface."""

from burnish.model.attention.interface import IMPLEMENTATION, Attend, Options
from burnish.model.attention.tree import TreeAttention

__all__ = ["IMPLEMENTATION", "Attend", "Options", "TreeAttention"]
