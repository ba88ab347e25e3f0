import json
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from scipy import special

from metrix._cli import flags, main
from metrix._cli.data import batches
from tests.models.onnx_graphs import Builder, linear_net, run_plainly

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROWS = 320
X = np.random.default_rng(0).normal(size=(ROWS, 6)).astype(np.float32)
Y = np.where(np.arange(ROWS) % 4, X.argmax(1), X.argmin(1))
X[np.arange(ROWS), X.argmax(1)] += 1  # A margin that int8 keeps.

MODULE = """
import jax.numpy as jnp

WEIGHT = jnp.eye(6)
seen = []

def model(x):
    return x @ WEIGHT

def fragile(x):
    offset = 1e5 * WEIGHT[0]
    return (x + offset) @ WEIGHT - offset

def recording(x):
    print("chatter")
    seen.append(x)
    return x

def crashing(x):
    raise KeyError("oops")

def exiting(x):
    raise SystemExit(0)
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("metrix._util.progress.QUIET_SECONDS", 600)  # However slow the machine is.
    monkeypatch.setattr(sys, "path", list(sys.path))
    linear_net("net.onnx", np.eye(6))
    linear_net("worse.onnx", -np.eye(6))
    np.savez("val.npz", x=X, y=Y)
    np.save("x.npy", X)
    np.save("y.npy", Y)
    Path("cli_nets.py").write_text(MODULE)
    yield
    sys.modules.pop("cli_nets", None)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        found = main(shlex.split(command))
        out, run.err = capsys.readouterr()
        assert found == status, run.err
        return json.loads(out) if "--json" in command else out

    return run


def colour_net(shape, axes):
    """Answers with the strongest of red, green and blue."""
    net = Builder(image=shape)
    net.save("colour.onnx", net.add("ReduceMean", "y", "image", axes=axes, keepdims=0))
    for name, colour in {"a": "red", "b": "lime", "c": "blue"}.items():
        Path("pictures", name).mkdir(parents=True)
        for file, shade in {"1.PNG": colour, "2.jpg": "red"}.items():
            Image.new("RGB", (9, 7), shade).save(Path("pictures", name, file))


@pytest.mark.parametrize("model", ["net.onnx", "cli_nets:model"])
@pytest.mark.parametrize("data", ["val.npz", "x.npy --labels y.npy"])
def test_score(run, model, data):
    result = run(f"score {model} --data {data} --json")
    assert result["metrics"] == {"accuracy": 0.75, "top_k_accuracy_5": 0.75}
    assert result["num_examples"] == ROWS
    assert "0.75" in run(f"score {model} --data {data}")


def test_metrics_take_options(run):
    result = run("score net.onnx --data val.npz --metrics top6,ce:from_logits=true --json")
    loss = np.mean(np.log(np.exp(X).sum(1)) - X[np.arange(ROWS), Y])
    assert list(result["metrics"].values()) == pytest.approx([1, loss], rel=1e-5)


def test_examples_are_shuffled_then_skipped_then_limited(run):
    options = "--shuffle-seed 3 --skip-batches 2 --max-examples 40"
    result = run(f"score cli_nets:recording --data val.npz {options} --json")
    rows = np.random.default_rng(3).permutation(ROWS)[64:104]
    seen = sys.modules["cli_nets"].seen[:2]  # A third call only times the model.
    np.testing.assert_array_equal(np.concatenate(seen), X[rows])
    assert result["metrics"]["accuracy"] == np.mean(rows % 4 != 0)
    assert "chatter" in run.err


@pytest.mark.parametrize(
    "keys", ["", "--input-key b --input-key a", "--input-key b=zeros --input-key a=a"]
)
def test_several_inputs(run, keys):
    net = Builder(a=["N", 6], b=["N", 6])
    net.save("two.onnx", net.add("Sub", "y", "a", "b"))
    np.savez("two.npz", b=0 * X, zeros=0 * X, a=X.astype(">f4"), truth=Y)
    result = run(f"score two.onnx --data two.npz {keys} --label-key truth --json")
    assert result["metrics"]["accuracy"] == 0.75


@pytest.mark.parametrize(("shape", "axes"), [(["N", 3, 4, 5], [2, 3]), ([4, 5, 5, 3], [1, 2])])
def test_the_model_sets_the_pictures_size_and_layout(run, shape, axes):
    colour_net(shape, axes)
    assert (
        run("score colour.onnx --mean 0 --std 1 --data pictures --json")["metrics"]["accuracy"]
        == 4 / 6
    )
    result = run(
        "score colour.onnx --data pictures --mean 1,-1,1 --std 1 --decode-threads 1 --json"
    )
    assert result["metrics"]["accuracy"] == 2 / 6
    Path("labels.csv").write_text("file;label\na/1.PNG;0\nb\\2.jpg;0\n")
    result = run("score colour.onnx --mean 0 --std 1 --data pictures --labels labels.csv --json")
    assert (result["metrics"]["accuracy"], result["num_examples"]) == (1, 2)


def test_folder_names_are_numbered_in_sorted_order(run):
    colour_net(["N", 3, 4, 5], [2, 3])
    Path("pictures/a").rename("pictures/d")  # Now only the red picture in b has the right number.
    assert (
        run("score colour.onnx --mean 0 --std 1 --data pictures --json")["metrics"]["accuracy"]
        == 1 / 6
    )
    assert "classes in sorted order, numbered from 0: 'b', 'c', 'd'" in run.err


def test_named_classes_must_be_all_of_the_models(run):
    colour_net(["N", 3, 4, 5], [2, 3])
    Path("pictures/a").rename("elsewhere")
    run("score colour.onnx --mean 0 --std 1 --data pictures", status=2)
    assert "names 2 classes, but the model has 3" in run.err


def test_class_names_give_the_order_and_allow_for_missing_classes(run):
    colour_net(["N", 3, 4, 5], [2, 3])
    Path("pictures/a").rename("pictures/red")
    Path("pictures/b").rename("elsewhere")
    Path("names.txt").write_text("red\nb\nc\n")
    command = "score colour.onnx --mean 0 --std 1 --data pictures --class-names names.txt"
    assert run(f"{command} --json")["metrics"]["accuracy"] == 3 / 4
    run(f"{command} --label-offset 1", status=2)
    assert "names 3 classes and --label-offset adds 1, but the model has 3" in run.err


def test_a_label_offset_skips_the_models_background_class(run):
    colour_net(["N", 3, 4, 5], [2, 3])
    Path("pictures/a").rename("elsewhere")
    run("score colour.onnx --mean 0 --std 1 --data pictures", status=2)
    assert "--label-offset 1" in run.err
    result = run("score colour.onnx --mean 0 --std 1 --data pictures --label-offset 1 --json")
    assert result["metrics"]["accuracy"] == 2 / 4


def test_a_label_offset_leaves_negative_labels_to_be_ignored(run):
    np.save("y.npy", np.where(np.arange(ROWS) % 4, Y + 1, -100).astype(np.int8))
    options = "--label-offset -1 --metrics acc:ignore_label=-100"
    result = run(f"score net.onnx --data x.npy --labels y.npy {options} --json")
    assert result["metrics"]["accuracy"] == 1


def test_padding_is_left_out_by_a_flag_or_else_refused(run):
    for name, operator in {"plain": "Max", "other": "Mul"}.items():
        net = Builder(tokens=["N", 6], attention_mask=["N", 6])
        net.save(f"{name}.onnx", net.add(operator, "y", "tokens", "attention_mask"))
    mask = np.float32(np.arange(6) < 1 + np.arange(ROWS)[:, None] % 6)
    np.savez("text.npz", tokens=2 + X**2, attention_mask=mask, y=X)
    command = "compare plain.onnx other.onnx --data text.npz --metrics mae --json"
    run(command.replace(" --json", ""), status=2)
    assert "attention_mask may mark padding" in run.err
    report = run(f"{command} --mask-key attention_mask")
    assert (report["snr_db"], report["notes"], run.err) == (None, [], "")
    expected = np.abs(2 + X**2 - X)[mask > 0].mean()
    assert report["metrics"]["mae"]["candidate"] == pytest.approx(expected)


def test_clusters_and_a_relative_budget(run):
    np.savez("chunks.npz", x=X, y=Y, document=(np.arange(ROWS) // 32).astype(str))
    command = "compare net.onnx net.onnx --data chunks.npz --max-drop 4% --json"
    assert run(command)["verdict"]["max_drop"] == pytest.approx(0.04 * 0.75)
    assert run(f"{command} --cluster-key document", status=3)["verdict"]["more_examples"] > ROWS


def test_speed_only(run):
    assert run("score net.onnx --random-input --max-examples 70 --json")["num_examples"] == 70
    run("score cli_nets:recording --random-input --input-shape 2x3 --batch-size 4")
    assert {x.shape for x in sys.modules["cli_nets"].seen} == {(4, 2, 3)}
    assert run("compare net.onnx worse.onnx --random-input --json")["agreement"] == 0


@pytest.mark.parametrize("classes", [range(6), [2, 0, 5, 1, 4, 3]])
def test_a_part_of_sorted_examples_is_a_fair_sample(run, classes):
    labels = np.repeat(classes, 100)
    np.savez("sorted.npz", x=np.eye(6, dtype="f4")[labels % 3], y=labels)
    result = run("score net.onnx --data sorted.npz --max-examples 200 --json")
    assert result["metrics"]["accuracy"] == pytest.approx(0.5, abs=0.1)


def test_probabilities_are_not_read_as_logits(run):
    linear_net("swapped.onnx", np.eye(6)[::-1])
    p = special.softmax(X, axis=1)
    np.save("p.npy", p)
    command = "compare net.onnx swapped.onnx --data p.npy --json"
    expected = special.rel_entr(p, p[:, ::-1]).sum(axis=1).mean()
    for flag in ("--probabilities", ""):
        assert run(f"{command} {flag}")["kl_divergence"] == pytest.approx(expected, rel=1e-4)


def test_the_whole_job(run):
    text = run("calibrate net.onnx --data val.npz")
    assert "FP32 accuracy: 0.75" in text
    assert "net_statistics.json" in text
    result = run("quantize net.onnx --method minmax --json")
    assert (result["method"], result["precisions"]) == ("minmax", {"dense": "int8"})
    assert 0 < np.abs(run_plainly("net_int8.onnx", x=X)[0] - X).max() < 0.02
    text = run("compare net.onnx net_int8.onnx --data val.npz --max-drop 0.05 --html report.html")
    assert "pass: accuracy" in text
    assert "dense" in Path("report.html").read_text()


def test_a_callable_is_quantized_to_a_plan(run):
    run("calibrate cli_nets:model --data x.npy")
    assert "model_int8.json" in run("quantize cli_nets:model")
    report = run("compare cli_nets:model model_int8.json --data val.npz --json")
    assert 30 < report["snr_db"] < 60


def test_a_model_quantized_elsewhere_is_compared(run):
    linear_net("net.onnx", np.eye(6) + 0.01)
    quantize_dynamic("net.onnx", "theirs.onnx", reduce_range=True)
    report = run("compare net.onnx theirs.onnx --data val.npz --json")
    assert report["metrics"]["accuracy"]["candidate"] == 0.75
    assert 25 < report["snr_db"] < 60
    run("calibrate theirs.onnx --data val.npz", status=2)
    assert "already quantized" in run.err


def test_max_drop_tunes(run):
    result = run("quantize net.onnx --data val.npz --max-drop 0.1 --json")
    assert result["report"]["verdict"]["outcome"] == "pass"
    assert run_plainly("net_tuned.onnx", x=X)[0].argmax(1).tolist() == X.argmax(1).tolist()


def test_layers_are_ignored_inline_or_from_a_file(run):
    net = Builder(x=["N", 6])
    for name, source in zip("abcd", "xabc", strict=True):
        net.add("MatMul", name, source, net.random(6, 6))
    net.save("deep.onnx", "d")
    Path("skip.txt").write_bytes(b"\xef\xbb\xbflayer\r\nd\r\n")
    result = run("quantize deep.onnx --data x.npy --ignore a,b --ignore-file skip.txt --json")
    assert [name for name, kind in result["precisions"].items() if kind == "int8"] == ["c"]
    Path("skip.txt").write_text("a\ne\n")
    run("quantize deep.onnx --data x.npy --ignore-file skip.txt", status=2)
    assert "skip.txt, line 2: 'e' matches no layer" in run.err


@pytest.mark.parametrize(
    ("candidate", "drop", "status", "verdict"),
    [("net", 0.1, 0, "pass"), ("worse", 0.1, 1, "fail"), ("worse", 0.5, 3, "inconclusive")],
)
def test_the_exit_status_is_the_verdict(run, candidate, drop, status, verdict):
    command = f"compare net.onnx {candidate}.onnx --data val.npz"
    assert run(f"{command} --max-drop {drop} --json", status)["verdict"]["outcome"] == verdict
    assert run(f"{command} --json")["verdict"] is None


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("score net.onnx", "name the examples with --data"),
        ("score gone.onnx --data val.npz", "gone.onnx: no such file"),
        ("score net.onnx --data gone.npz", "gone.npz: no such file"),
        ("score net.pt --data val.npz", "'net.pt' is not a model"),
        ("score cli_nets:gone --data val.npz", "no attribute 'gone'"),
        ("score cli_nets:seen --data val.npz", "is a list; name a callable"),
        ("score gone.nets:model --data val.npz", "can't import gone.nets"),
        ("score cli_nets:crashing --data val.npz", "KeyError: 'oops'"),
        ("score cli_nets:exiting --data val.npz", "SystemExit"),
        ("score cli_nets:model --random-input", "--input-shape"),
        ("score net.onnx --data x.npy", "x.npy: has no labels"),
        ("score net.onnx --data val.npz --input-key z", "no array is named 'z' (found: 'x', 'y')"),
        ("score net.onnx --data y.npy --labels y.npy", "net.onnx takes 'x' (float32, any x 6)"),
        ("score net.onnx --data val.npz --labels short.npy", "short.npy: 3 labels for 320"),
        ("score net.onnx --data val.npz --labels from_one.npy", "from_one.npy: "),
        ("score net.onnx --data val.npz --class-names y.npy", "can't be used with arrays"),
        ("score net.onnx --random-input --shuffle-seed 0", "--shuffle-seed can't be used"),
        ("quantize net.onnx --method dynamic --batch-size 8", "--batch-size can't be used"),
        ("compare net.onnx net.onnx --data val.npz --probabilities", "some are negative"),
        ("score net.onnx --data val.npz --mask-key m", "no array is named 'm'"),
        ("score net.onnx --data val.npz --cluster-key y", "unknown: --cluster-key"),
        ("calibrate net.onnx --data x.npy --label-offset 1", "x.npy: has no labels"),
        ("score net.onnx --data val.npz --skip-batches 10", "leaves none of the 320"),
        ("score net.onnx --data val.npz --batch-size 0", "a whole number from 1 up"),
        ("score net.onnx --data val.npz --batch 8", "unknown: --batch 8"),
        ("score net.onnx --data val.npz --mean 0.5", "--mean can't be used with arrays"),
        ("score net.onnx --data . --mean 123.68,116.78,103.94", "write 0.485,0.458,0.4076"),
        ("score net.onnx --data . --std 0", "must be above 0"),
        ("score net.onnx --data .", "not a batch of pictures"),
        ("score net.onnx --data val.npz --metrics acuracy", "--metrics acuracy: "),
        ("score net.onnx --data val.npz --metrics acc:5", "write options as in"),
        ("quantize net.onnx --method mse", "run metrix calibrate first"),
        ("quantize net.onnx --by speed", "--by can't be used without --max-drop"),
        ("quantize net.onnx --statistics val.npz", "val.npz"),
        ("quantize net.onnx --max-drop 0.1", "name them with --data"),
        ("quantize net.onnx --data val.npz --output ./net.onnx", "net.onnx is an input"),
        ("calibrate net.onnx --data val.npz --output link", "val.npz is an input"),
        ("calibrate cli_nets:model --data val.npz --output cli_nets.py", "is an input"),
        ("calibrate net.onnx --data val.npz --output gone/s.json", "there is no folder"),
        ("compare net.onnx worse.onnx --data val.npz --html worse.onnx", "is an input"),
        ("compare net.onnx net.onnx --data x.npy --max-drop 0.1", "has no labels"),
        ("compare net.onnx net.onnx --data val.npz --max-drop one%", "one point of accuracy"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(run, command, message):
    np.save("short.npy", Y[:3])
    np.save("from_one.npy", Y + 1)
    Path("link").symlink_to("val.npz")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    assert run(command, status=2) == ""
    (line,) = run.err.splitlines()
    assert line.startswith("metrix: error: ")
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("score --data val.npz --metrics ce", "pass --metrics NAME:from_logits=true"),
        ("score --data val.npz --metrics f1", "pass --metrics NAME:num_classes=6"),
        ("score --data val.npz --metrics acc,acc", "--metrics NAME:name=OTHER"),
        ("score --data val.npz --labels from_one.npy", "--metrics NAME:ignore_label=VALUE"),
        ("score --data val.npz --labels x.npy", "--metrics, such as mse, acc:threshold=0.5"),
        ("quantize --data val.npz --max-examples 1 --max-drop 1", "give more with --data"),
        (
            "compare net.onnx --data val.npz --metrics f1:num_classes=6:average=none --max-drop 1",
            "give to --judge-by one",
        ),
    ],
)
def test_remedies_name_flags_and_not_arguments(run, command, remedy):
    np.save("from_one.npy", Y + 1)
    run(f"{command} net.onnx", status=2)
    assert remedy in run.err
    assert not re.search(r" \w+ ?=", run.err)


def test_warnings_name_flags_too(run):
    np.save("x.npy", np.vstack([X[1:], np.full(6, np.nan)]))
    with warnings.catch_warnings(action="always"):
        run("calibrate net.onnx --data x.npy --labels y.npy")
    assert "left out of the ranges\n" in run.err
    assert "pass --metrics NAME:on_invalid=skip" in run.err


def test_statistics_of_another_model_are_named(run):
    run("calibrate net.onnx --data x.npy")
    linear_net("net.onnx", 2 * np.eye(6))
    run("quantize net.onnx", status=2)
    assert "error: net_statistics.json: the statistics are of another model" in run.err


@pytest.mark.parametrize(("module", "extra"), [("onnxruntime", "onnx"), ("PIL.Image", "images")])
def test_a_missing_extra_says_what_to_install(run, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    run("score net.onnx --data .", status=2)
    (line,) = run.err.splitlines()
    assert f'pip install ".[{extra}]"' in line


def test_progress_shows_only_on_a_terminal(run, monkeypatch):
    run("score net.onnx --data val.npz")
    assert run.err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(batches._tqdm(), "monitor_interval", 0)  # Or its thread would outlive us.
    run("score net.onnx --data val.npz")
    assert "/320" in run.err


def test_the_helps_examples_parse(run):
    for command in ("", "score", "calibrate", "quantize", "compare"):
        lines = run(f"{command} --help").partition("examples:\n")[2].splitlines()
        examples = [shlex.split(line, comments=True) for line in lines if line.startswith("  ")]
        assert examples
        for _, *words in examples:
            assert flags.parse(words).command == words[0]


def test_python_m_gives_the_exit_status():
    command = [sys.executable, "-m", "metrix", "score", Path("gone.onnx").absolute()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "gone.onnx: no such file" in done.stderr


def fields(document):
    """The path and the JSON type of everything in a document."""
    if isinstance(document, dict):
        return {f"{key}.{path}" for key, each in document.items() for path in fields(each)}
    return {"number" if type(document) in (int, float) else type(document).__name__}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("score", "score net.onnx --data val.npz"),
        ("calibrate", "calibrate net.onnx --data val.npz"),
        ("quantize", "quantize net.onnx --data val.npz"),
        ("report", "compare net.onnx net.onnx --data val.npz --max-drop 0.1"),
        ("comparison", "compare net.onnx net.onnx worse.onnx --data val.npz --max-drop 0.1"),
    ],
)
def test_json_keeps_every_field_of_version_1(run, name, command):
    first = json.loads((Path(__file__).parents[1] / "fixtures" / f"{name}_v1.json").read_text())
    found = run(f"{command} --json")
    assert (found["format"], found["version"]) == (first["format"], 1)
    assert fields(first) - fields(found) == set()


def test_quantize_needs_no_data_and_reaches_smoothing_and_gptq(run):
    assert run("quantize net.onnx --json")["method"] == "weight-only"
    assert run("compare net.onnx net_int8.onnx --data x.npy --json")["agreement"] == 1
    flags = "--weights int4 --block-size 16 --activations none --smooth 0.5 --rounding gptq"
    assert "smooth=0.5, rounding='gptq'" in run(f"quantize net.onnx --data x.npy {flags}")
    run("compare net.onnx net_int4.onnx --data x.npy --html page.html")
    assert "<td>int4</td>" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("net.onnx --max-drop 0.0001", 3, "too few to show"),
        ("cli_nets:fragile --max-drop 0.01 --activations int8 --smooth none", 1, "can't be met"),
    ],
)
def test_a_missed_budget_writes_no_model(run, command, status, cause):
    before = set(Path().glob("*.*"))
    printed = run(f"quantize {command} --data val.npz", status=status)
    assert set(Path().glob("*.*")) == before
    assert cause in run.err
    assert "nearest miss" in printed
    assert "Not checked" not in printed


def test_long_work_shows_progress_in_a_log(run, monkeypatch):
    monkeypatch.setattr("metrix._util.progress.QUIET_SECONDS", 0)
    run("quantize net.onnx --data x.npy")
    assert re.search(r"(?s)calibrating.* of 320 examples.*checking", run.err)


def test_several_candidates_are_ranked_and_the_best_verdict_is_the_status(run):
    Path("other").mkdir()
    linear_net("other/worse.onnx", np.eye(6)[[1, 0, 2, 3, 4, 5]])
    judge = "--data x.npy --max-drop 0.05 --judge-by agreement"
    text = run(f"compare net.onnx worse.onnx ./net.onnx other/worse.onnx {judge} --html page.html")
    rows = [line.split() for line in text.splitlines() if line.endswith(("pass", "fail"))]
    assert [row[:2] for row in rows] == [
        ["net.onnx", "100.00%"],
        ["other/worse.onnx", f"{np.mean(X.argmax(1) > 1):.2%}"],
        ["worse.onnx", "0.00%"],
    ]
    assert "give --task next_token or --task embedding" in text
    assert "Smallest that passes: net.onnx" in Path("page.html").read_text()
    found = run(f"compare net.onnx worse.onnx other/worse.onnx {judge} --json", status=1)
    assert found["best"] == {"size": None, "speed": None}


def test_embeddings_are_judged_without_labels_or_padding(run):
    for name, sign in {"a.onnx": 1, "b.onnx": -1}.items():
        net = Builder(x=["N", 2, 3], attention_mask=["N", 2])
        net.save(name, net.add("Mul", "y", "x", np.float32([[1], [sign]])))
    np.savez("text.npz", x=X.reshape(-1, 2, 3), attention_mask=np.tile([1, 0], (ROWS, 1)))
    found = run("compare a.onnx b.onnx --data text.npz --task embedding --max-drop 0.02 --json")
    assert (found["cosine"], found["agreement"], found["notes"], run.err) == (1, None, [], "")


def test_a_language_model_is_scored_on_its_own_inputs(run):
    net = Builder(x=["N", 4])
    ids = net.add("Cast", "ids", "x", to=7)
    net.save("lm.onnx", net.add("Gather", "y", np.log(np.float32([[1, 4], [4, 1]])), ids))
    np.save("ids.npy", [[0, 1, 0, 1]])
    found = run("score lm.onnx --data ids.npy --task next-token --json")
    assert found["metrics"] == {"perplexity": pytest.approx(5 / 4)}


def test_quantize_tunes_without_labels(run):
    found = run("quantize net.onnx --data x.npy --max-drop 0.01 --judge-by kl_divergence --json")
    assert found["report"]["verdict"]["metric"] == "kl_divergence"
    assert 0 <= found["report"]["kl_divergence"] < 0.01


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("net.onnx --data x.npy", "given twice"),
        ("--data x.npy --max-drop 0.1", "Without labels, --judge-by takes agreement"),
        ("--data x.npy --judge-by cosine", "--judge-by can't be used without --max-drop"),
        ("--data val.npz --max-drop 0.1 --judge-by kl", "choose from accuracy"),
        ("--data x.npy --task next_token", "--task next_token needs token ids"),
    ],
)
def test_bad_comparisons(run, rest, message):
    run(f"compare net.onnx net.onnx {rest}", status=2)
    assert message in run.err


@pytest.mark.parametrize(
    ("options", "output", "operator"),
    [
        ("--method dynamic", "net_int8.onnx", "DynamicQuantizeLinear"),
        ("--weights INT4 --activations none --block-size 16", "net_int4.onnx", "MatMulNBits"),
        ("--symmetric --data x.npy", "net_int8.onnx", "QuantizeLinear"),
    ],
)
def test_quantize_writes_each_kind_of_onnx_model(run, options, output, operator):
    assert run(f"quantize net.onnx {options} --json")["output"] == output
    assert operator in {node.op_type for node in onnx.load(output).graph.node}
    assert run(f"compare net.onnx {output} --data x.npy --json")["agreement"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rounding gptq", "--rounding gptq needs examples; give --data"),
        ("--smooth 0.5", "--smooth needs statistics; give --data"),
        ("--weights int4 --activations int8", "add --activations none"),
        ("--weights int4 --activations none", "such as --block-size 32"),
        ("--symmetric --method dynamic", "leave out --symmetric"),
        ("--activations none --method mse", "--method can't be used with --activations none"),
        ("--embeddings int8 --data val.npz --max-drop 1", "has no embedding table"),
    ],
)
def test_bad_schemes(run, options, message):
    run(f"quantize net.onnx {options}", status=2)
    assert message in run.err


def test_the_advice_for_a_ruined_model_is_a_flag_that_works(run):
    with warnings.catch_warnings(action="always"):
        run("quantize cli_nets:fragile --data x.npy --activations int8")
    assert "most likely to help is --smooth 0.8" in run.err
    run("quantize cli_nets:model --data x.npy --smooth 0.8")
    assert run("compare cli_nets:model model_int8.json --data x.npy --json")["agreement"] == 1


def test_pictures_are_prepared_as_the_models_own_file_says(run):
    colour_net(["N", 3, 4, 4], [2, 3])
    run("score colour.onnx --data pictures --mean 0", status=2)
    assert "--mean 0 --std 1" in run.err

    config = {"size": 4, "image_mean": [0, 0, -2], "image_std": [1, 1, 1]}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    run("score colour.onnx --data pictures", status=2)
    assert "config.json beside it" in run.err

    Path("config.json").write_text('{"model_type": "vit"}')
    Path("onnx").mkdir()
    Path("colour.onnx").rename("onnx/colour.onnx")
    command = "score onnx/colour.onnx --data pictures --json"
    assert run(command)["metrics"]["accuracy"] == 2 / 6  # That mean turns all of them blue.
    assert run(f"{command} --mean 0 --std 1")["metrics"]["accuracy"] == 4 / 6
    run("score onnx/colour.onnx --data pictures --resize 8", status=2)


def test_markdown_never_takes_the_place_of_a_model(run):
    for own in ("--max-drop 0.5 --output b.onnx --markdown b.onnx", "--markdown a.md"):
        run(f"quantize net.onnx --data val.npz {own}", status=2)


def test_the_results_are_printed_before_the_page_is_drawn(run, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("metrix.Report.to_html", interrupt)
    assert "accuracy" in run("compare net.onnx worse.onnx --data val.npz --html a.html", status=130)
