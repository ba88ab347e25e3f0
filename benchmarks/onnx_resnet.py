"""ResNet-18 as an ONNX file, and pictures to feed it.

The weights are timm's `resnet18.a1_in1k` (Wightman et al., 2021; Apache 2.0). The pictures are
random crops of the photographs that come with scikit-image and scikit-learn.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def write_resnet18(path: Path) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes = []

    def add(op_type: str, name: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def conv(x: str, name: str, norm: str, stride: int) -> str:
        pad = weights[f"{name}.weight"].shape[-1] // 2
        x = add("Conv", name, x, f"{name}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return add("BatchNormalization", norm, x, *parts)

    x = add("Relu", "relu", conv("image", "conv1", "bn1", 2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = add("Relu", f"{block}.relu1", conv(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = conv(y, f"{block}.conv2", f"{block}.bn2", 1)
        if stride == 2:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = add("Relu", f"{block}.relu2", add("Add", f"{block}.add", y, x))
    x = add("Flatten", "flatten", add("GlobalAveragePool", "pool", x))
    logits = add("Gemm", "fc", x, "fc.weight", "fc.bias", transB=1)

    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["N", 3, 224, 224])],
        [helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, ["N", 1000])],
        [numpy_helper.from_array(value, name) for name, value in weights.items() if value.ndim],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path)


def write_pictures(path: Path, count: int, seed: int) -> None:
    """Save `count` crops as bytes, so that the timed jobs need no decoding."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    photos += [data.stereo_motorcycle()[0], *load_sample_images().images]
    random, crops = np.random.default_rng(seed), []
    for index in range(count):
        photo = Image.fromarray(photos[index % len(photos)])
        side = random.uniform(0.4, 1) * min(photo.size)
        left, top = (random.uniform(0, size - side) for size in photo.size)
        crop = photo.resize((224, 224), Image.BILINEAR, (left, top, left + side, top + side))
        crops.append(np.asarray(crop)[:, :: random.choice([-1, 1])])
    np.stack(crops).tofile(path)


def read_pictures(path: Path, count: int, batch_size: int = 32) -> Iterator[np.ndarray]:
    """Normalised batches, of which one is in memory at a time."""
    with path.open("rb") as file:
        for _ in range(count // batch_size):
            pixels = np.fromfile(file, np.uint8, batch_size * 224 * 224 * 3)
            batch = (pixels.reshape(-1, 224, 224, 3) / np.float32(255) - MEAN) / STD
            yield np.ascontiguousarray(batch.transpose(0, 3, 1, 2))
