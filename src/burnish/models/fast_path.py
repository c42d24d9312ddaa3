"""Enable packing and fused kernels only where they reproduce the model's stock forward pass."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from burnish.batch import Image, PrefixTree
from burnish.batch.packing import Indices
from burnish.models.attention import IMPLEMENTATION, AttentionOptions
from burnish.models.cpu_kernels.layers import native_forward
from burnish.models.fused.compiled_layers import CompiledLayers
from burnish.models.fused.layers import Forward, fuse_layers
from burnish.models.moe.expert_weights import is_experts
from burnish.models.moe.grouped import GroupedExperts
from burnish.models.policy import Policy
from burnish.models.recurrent import Convolution, Scan, TreeRecurrence
from burnish.models.recurrent.interface import is_recurrent, recurrent_forward
from burnish.models.runtime import seeded, without_transformers_warnings
from burnish.models.vision.encoder import ImageEncoder, to_model_device
from burnish.models.vision.processor import needs_processor, probe_picture
from burnish.models.vision.tower import has_tower, sound_modules, text_model
from burnish.utils.errors import InputError, first_line

log = logging.getLogger(__name__)

_PROBE_SEQUENCES = ((5, 11, 7, 13, 4), (5, 11, 9, 3, 12, 6), (8, 10, 4))
_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "mlp", "moe"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}


@torch.no_grad()
@without_transformers_warnings()  # It calls kernels slow that only the probe runs.
def enable_fast_path(policy: Policy) -> None:
    """Switch the model to Burnish's attention and kernels, as far as they reproduce its results."""
    if (vision := policy.vision) is None or vision.processor.is_optional:
        _enable(policy, _Probe(policy))
        return
    policy.vision = ImageEncoder(policy.hf_model, vision.processor.without_tiles())
    with TemporaryDirectory() as folder, policy.reuse_image_features():
        probe_picture().save(path := Path(folder, "probe.png"))
        _enable(policy, _Probe(policy, path))
    policy.vision = vision


def _enable(policy: Policy, probe: "_Probe") -> None:
    hf_attention = policy.hf_model.config._attn_implementation
    reason = unsupported_reason(policy.hf_model) or probe.obstacle or _try_packing(policy, probe)
    if reason:
        if policy.vision and not policy.vision.processor.is_optional:
            raise InputError(
                f"model.name: Burnish cannot train {policy.hf_model.config.model_type} models: "
                f"{reason}. docs/images.md lists the families that are tested."
            )
        policy.vision = None
        policy.hf_model.set_attn_implementation(hf_attention)
        probe.check_trainable()
        log.warning(
            "This %s model runs one sequence at a time, which is much slower: %s.",
            policy.config.model_type,
            reason,
        )
    elif policy.hardware.compiles:
        trains = any(parameter.requires_grad for parameter in policy.parameters())
        _try_fusing(policy, probe, CompiledLayers(probe.options, trains).forward_for)
        if any(map(is_experts, policy.modules())):
            experts = GroupedExperts(policy.hardware, trains)
            _try_fusing(policy, probe, experts.forward_for, "grouped experts")
    elif target := policy.hardware.matmul.native:
        _try_fusing(policy, probe, partial(native_forward, probe.options, target))


def _try_fusing(
    policy: Policy,
    probe: "_Probe",
    choose: Callable[[Any], Forward | None],
    name: str = "fused layers",
) -> None:
    """The probe is also the first call of each compiled fusion, which then checks itself."""
    undo = fuse_layers(policy.text_model, choose)
    try:
        matches = probe.packed_matches()
    except TypeError:  # The model passes its layers other arguments than theirs.
        matches = False
    if not matches:
        undo()
        log.warning("The %s do not reproduce this model, so it keeps its own.", name)


class _Probe:
    """A few short sequences, with each stock layer's output for each sequence by itself."""

    def __init__(self, policy: Policy, image_path: Path | None = None) -> None:
        self._policy = policy
        self.obstacle: str | None = None  # This is why it cannot be packed, if that has shown.
        self.options: dict[nn.Module, AttentionOptions] = {}
        self._expected: dict[nn.Module, Tensor] = {}
        # A state that leaks shows far more clearly before the residual is added.
        self._layers = [*policy.layers, *filter(is_recurrent, policy.text_model.modules())]
        sequences = [tuple(t % policy.vocab_size for t in tokens) for tokens in _PROBE_SEQUENCES]
        if image_path:
            self._record_image(sequences, image_path)
        else:
            self._tree = PrefixTree.of(sequences)
        for sequence, path in zip(sequences, self._tree.paths, strict=False):
            tokens = torch.tensor([sequence], device=policy.hardware.device)
            with self._hook_layers(partial(self._record, path)):
                hidden = self._read(tokens)
        if policy.value_head:
            return
        logits = policy.hf_model(tokens, use_cache=False).logits[0]
        if differs(policy.logits(hidden), logits, hidden.dtype):
            raise InputError(
                f"model.name: {policy.config.model_type} models transform their logits in a way "
                "that Burnish does not know, so it would train them wrongly. Choose another model."
            )

    def check_trainable(self) -> None:
        """Refuse a model that reads the tokens which it is to predict, or fails in training."""
        policy = self._policy
        tokens = torch.tensor(_PROBE_SEQUENCES[1:2], device=policy.hardware.device)
        other = torch.cat([tokens[:, :3], tokens[:, 3:] + 1], 1)
        first, second = (self._read(row % policy.vocab_size)[:3] for row in (tokens, other))
        if differs(first, second, first.dtype):
            raise InputError(
                f"model.name: in this {policy.config.model_type} model, a token attends to later "
                "ones, and Burnish trains causal language models."
            )
        policy.train()
        try:
            with seeded(0, policy.hardware.device):  # Its dropout must not use the run's numbers.
                self._read(tokens % policy.vocab_size)
        finally:
            policy.eval()

    def _read(self, tokens: Tensor) -> Tensor:
        try:
            return self._policy.text_model(tokens, use_cache=False)[0][0]
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"model.name: transformers cannot run this {self._policy.config.model_type} model "
                f"on tokens alone ({type(error).__name__}: {first_line(error)})."
            ) from None

    def packed_matches(self) -> bool:
        """Compare each layer from the stock input, since half-precision noise would pile up."""
        attention = self._policy.tree_attention(self._tree)
        self.options, differences = {}, []

        def attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            if layer in self.options:
                raise NotImplementedError("it runs an attention layer more than once")
            self.options[layer] = options
            return attention(layer, query, key, value, options)

        def compare(layer: nn.Module, output: Tensor) -> None:
            differences.append(differs(output, self._expected[layer], output.dtype))
            output.copy_(self._expected[layer])

        with self._hook_layers(compare):
            recur = _OnceForEachLayer.of(self._tree, self._policy.hardware)
            self._policy.read(self._tree, attend, recur)
        return bool(differences) and not any(differences)

    def _record_image(self, sequences: list[tuple[int, ...]], path: Path) -> None:
        """Build the tree with one more sequence, which has an image, and record its outputs."""
        assert self._policy.vision is not None
        hf_model, processor = self._policy.hf_model, self._policy.vision.processor
        inputs = processor.hf_processor(
            text=[f"a {processor.token} b c"], images=[[probe_picture()]], return_tensors="pt"
        )
        tokens, placeholder = tuple(inputs["input_ids"][0].tolist()), processor.placeholder
        image = Image.of(path.read_bytes(), path)
        image = replace(image, placeholder=placeholder, length=tokens.count(placeholder))
        self._tree = PrefixTree.of([*sequences, tokens], images=[*[()] * len(sequences), (image,)])
        try:
            with self._hook_layers(partial(self._record, self._tree.paths[-1])):
                hf_model.base_model(**to_model_device(inputs, hf_model), use_cache=False)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                "model.processor: the model cannot read what its processor makes of an image: "
                f"{first_line(error)}. Make the processor's sizes agree with each other."
            ) from None

    def _record(self, path: Indices, layer: nn.Module, output: Tensor) -> None:
        if len(output) != len(path):
            self.obstacle = "some of its layers work on groups of tokens"
            return
        empty = output.new_empty(len(self._tree), *output.shape[1:])
        self._expected.setdefault(layer, empty)[path] = output

    @contextmanager
    def _hook_layers(self, callback: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
        def hook(layer: nn.Module, inputs: Any, output: Any) -> None:
            states = output if isinstance(output, Tensor) else output[0]
            if states.shape[0] == 1:
                callback(layer, states[0])

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(hook))
            yield


class _OnceForEachLayer(TreeRecurrence):
    """The engine keeps one state for each layer."""

    _seen: tuple[nn.Module, ...] = ()

    def initial_states(self, layer: nn.Module, inputs: Convolution | Scan) -> Tensor:
        if layer in self._seen:
            raise NotImplementedError("it runs a recurrent layer more than once")
        self._seen += (layer,)
        return super().initial_states(layer, inputs)


def unsupported_reason(hf_model: Any) -> str | None:
    """Return why a model cannot pack sequences, as far as that shows without its weights."""
    layer_types = getattr(hf_model.config.get_text_config(), "layer_types", None) or ()
    if unknown := sorted({*layer_types} - _PACKABLE_LAYERS - _RECURRENT_LAYERS):
        return f"it has layers of the kind {unknown[0]}"
    modules = {*text_model(hf_model).modules()} - sound_modules(hf_model)
    recurrent = [*filter(is_recurrent, modules)]
    known = {part for layer in recurrent for part in layer.children()}
    if (
        any(isinstance(module, nn.Conv1d) and module not in known for module in modules)
        or len(recurrent) < sum(kind in _RECURRENT_LAYERS for kind in layer_types)
        or (getattr(hf_model, "_is_stateful", False) and not recurrent)
    ):
        return "it carries a state in a way that Burnish does not know"
    if needs_processor(hf_model.config) and not hasattr(hf_model.base_model, "get_image_features"):
        return "it does not encode images apart from text"
    # Few hybrids declare the interface, although they use it.
    if not (recurrent or getattr(hf_model, "_supports_attention_backend", False)):
        return "it does not use transformers' attention interface"
    return None


def _try_packing(policy: Policy, probe: _Probe) -> str | None:
    undo = fuse_layers(policy.text_model, recurrent_forward)
    policy.supports_packing = True
    policy.is_recurrent = any(map(is_recurrent, policy.text_model.modules()))
    # A vision tower keeps its own attention.
    policy.hf_model.set_attn_implementation(
        {"text_config": IMPLEMENTATION} if has_tower(policy.hf_model.config) else IMPLEMENTATION
    )
    if reason := _mismatch(policy, probe):
        undo()
        policy.supports_packing = policy.is_recurrent = False
    return reason


def _mismatch(policy: Policy, probe: _Probe) -> str | None:
    try:
        matches = probe.packed_matches()
    except (NotImplementedError, TypeError) as error:
        return first_line(error)
    if _has_window(policy) and not any(options.window for options in probe.options.values()):
        return "its sliding window exists only in its own masks"
    return None if matches else "packed sequences did not reproduce its own results"


def _has_window(policy: Policy) -> bool:
    config = policy.config
    if layer_types := getattr(config, "layer_types", None):
        return any("sliding" in kind for kind in layer_types)
    # Converted checkpoints often carry a stray key that their architecture never reads.
    return hasattr(type(config), "sliding_window") and bool(config.sliding_window)


def differs(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return bool(errors.nanmean() > (1e-3 if dtype.itemsize >= 4 else 0.05))
