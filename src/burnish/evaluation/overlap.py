"""BLEU and ROUGE, as sacrebleu and rouge-score compute them."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from burnish.evaluation.intervals import Estimate, mean_estimate
from burnish.evaluation.metrics import Measured
from burnish.evaluation.results import CORPUS_BLEU

_ROUGES = ("rougeL", "rouge1", "rouge2")
_RESAMPLES, _ORDERS = 1000, 4

Texts = Sequence[Sequence[str]]
"""Each problem's responses."""


def rouge(texts: Texts, references: Sequence[str]) -> Iterator[tuple[str, Measured]]:
    """F-measures, with stemming."""
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    scorer = RougeScorer(_ROUGES, tokenizer=DefaultTokenizer(use_stemmer=True))
    pairs = zip(texts, references, strict=True)
    scores = [[scorer.score(reference, text) for text in own] for own, reference in pairs]
    for name in _ROUGES:
        means = (fmean(s[name].fmeasure for s in own) if own else None for own in scores)
        yield name, Measured.of(means, mean_estimate)


def bleu(texts: Texts, references: Sequence[str]) -> Iterator[tuple[str, Measured]]:
    from sacrebleu.metrics.bleu import BLEU

    scorer = BLEU(effective_order=True)
    pairs = zip(texts, references, strict=True)
    scores = [[scorer.sentence_score(text, [ref]) for text in own] for own, ref in pairs]
    means = (fmean(score.score for score in own) if own else None for own in scores)
    by_sentence = Measured.of(means, mean_estimate)
    counts = np.array([np.sum([_counts(s) for s in own], 0) for own in scores if own])
    yield CORPUS_BLEU, by_sentence._replace(estimate=_corpus(counts) if len(counts) else None)
    yield "sentence_bleu", by_sentence


def _counts(score: Any) -> list[int]:
    return [*score.counts, *score.totals, score.sys_len, score.ref_len]


def _corpus(counts: Any) -> Estimate:
    """With a percentile bootstrap over problems, each of which is a row of `counts`."""
    from sacrebleu.metrics.bleu import BLEU

    def score(rows: Any) -> float:
        *orders, length, reference = rows.sum(0).tolist()
        return BLEU.compute_bleu(orders[:_ORDERS], orders[_ORDERS:], length, reference, "exp").score

    if len(counts) < 2:
        return Estimate(score(counts), 0.0, 100.0)
    random = np.random.default_rng(0)
    resampled = [score(random.choice(counts, len(counts))) for _ in range(_RESAMPLES)]
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Estimate(value := score(counts), min(low, value), max(high, value))
