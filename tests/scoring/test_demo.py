import gzip
import re
from importlib import resources

import numpy as np
from sklearn.datasets import load_digits

from metrix._cli.commands import demo


def test_the_demo_learns_and_ends_with_a_verdict(capsys):
    demo.run()
    out = capsys.readouterr().out
    found = dict(re.findall(r"(FP32|INT8) weights  accuracy (\S+)", out))
    assert min(float(found["FP32"]), float(found["INT8"])) > 0.9
    first, second, whole = map(float, re.findall(r"epoch 1 .* accuracy (\S+)", out))
    assert abs(whole - (first + second) / 2) < 1e-4
    assert re.findall(r"^pass: (\w+)", out, re.MULTILINE) == ["accuracy", "kl_divergence"]


def test_the_digits_are_unchanged():
    packed = resources.files("metrix._cli").joinpath("data/digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).splitlines(), delimiter=",")
    np.testing.assert_array_equal(table, np.column_stack(load_digits(return_X_y=True)))
