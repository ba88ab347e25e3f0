"""`LinearHead` against whole logits, at GPT-2's sizes. Give a number to change the tokens."""

import resource
import sys
from functools import partial

import jax
import numpy as np

import metrix
from benchmarks.harness import print_table, race

TOKENS, FEATURES, CLASSES = 8192, 768, 50257


def peak_bytes():
    """The most that this process has held so far. Linux counts in kilobytes, and macOS in bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def main(tokens=TOKENS):
    metric = metrix.create(["acc", metrix.TopKAccuracy(5), metrix.Perplexity(from_logits=True)])
    rng = np.random.default_rng(0)
    labels = jax.device_put(rng.integers(CLASSES, size=tokens))
    hidden = jax.device_put(rng.standard_normal((tokens, FEATURES), np.float32) / FEATURES**0.5)
    kernel = jax.device_put(rng.standard_normal((FEATURES, CLASSES), np.float32))
    operands = jax.block_until_ready((labels, hidden, kernel))

    def step(as_preds, labels, hidden, kernel):
        return metric.accumulate(metric.init(), labels, as_preds(hidden, kernel))

    ways = {"`LinearHead`": metrix.LinearHead, "logits": jax.numpy.matmul}
    programs = {n: jax.jit(partial(step, f)).lower(*operands).compile() for n, f in ways.items()}
    runs = {n: lambda p=p: list(metric.compute(p(*operands)).values()) for n, p in programs.items()}
    figures = {}
    for name, run in runs.items():  # The peak only rises, so the smaller one goes first.
        run()
        memory = programs[name].memory_analysis()
        planned = memory.temp_size_in_bytes, memory.argument_size_in_bytes
        figures[name] = np.array([planned[0], sum(planned), peak_bytes()]) / 1e6

    timed = race(runs, rounds=3)
    np.testing.assert_allclose(*(timing.result for timing in timed.values()), rtol=1e-5)
    head, logits = (np.append(figures[name], timed[name].seconds * 1e3) for name in ways)
    print_table(
        f"Top-1, top-5 and perplexity: {tokens:,} tokens, a head of {kernel.shape}",
        ["", "temporaries, MB", "with the inputs, MB", "the process's peak, MB", "milliseconds"],
        [
            *(
                [name, *(f"{x:,.0f}" for x in row)]
                for name, row in zip(ways, (head, logits), strict=True)
            ),
            ["ratio", *(f"{x:.2f}" for x in head / logits)],
        ],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
