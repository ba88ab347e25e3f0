"""A small transformer on Python's own reference text, data-parallel, that stops and resumes.

    JAX_NUM_CPU_DEVICES=4 python examples/language_model.py run --stop-after 70
    JAX_NUM_CPU_DEVICES=4 python examples/language_model.py run    # goes on from step 70

The epochs' values are those of a run that never stopped. It needs optax and orbax-checkpoint.
"""

import argparse
import collections
import itertools
import logging
import math
import re
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import metrix
from metrix.callbacks import BatchEndParam, Speedometer

VOCABULARY, WIDTH, HEADS, LAYERS = 1024, 128, 4, 2
BATCH_SIZE, LENGTH, WINDOW = 32, 64, 20

optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))
metrics = metrix.Collection(
    loss=metrix.Mean(),
    grad_norm=metrix.Max(),
    accuracy=metrix.Accuracy(),
    perplexity=metrix.Perplexity(from_logits=True),
    tokens=metrix.Sum(),
    token_bytes=metrix.Mean(),
    bits_per_byte=metrix.derived(lambda loss, token_bytes: loss / token_bytes / math.log(2)),
)


def tokenize(text):
    """The commonest words are tokens, and the rest are spelled in bytes. Returns (ids, sizes)."""
    words = re.findall(rb" ?\w+|\s+|.", text.encode())
    common = collections.Counter(w for w in words if len(w) > 1).most_common(VOCABULARY - 256)
    ids = {word: [256 + place] for place, (word, _) in enumerate(common)}
    tokens = np.array([token for word in words for token in ids.get(word, word)], np.int32)
    return tokens, np.array([1] * 256 + list(map(len, ids)), np.int32)[tokens]


def epoch_batches(tokens, sizes, epoch):
    """Batches of (inputs, labels, the labels' bytes, mask). The last is padded."""
    starts = np.random.default_rng(epoch).permutation(np.arange(0, len(tokens) - LENGTH, LENGTH))
    for first in range(0, len(starts), BATCH_SIZE):
        at = starts[first : first + BATCH_SIZE, None] + np.arange(LENGTH)
        batch, mask = metrix.pad_batch((tokens[at], tokens[at + 1], sizes[at + 1]), BATCH_SIZE)
        yield *batch, mask


def new_params():
    def matrix(*shape):
        return 0.02 * rng.standard_normal(shape, np.float32)

    rng, shapes = np.random.default_rng(0), [(1, 3), (1, 1), (1, 4), (4, 1)]
    layers = [[matrix(a * WIDTH, b * WIDTH) for a, b in shapes] for _ in range(LAYERS)]
    return {"words": matrix(VOCABULARY, WIDTH), "places": matrix(LENGTH, WIDTH), "layers": layers}


def forward(params, inputs):
    x = params["words"][inputs] + params["places"]
    for to_heads, from_heads, up, down in params["layers"]:
        heads = (jax.nn.standardize(x) @ to_heads).reshape(*inputs.shape, 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ from_heads
        x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
    return jax.nn.standardize(x) @ params["words"].T


def learn(model, inputs, labels, mask):
    """The next (parameters, optimizer state), and this batch's gradients, logits and losses."""

    def loss(params):
        logits = forward(params, inputs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(where=mask[:, None]), (logits, losses)

    params, moments = model
    gradients, outputs = jax.grad(loss, has_aux=True)(params)
    updates, moments = optimizer.update(gradients, moments, params)
    return (optax.apply_updates(params, updates), moments), gradients, *outputs


@jax.jit
def train_step(model, state, inputs, labels, sizes, mask):
    model, gradients, logits, losses = learn(model, inputs, labels, mask)
    scalars = {"grad_norm": optax.tree.norm(gradients), "tokens": mask.sum() * LENGTH}
    return model, metrics.accumulate(
        state, labels, logits, mask=mask, loss=losses, token_bytes=sizes, **scalars
    )


def train(text, folder, epochs=2, stop_after=None):
    """Train on from the folder's checkpoint, if any. Returns the values of the epochs that end."""
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    everywhere, by_rows = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    params, done, history = new_params(), 0, {}
    model, empty = jax.device_put(((params, optimizer.init(params)), metrics.init()), everywhere)
    checkpointer, path = ocp.StandardCheckpointer(), Path(folder, "checkpoint").absolute()
    if path.exists():
        model, done, saved = checkpointer.restore(path, (model, done, metrics.state_dict()))
        metrics.load_state_dict(saved)

    tokens, sizes = tokenize(text)
    batches = [list(epoch_batches(tokens, sizes, epoch)) for epoch in range(epochs)]
    steps = itertools.product(range(epochs), range(len(batches[0])))
    state, speedometer = empty, Speedometer(BATCH_SIZE, WINDOW, tokens="tokens")
    for epoch, nbatch in itertools.islice(steps, done, stop_after):
        if nbatch == 0:
            metrics.reset()
        model, state = train_step(model, state, *jax.device_put(batches[epoch][nbatch], by_rows))
        done, is_last = done + 1, nbatch == len(batches[epoch]) - 1
        if nbatch % WINDOW == 0 or is_last or done == stop_after:
            metrics.merge_state(state)
            state = empty
            speedometer(BatchEndParam(epoch, nbatch, metrics))
        if is_last:
            history[epoch] = metrics.result()
            print(f"epoch {epoch}: {history[epoch]}")
    checkpointer.save(path, (model, done, metrics.state_dict()), force=True)
    checkpointer.close()
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where the checkpoint is kept")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("metrix").setLevel(logging.INFO)
    train("\n".join(topics.values()), **vars(parser.parse_args()))
