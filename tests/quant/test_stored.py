"""The statistics and plan files: those of version 1 still load, and damage gets a clear error."""

import functools
import json
import operator
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metrix import quant
from metrix.quant import _files
from metrix.quant._calibration.ranges import METHODS

pytestmark = pytest.mark.usefixtures("quick_compiles")

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = {quant.Statistics: FIXTURES / "statistics_v1.json", quant.Plan: FIXTURES / "plan_v1.json"}
WEIGHTS = {"hidden": np.float32([[1, -2], [0.5, 4]]), "head": np.float32([[1, 0], [0, 3]])}
X = np.float32([[1, 0], [-2, 3.5], [0.25, 1], [6, -1]])
JUNK = [
    None,
    True,
    -1,
    0,
    1,
    65535,
    2**62,
    10**400,
    1e300,
    0.5,
    float("nan"),
    "",
    "x",
    [],
    [[]],
    {},
]


def model(x):
    return x @ WEIGHTS["hidden"] @ WEIGHTS["head"]


def places(node, path=()):
    members = node.items() if isinstance(node, dict) else []
    for key, child in enumerate(node) if isinstance(node, list) else members:
        yield (*path, key)
        yield from places(child, (*path, key))


def test_version_1_loads(tmp_path):
    stats = quant.Statistics.load(FILES[quant.Statistics])
    assert (stats.layers, stats.metrics) == (("hidden", "head"), {"accuracy": 0.75})
    assert stats.range("hidden", "minmax") == (-2, 6)
    replayed = quant.quantize_model(model, plan=FILES[quant.Plan])
    assert replayed.precisions == {"hidden": "int8", "head": "float32"}

    fresh = quant.collect_statistics(model, [(X, [0, 1, 1, 1])])
    assert stats.merge(fresh).metrics == {"accuracy": 0.75}
    stats.save(tmp_path / "file")
    assert str(quant.Statistics.load(tmp_path / "file")) == str(stats) == str(fresh)


def test_version_1_lacks_the_means_so_they_are_estimated(tmp_path):
    quant.Statistics.load(FILES[quant.Statistics]).save(tmp_path / "file")
    (sums,) = json.loads((tmp_path / "file").read_text())["tensors"]["hidden"]["sums"]
    assert sum(sums) == pytest.approx(X.sum(), rel=0.01)
    assert np.divide(sums, len(X)) == pytest.approx(X.mean(axis=0), abs=0.2)


def test_the_newest_versions_load(tmp_path):
    stats = quant.Statistics.load(FIXTURES / "statistics_v2.json")
    assert stats.merge(stats).metrics == pytest.approx({"accuracy": 0.75, "f1": 0.8})
    plan = quant.quantize_model(model, stats, method="minmax", ignore="head").plan
    assert quant.quantize_model(model, plan=FIXTURES / "plan_v3.json").plan == plan
    plan.save(tmp_path / "file")
    assert (tmp_path / "file").read_text() == (FIXTURES / "plan_v3.json").read_text()

    text = (FIXTURES / "statistics_v2.json").read_text()
    (tmp_path / "file").write_text(text.replace("[-2.0,6.0]", "[-2.0,7.0]"))
    with pytest.raises(ValueError, match="fail their checksum"):
        quant.Statistics.load(tmp_path / "file")


@pytest.mark.parametrize("kind", ["stats", "plan"])
def test_a_file_fits_only_its_own_weights_and_their_rounded_copies(kind, rng, tmp_path):
    def network(params, x):
        return (x @ params["hidden"] + params["bias"]) @ params["head"]

    shapes = {"hidden": (2, 64), "bias": (64,), "head": (64, 64)}
    params = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    stats = quant.collect_statistics(original := functools.partial(network, params), [X])
    saved = stats if kind == "stats" else quant.quantize_model(original, stats, check=False).plan
    saved.save(tmp_path / "file")

    def rebuild(name, array):
        other = functools.partial(network, params | {name: array})
        quant.quantize_model(other, **{kind: tmp_path / "file"})

    for name, array in params.items():
        noise = rng.standard_normal(array.shape, np.float32)
        for other in (array[::-1].copy(), -array, array + noise / 500, array * 1.005):
            with pytest.raises(ValueError, match=f"other weights in '{name}'"):
                rebuild(name, other)
        rebuild(name, array * (1 + noise / 1e6))
        rebuild(name, array.astype("bfloat16").astype("float32"))


@pytest.mark.parametrize(
    ("kind", "file"), [*FILES.items(), (quant.Plan, FIXTURES / "plan_v3.json")]
)
@settings(max_examples=300)
@given(data=st.data())
def test_a_damaged_file_loads_or_is_refused_clearly(kind, file, tmp_path, data):
    document, path = json.loads(file.read_text()), tmp_path / "file"
    *parents, key = data.draw(st.sampled_from(list(places(document))))
    parent = functools.reduce(operator.getitem, parents, document)
    if data.draw(st.integers(0, 5)):
        parent[key] = data.draw(st.sampled_from(JUNK))
    else:
        del parent[key]
    path.write_text(json.dumps(document))
    try:
        loaded = kind.load(path)
    except ValueError as error:
        outcome = str(error)
    else:
        outcome = f"{path} {loaded}"
        for method in METHODS if kind is quant.Statistics else ():
            json.loads(loaded.to_json(method=method), parse_constant=pytest.fail)
    assert outcome.startswith(str(path))


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-9], "cut short"),
        (lambda content: b"\x93NUMPY" + content, "not a metrix"),
        (lambda content: b"[" * 5000, "not a metrix"),
        (lambda content: content.replace(b"metrix.", b"other."), "but a 'other"),
        (lambda content: json.dumps(json.loads(content) | {"version": 99}).encode(), "upgrade"),
        (lambda content: content + b" " * 2**20, "over 1 MB"),
    ],
)
def test_other_files_are_told_apart(kind, spoil, message, tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "MAX_FILE_BYTES", 2**20)
    (tmp_path / "file").write_bytes(spoil(FILES[kind].read_bytes()))
    with pytest.raises(ValueError, match=message):
        kind.load(tmp_path / "file")


def test_an_error_names_the_place_in_the_file(tmp_path):
    (tmp_path / "file").write_text(FILES[quant.Plan].read_text().replace("6.0", '"six"'))
    with pytest.raises(ValueError, match=r"damaged plan file: .*layers\[0\]\.range\[1\]"):
        quant.Plan.load(tmp_path / "file")


def test_a_reversed_range_is_reported_with_its_layer(tmp_path):
    (tmp_path / "file").write_text(FILES[quant.Plan].read_text().replace("6.0", "-6.0"))
    with pytest.raises(ValueError, match=r"'hidden' has a range from -2\.0 down to -6\.0"):
        quant.Plan.load(tmp_path / "file")


def test_ranges_are_exported_as_in_version_1(tmp_path):
    stats = quant.Statistics.load(FIXTURES / "statistics_v1.json")
    stats.to_json(tmp_path / "ranges.json", method="minmax")
    assert (tmp_path / "ranges.json").read_text() == (FIXTURES / "ranges_v1.json").read_text()
