"""From the names of models to what was found for each."""

from collections.abc import Sequence
from dataclasses import replace

from burnish.analysis.weights.comparing import Tally, compare
from burnish.analysis.weights.divergence import KlSettings, measure_kl
from burnish.analysis.weights.opening import open_weights
from burnish.analysis.weights.result import WeightDiff


def measure(
    base: str, names: Sequence[str], eta: float, kl: KlSettings | None, trust_remote_code: bool
) -> WeightDiff:
    old = open_weights(base, trust_remote_code)
    tallies, overlap = compare(old, [open_weights(n, trust_remote_code, old) for n in names], eta)
    models = [_result(base, *own, eta) for own in zip(names, tallies, strict=True)]
    models = [_with_kl(model, kl) for model in models] if kl else models
    return WeightDiff.of_several(models, overlap) if len(models) > 1 else models[0]


def _result(base: str, tuned: str, tally: Tally, eta: float) -> WeightDiff:
    if broken := {name: c.non_finite for name, c in tally.tensors.items() if c.non_finite}:
        tally.notes.append(
            f"{sum(broken.values()):,} weights are infinite or NaN in {tuned} or in its base, the "
            f"first in {next(iter(broken))}. They count as changed, and are left out of the norms."
        )
    if tally.is_narrower:
        tally.notes.append(
            f"A tuned model is stored in fewer bits than {base}, so mere rounding counts as "
            "change, except in the sparsity in bf16."
        )
    return WeightDiff(base, (tuned,), eta, tally.tensors, tally.bands.tolist(), tuple(tally.notes))


def _with_kl(model: WeightDiff, settings: KlSettings) -> WeightDiff:
    (name,) = model.tuned
    if model.total.non_finite:
        return replace(model, notes=(*model.notes, f"With such weights, {name} has no KL."))
    return replace(model, divergence=measure_kl(model.base, name, settings))
