"""Quantizes distilgpt2 in several ways, and ranks the copies by quality and size.

    python examples/distilgpt2_quantized.py text.txt [--recipes int4-gptq ...]

The UTF-8 file is cut into sequences of 128 tokens. The first calibrate, and the last are scored, so
no text serves for both. It needs what distilgpt2.py, beside this file, needs.
"""

import argparse
from pathlib import Path

from distilgpt2 import load_model, tokenize

import metrix
from metrix import quant

LENGTH, BATCH_SIZE = 128, 4
INT4 = {"weights": "int4", "activations": None, "block_size": 32, "embeddings": "int8"}
FP8 = {"weights": "float8_e4m3fn", "activations": "float8_e4m3fn"}
RECIPES = {
    "int8-weights": {"activations": None},
    "int8-weights-smooth": {"activations": None, "smooth": 0.5},
    "int8-dynamic": {"method": "dynamic"},
    "int8-dynamic-smooth": {"method": "dynamic", "smooth": 0.5},
    "int8-calibrated": {},
    "int8-calibrated-smooth": {"smooth": 0.8},
    "fp8": FP8 | {"embeddings": "int8", "smooth": 0.5},
    "int4": INT4 | {"smooth": 0.5},
    "int4-gptq": INT4 | {"rounding": "gptq"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--calibrate", type=int, default=16, help="batches of 512 tokens")
    parser.add_argument("--score", type=int, default=24, help="batches of 512 tokens")
    options = parser.parse_args()

    ids, size = tokenize(options.text.read_text(encoding="utf-8-sig")), BATCH_SIZE * LENGTH
    batches = list(ids[: len(ids) // size * size].reshape(-1, BATCH_SIZE, LENGTH))
    if len(batches) < (needed := options.calibrate + options.score):
        parser.error(f"{options.text} has {len(ids):,} tokens, and this takes {needed * size:,}")

    model = load_model()
    stats = quant.collect_statistics(model, batches[: options.calibrate])
    copies = {name: quant.quantize_model(model, stats, **RECIPES[name]) for name in options.recipes}
    print(metrix.compare(model, copies, batches[-options.score :], task="next_token"))


if __name__ == "__main__":
    main()
