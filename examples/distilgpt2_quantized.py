"""Quantizes distilgpt2 by default and to a budget, and ranks the copies.

    python examples/distilgpt2_quantized.py text.txt [--max-kl 0.05]

The UTF-8 file is cut into sequences of 128 tokens. The first calibrate, the next tune, and the last
are scored, so no text serves twice. It needs what distilgpt2.py, beside this file, needs.
"""

import argparse
from pathlib import Path

from distilgpt2 import load_model, tokenize

import metrix
from metrix import quant

LENGTH, BATCH_SIZE = 128, 4


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--max-kl", type=float, help="also tune, to this KL divergence")
    parser.add_argument("--tune", type=int, default=16, help="batches of 512 tokens")
    parser.add_argument("--calibrate", type=int, default=16, help="batches of 512 tokens")
    parser.add_argument("--score", type=int, default=24, help="batches of 512 tokens")
    options = parser.parse_args()

    ids, size = tokenize(options.text.read_text(encoding="utf-8-sig")), BATCH_SIZE * LENGTH
    batches = list(ids[: len(ids) // size * size].reshape(-1, BATCH_SIZE, LENGTH))
    tuning = options.tune if options.max_kl else 0
    if len(batches) < (needed := options.calibrate + tuning + options.score):
        parser.error(f"{options.text} has {len(ids):,} tokens, and this takes {needed * size:,}")

    model = load_model()
    stats = quant.collect_statistics(model, batches[: options.calibrate])
    copies = {
        "no data": quant.quantize_model(model),
        "calibrated": quant.quantize_model(model, stats),
    }
    if options.max_kl:
        aim = {"max_drop": options.max_kl, "metric": "kl_divergence", "task": "next_token"}
        copies["tuned"], _ = quant.tune(model, stats, batches[options.calibrate :][:tuning], **aim)
    print(metrix.compare(model, copies, batches[-options.score :], task="next_token"))


if __name__ == "__main__":
    main()
