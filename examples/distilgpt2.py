"""distilgpt2's forward pass in plain JAX. Run as a script, it checks itself against PyTorch's.

    python examples/distilgpt2.py

It needs huggingface_hub, safetensors and tokenizers, and the check needs torch and transformers.
The weights (350 MB) are distilbert/distilgpt2, by Hugging Face.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS = 6, 12


def load_model():
    """A function from token ids of shape (n, length) to logits of shape (n, length, 50257)."""
    params = {}
    for key, array in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        name, _, part = key.removeprefix("transformer.").rpartition(".")
        if not name.endswith(".attn"):  # That is a stored causal mask.
            params.setdefault(name, {})[part] = jnp.asarray(array)
    return functools.partial(gpt2, params)


def gpt2(params, ids):
    def linear(name, x):
        return x @ params[name]["weight"] + params[name]["bias"]

    def normalize(name, x):
        x = x - x.mean(axis=-1, keepdims=True)
        x *= jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)
        return x * params[name]["weight"] + params[name]["bias"]

    def attend(name, x):
        parts = jnp.split(linear(f"{name}.c_attn", x), 3, axis=-1)
        query, key, value = (part.reshape(*ids.shape, HEADS, -1) for part in parts)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(ids.shape[1], dtype=bool), scores, -jnp.inf))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value)
        return linear(f"{name}.c_proj", mixed.reshape(x.shape))

    x = params["wte"]["weight"][ids] + params["wpe"]["weight"][: ids.shape[1]]
    for block in (f"h.{index}" for index in range(LAYERS)):
        x += attend(f"{block}.attn", normalize(f"{block}.ln_1", x))
        hidden = jax.nn.gelu(linear(f"{block}.mlp.c_fc", normalize(f"{block}.ln_2", x)))
        x += linear(f"{block}.mlp.c_proj", hidden)
    return normalize("ln_f", x) @ params["wte"]["weight"].T  # The head is tied to the table.


def tokenize(text):
    """The ids of the text's tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    return np.int32(tokenizer.encode(text).ids)


def main():
    import torch
    from transformers import AutoModelForCausalLM

    ids = tokenize(__doc__)[None]
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(REPOSITORY).eval()(torch.tensor(ids)).logits
    with jax.default_matmul_precision("highest"):
        difference = np.abs(jax.jit(load_model())(ids) - theirs.numpy()).max()
    print(f"On {ids.size} tokens, the logits differ from PyTorch's by at most {difference:.1e}")
    if not difference < 2e-3:  # The logits are about 100 in size.
        raise SystemExit("the two forward passes differ")


if __name__ == "__main__":
    main()
