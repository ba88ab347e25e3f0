"""Writes the files that the guides' commands read into the current folder.

It trains two small networks on the handwritten digits that come with scikit-learn (E. Alpaydin and
C. Kaynak, CC BY 4.0). It needs scikit-learn, and the extras `images` and `onnx`.

    net.onnx          the larger network
    calibration.npz   200 of the 1,000 pictures that it was trained on
    val.npz, val/     the other 797 with their labels, as arrays and as a folder for each class
    preds.csv         what the smaller (old) and the larger (new) network say of those
"""

import csv
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

GRAPH = """
    <ir_version: 8, opset_import: ["" : 17]>
    net (float[N, 1, 8, 8] x) => (float[N, 10] logits) {
        pixels = Flatten(x)
        hidden = Gemm(pixels, w1, b1)
        active = Relu(hidden)
        logits = Gemm(active, w2, b2)
    }
"""


def write_onnx(net, path):
    model = onnx.parser.parse_model(GRAPH)
    for name, array in zip(["w1", "w2", "b1", "b2"], net.coefs_ + net.intercepts_, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)


def write_pictures(pictures, labels, folder):
    for number, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        path = Path(folder, str(label), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(np.round(255 * picture[0]))).save(path)


def main():
    x, y = load_digits(return_X_y=True)
    x = np.float32(x / 16)
    options = {"learning_rate_init": 0.01, "tol": 0.001, "random_state": 0}
    old, new = (MLPClassifier([width], **options).fit(x[:1000], y[:1000]) for width in (8, 128))
    write_onnx(new, "net.onnx")

    pictures = x.reshape(-1, 1, 8, 8)
    np.savez("calibration.npz", x=pictures[:200])
    np.savez("val.npz", x=pictures[1000:], y=y[1000:])
    write_pictures(pictures[1000:], y[1000:], "val")

    x, y = x[1000:], y[1000:]
    ink = np.where(x.mean(axis=1) > 0.3, "heavy", "light")
    with Path("preds.csv").open("w", newline="") as file:
        rows = zip(y, old.predict(x), new.predict(x), ink, strict=True)
        csv.writer(file).writerows([("truth", "old", "new", "ink"), *rows])


if __name__ == "__main__":
    main()
