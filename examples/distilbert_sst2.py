"""Quantizes DistilBERT, written in plain JAX, and asks whether it is still as good on SST-2.

    python examples/distilbert_sst2.py dev.tsv [--calibration text.txt]

The file is the SST-2 development set (Socher et al., 2013): a header, then a sentence and a label
on each line, in either order, with a tab between them. It needs huggingface_hub, safetensors and
tokenizers. The weights are distilbert/distilbert-base-uncased-finetuned-sst-2-english (Sanh et al.,
2019). With a text to calibrate on, it also tries fixed ranges.
"""

import argparse
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import metrix
from metrix import quant

REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PRETRAINED = "distilbert/distilbert-base-uncased"  # It has the same vocabulary, in one file.
LAYERS, HEADS = 6, 12


def load_model():
    """A function from token ids of shape (n, length), padded with 0, to two logits."""
    params = {}
    for key, array in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        name, _, part = key.removeprefix("distilbert.").removeprefix("transformer.").rpartition(".")
        params.setdefault(name, {})[part] = jnp.asarray(array if "embed" in name else array.T)
    return functools.partial(distilbert, params)


def distilbert(params, ids):
    def linear(name, x):
        return x @ params[name]["weight"] + params[name]["bias"]

    def normalize(name, x):
        x = jax.nn.standardize(x, epsilon=1e-12)
        return x * params[name]["weight"] + params[name]["bias"]

    def attend(name, x):
        query, key, value = (
            linear(f"{name}.{part}_lin", x).reshape(*ids.shape, HEADS, -1) for part in "qkv"
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(ids[:, None, None] == 0, -1e9, scores))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value)
        return linear(f"{name}.out_lin", mixed.reshape(x.shape))

    x = params["embeddings.word_embeddings"]["weight"][ids]
    x += params["embeddings.position_embeddings"]["weight"][: ids.shape[1]]
    x = normalize("embeddings.LayerNorm", x)
    for layer in (f"layer.{index}" for index in range(LAYERS)):
        x = normalize(f"{layer}.sa_layer_norm", x + attend(f"{layer}.attention", x))
        hidden = linear(f"{layer}.ffn.lin1", x)
        hidden *= (1 + jax.lax.erf(hidden * 0.5**0.5)) / 2  # GELU
        x = normalize(f"{layer}.output_layer_norm", x + linear(f"{layer}.ffn.lin2", hidden))
    return linear("classifier", jax.nn.relu(linear("pre_classifier", x[:, 0])))


def load_tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(PRETRAINED, "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.


def read_examples(path):
    """Each line's token ids and label."""
    tokenizer, examples = load_tokenizer(), []
    for line in Path(path).read_text(encoding="utf-8").splitlines()[1:]:
        first, second = line.split("\t")
        label, sentence = (first, second) if first.isdigit() else (second, first)
        examples.append((tokenizer.encode(sentence).ids, int(label)))
    return examples


def calibration_batches(path):
    """The first 256 sentences of a text that have at most 64 tokens, without labels."""
    tokenizer, text = load_tokenizer(), Path(path).read_text(encoding="utf-8-sig")
    sentences = (tokenizer.encode(each).ids for each in re.split(r"(?<=[.!?])\s+", text))
    examples = [(ids, 0) for ids in sentences if len(ids) <= 64][:256]
    return [metrix.Batch(batch.inputs, mask=batch.mask) for batch in in_batches(examples)]


def in_batches(examples, batch_size=32):
    """Like lengths go together, padded to a multiple of 32 so that few shapes compile."""
    examples = sorted(examples, key=lambda example: len(example[0]))
    batches = []
    for start in range(0, len(examples), batch_size):
        sentences, labels = zip(*examples[start : start + batch_size], strict=True)
        length = -(-len(sentences[-1]) // 32) * 32
        ids = np.int32([tokens + [0] * (length - len(tokens)) for tokens in sentences])
        batches.append(metrix.Batch(ids, np.int32(labels), mask=ids != 0))
    return batches


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the SST-2 development set, tab-separated")
    parser.add_argument("--calibration", type=Path, help="any other English text")
    options = parser.parse_args()

    model, examples = load_model(), read_examples(options.data)
    copies = {
        "no data": quant.quantize_model(model),
        "dynamic": quant.quantize_model(model, method="dynamic", embeddings="int8"),
    }
    if options.calibration:
        stats = quant.collect_statistics(model, calibration_batches(options.calibration))
        copies["calibrated"] = quant.quantize_model(model, stats)
    table = metrix.compare(model, copies, in_batches(examples))
    print(table, *(f"{name}\n{table[name]}" for name in copies), sep="\n\n")
    print(
        "\nThe fastest within one point of the float model:", table.best(max_drop=0.01, by="speed")
    )


if __name__ == "__main__":
    main()
