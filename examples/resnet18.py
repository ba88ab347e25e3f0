"""Quantizes ResNet-18, written in plain JAX, and compares the result with the float model.

    python examples/resnet18.py FOLDER_OF_PICTURES

It needs huggingface_hub, safetensors and pillow. The weights are timm/resnet18.a1_in1k (Wightman,
Touvron and Jégou, 2021). The pictures need no labels: the report is about agreement and speed.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from PIL import Image
from safetensors.numpy import load_file

import metrix
from metrix import quant

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load_model():
    """A function from pictures of shape (n, 224, 224, 3) to ImageNet logits."""
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    params = {"fc": {"kernel": stored["fc.weight"].T, "bias": stored["fc.bias"]}}
    for key, kernel in stored.items():
        if kernel.ndim == 4:  # A convolution, into which its batch norm is folded.
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            gain = stored[f"{norm}.weight"] / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
            bias = stored[f"{norm}.bias"] - gain * stored[f"{norm}.running_mean"]
            params[name] = {"kernel": kernel.transpose(2, 3, 1, 0) * gain, "bias": bias}
    return functools.partial(resnet18, jax.tree.map(jnp.asarray, params))


def resnet18(params, pictures):
    x = jax.nn.relu(convolve(params["conv1"], pictures, stride=2))
    padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shortcut = params.get(f"{block}.downsample.0")
        y = jax.nn.relu(convolve(params[f"{block}.conv1"], x, stride=2 if shortcut else 1))
        y = convolve(params[f"{block}.conv2"], y)
        x = jax.nn.relu(y + (convolve(shortcut, x, stride=2) if shortcut else x))
    return x.mean((1, 2)) @ params["fc"]["kernel"] + params["fc"]["bias"]


def convolve(layer, x, stride=1):
    padding = [(len(layer["kernel"]) // 2,) * 2] * 2
    y = lax.conv_general_dilated(
        x, layer["kernel"], (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return y + layer["bias"]


def random_crops(paths, count, *, seed, batch_size=32):
    """Batches of `count` square crops in all, from the pictures in turn."""
    rng = np.random.default_rng(seed)

    def crop(path):
        with Image.open(path) as picture:
            side = min(picture.size) * rng.uniform(0.5, 1)
            left, top = (rng.uniform(0, size - side) for size in picture.size)
            square = picture.convert("RGB").resize(
                (224, 224), box=(left, top, left + side, top + side)
            )
        return (np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION

    for start in range(0, count, batch_size):
        numbers = range(start, min(start + batch_size, count))
        yield np.stack([crop(paths[number % len(paths)]) for number in numbers])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a folder of JPEG or PNG pictures")
    folder = parser.parse_args().folder
    paths = sorted(p for p in folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        parser.error(f"there are no JPEG or PNG pictures in {folder}")

    model = load_model()
    stats = quant.collect_statistics(model, random_crops(paths, 256, seed=0))
    int8 = quant.quantize_model(model, stats)
    print(int8, end="\n\n")
    print(metrix.compare(model, int8, random_crops(paths, 256, seed=1)))


if __name__ == "__main__":
    main()
