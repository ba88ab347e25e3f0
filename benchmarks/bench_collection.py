"""What twenty scalars and three class metrics add to the step of examples/language_model.py.

Every loop's step works out the twenty scalars, so only the metrics differ. The loops take turns in
a shuffled order, and each turn ends with a read of all values. Give a number to change the rounds.
"""

import sys
import time

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu import metrics as clu
from flax import nnx

import metrix
from benchmarks.harness import print_added
from examples import language_model as example

TURN, ROUNDS = 5, 30
NAMES = [f"scalar_{number}" for number in range(20)]


def learn(model, inputs, labels, _, mask):
    """The scalars are the norms of the ten gradients and of the ten parameters."""
    model, gradients, logits, _ = example.learn(model, inputs, labels, mask)
    norms = map(jnp.linalg.norm, jax.tree.leaves((gradients, model[0])))
    return model, labels, logits, dict(zip(NAMES, norms, strict=True))


def loop(empty, add, read):
    """A turn of steps that carry a state: from a model and batches, to a model and the values."""

    @jax.jit
    def step(model, state, batch):
        model, *outputs = learn(model, *batch)
        return model, add(state, *outputs)

    def turn(model, batches):
        state = empty
        for batch in batches:
            model, state = step(model, state, batch)
        return model, {name: float(value) for name, value in read(state).items()}

    return turn


def bare():
    return loop(dict.fromkeys(NAMES, jnp.float32(0)), lambda *outputs: outputs[-1], lambda _: {})


def with_metrix():
    metrics = metrix.Collection(
        top1=metrix.Accuracy(),
        top5=metrix.TopKAccuracy(5),
        nll=metrix.CrossEntropy(from_logits=True),
        **{name: metrix.Mean() for name in NAMES},
    )

    def add(state, labels, logits, scalars):
        return metrics.accumulate(state, labels, logits, **scalars)

    return loop(metrics.init(), add, metrics.compute)


def peer_inputs(labels, logits, scalars):
    """Neither peer has top-5 or cross-entropy, so they average these. A rank beats `top_k` here."""
    own = jnp.take_along_axis(logits, labels[..., None], -1)
    top5 = ((logits > own).sum(-1) < 5).astype(jnp.float32)
    nll = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {"labels": labels, "logits": logits, "top5": top5, "nll": nll, **scalars}


def with_clu():
    means = {name: clu.Average.from_output(name) for name in ("top5", "nll", *NAMES)}
    collection = flax.struct.dataclass(clu.Collection.create(top1=clu.Accuracy, **means))

    def add(state, *outputs):
        return state.merge(collection.single_from_model_output(**peer_inputs(*outputs)))

    return loop(collection.empty(), add, lambda state: state.compute())


def with_nnx():
    means = {name: nnx.metrics.Average(name) for name in ("top5", "nll", *NAMES)}
    # Split once, as Flax advises for speed, so that no step walks the graph.
    graph, empty = nnx.split(nnx.MultiMetric(top1=nnx.metrics.Accuracy(), **means))

    def add(state, *outputs):
        metrics = nnx.merge(graph, state, copy=True)
        metrics.update(**peer_inputs(*outputs))
        return nnx.state(metrics)

    return loop(empty, add, lambda state: nnx.merge(graph, state).compute())


def main(rounds=ROUNDS):
    tokens, sizes = example.tokenize("\n".join(example.topics.values()))
    batches = jax.device_put(list(example.epoch_batches(tokens, sizes, 0))[:TURN])
    params = example.new_params()
    model = jax.device_put((params, example.optimizer.init(params)))
    loops = {
        "no metrics": bare(),
        "no metrics again (the noise)": bare(),
        "metrix": with_metrix(),
        "CLU": with_clu(),
        "`nnx.MultiMetric`": with_nnx(),
    }
    ours, *peers = [turn(model, batches)[1] for turn in loops.values()][2:]
    for theirs in peers:
        np.testing.assert_allclose([theirs[name] for name in ours], [*ours.values()], rtol=1e-3)

    rng, seconds = np.random.default_rng(0), {name: [] for name in loops}
    for _ in range(rounds):
        for name in rng.permutation(list(loops)):
            start = time.perf_counter()
            jax.block_until_ready(loops[name](model, batches))
            seconds[name].append((time.perf_counter() - start) / TURN)
    print_added(
        f"Twenty scalars and three class metrics on a transformer's step, read every {TURN} steps",
        {name: np.array(times) for name, times in seconds.items()},
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
