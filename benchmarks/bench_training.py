"""What top-1, top-5 and cross-entropy, with a Speedometer, add to a jitted training step.

A few percent of a step is less than a machine drifts by. So the loops take turns, five steps at a
time and in a shuffled order, and each window is compared with the bare loop's of the same round.
"""

import functools
import io
import itertools
import logging
import time

import jax
import numpy as np
import optax

import metrix
from benchmarks.harness import print_added
from metrix.callbacks import BatchEndParam, Speedometer

BATCH_SIZE, FEATURES = 128, 784
STEP_SECONDS = 0.01
TURN, WINDOW, ROUNDS = 5, 50, 20


def new_metric():
    return metrix.create(["acc", metrix.TopKAccuracy(5), metrix.CrossEntropy(from_logits=True)])


def train(params, x, labels):
    def loss(params):
        hidden = functools.reduce(lambda h, w: jax.nn.relu(h @ w), params[:-1], x)
        logits = hidden @ params[-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    gradients, logits = jax.grad(loss, has_aux=True)(params)
    return [w - 1e-3 * g for w, g in zip(params, gradients, strict=True)], logits


step = jax.jit(train, donate_argnums=0)


def bare():
    def turn(params, batches):
        for x, labels in batches:
            params, _ = step(params, x, labels)
        return params

    return turn


def updating(copies):
    metrics = [new_metric() for _ in range(copies)]
    speedometer, count = Speedometer(BATCH_SIZE, WINDOW), itertools.count(1)

    def turn(params, batches):
        for x, labels in batches:
            params, logits = step(params, x, labels)
            for metric in metrics:
                metric.update(labels, logits)
            speedometer(BatchEndParam(0, next(count), metrics[0]))
        return params

    return turn


def carrying():
    metric = new_metric()
    speedometer, count = Speedometer(BATCH_SIZE, WINDOW), itertools.count(1)
    state = empty = metric.init()

    @functools.partial(jax.jit, donate_argnums=0)
    def carrying_step(params, state, x, labels):
        params, logits = train(params, x, labels)
        return params, metric.accumulate(state, labels, logits)

    def turn(params, batches):
        nonlocal state
        for x, labels in batches:
            params, state = carrying_step(params, state, x, labels)
            if (nbatch := next(count)) % WINDOW == 0:
                metric.merge_state(state)
                state = empty
            speedometer(BatchEndParam(0, nbatch, metric))
        return params

    return turn


def timed(loop, params, batches):
    start = time.perf_counter()
    params = jax.block_until_ready(loop(params, batches))
    return params, (time.perf_counter() - start) / len(batches)


def sized_params(rng, batches, classes):
    """The weights of a network whose step takes about `STEP_SECONDS` on this machine."""
    width = 512
    for _ in range(3):
        shapes = itertools.pairwise((FEATURES, width, classes))
        params = jax.device_put([rng.standard_normal(s, np.float32) / s[0] ** 0.5 for s in shapes])
        params, _ = timed(bare(), params, batches)
        params, seconds = timed(bare(), params, batches * 5)
        width = 32 * max(1, round(width * STEP_SECONDS / seconds / 32))
    return params


def measure(classes):
    lines = io.StringIO()
    logging.getLogger("metrix").addHandler(logging.StreamHandler(lines))
    logging.getLogger("metrix").setLevel(logging.INFO)
    rng = np.random.default_rng(0)
    pictures = rng.standard_normal((TURN, BATCH_SIZE, FEATURES), np.float32)
    labels = rng.integers(0, classes, (TURN, BATCH_SIZE), np.int32)
    batches = jax.device_put(list(zip(pictures, labels, strict=True)))
    params = sized_params(rng, batches, classes)

    loops = {
        "no metrics": bare(),
        "no metrics again (the noise)": bare(),
        "`update`, one metric for window and epoch": updating(1),
        "`update`, two copies of the metric": updating(2),
        "`accumulate` inside the step": carrying(),
    }
    seconds = {name: [] for name in loops}
    for _ in range((1 + ROUNDS) * WINDOW // TURN):
        for name in rng.permutation(list(loops)):
            params, per_step = timed(loops[name], params, batches)
            seconds[name].append(per_step)
    assert lines.getvalue().count("cross-entropy=") == 3 * (1 + ROUNDS)

    # Each window holds one log line. The first compiled.
    windows = {name: np.reshape(x, (1 + ROUNDS, -1))[1:].mean(1) for name, x in seconds.items()}
    print_added(
        f"A training step: {BATCH_SIZE} rows, {len(params[-1])} hidden units, {classes:,} classes",
        windows,
    )


def main():
    for classes in (100, 1000):
        measure(classes)


if __name__ == "__main__":
    main()
