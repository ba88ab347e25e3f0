"""How often intervals from a few sequences cover a whole set's value, for distilgpt2's losses.

Run `python -m benchmarks.real_losses TEXTS`, where the file has one text on each line.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

import metrix
from benchmarks.harness import print_table

MODEL, RUNS, SIZES, LEVELS = "distilbert/distilgpt2", 1000, (10, 30, 100), 31


@torch.no_grad()
def by_token(texts):
    """Each token's loss, and its KL divergence to a copy with 6-bit weights. Padding is NaN."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    rounded = copy.deepcopy(model)
    for weight in (x for x in rounded.transformer.h.parameters() if x.ndim == 2):
        step = weight.abs().amax(0) / LEVELS
        weight.copy_((weight / step).round() * step)
    sequences = tokenizer([tokenizer.bos_token + text for text in texts])["input_ids"]
    found = np.full((2, len(texts), max(map(len, sequences))), np.nan, np.float32)
    for row, ids in enumerate(map(torch.tensor, sequences)):
        p, q = (each(ids[None, :-1]).logits[0].log_softmax(-1) for each in (model, rounded))
        found[0, row, : len(p)] = -p[range(len(p)), ids[1:]]
        found[1, row, : len(p)] = (p.exp() * (p - q)).sum(-1)
    return dict(zip(["loss", "KL"], found, strict=True))


def coverage(values, size):
    """That of metrix's interval, and that of Student's over the tokens."""
    rng, truth, metric = np.random.default_rng(size), np.nanmean(values), metrix.Bootstrap("mean")
    found = []
    for sample in (values[rng.integers(len(values), size=size)] for _ in range(RUNS)):
        metric.reset()
        metric.update(None, sample, mask=(is_token := ~np.isnan(sample)))
        student = stats.ttest_1samp(sample[is_token], 0).confidence_interval()
        found.append([low <= truth <= high for low, high in (metric.interval(), student)])
    return " / ".join(f"{share:.1%}" for share in np.mean(found, axis=0))


if __name__ == "__main__":
    lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()
    figures = by_token([line for line in lines if line.strip()])
    rows = ([name, *(coverage(x, size) for size in SIZES)] for name, x in figures.items())
    header = ["mean", *(f"{size} sequences" for size in SIZES)]
    print_table("Coverage: metrix / Student's interval over the tokens", header, rows)
