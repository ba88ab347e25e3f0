import hashlib
import json
import struct
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.metrics import roc_auc_score

import metrix
from tests.core import stored
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_same(a, b):
    assert_close(dict(a.get_name_value()), dict(b.get_name_value()))
    assert_close(dict(a.get_global_name_value()), dict(b.get_global_name_value()))


def from_state_dict_fixture():
    metric = stored.make()
    with np.load(FIXTURES / "state-dict-v1.npz") as arrays:
        metric.load_state_dict(dict(arrays))
    return metric


@pytest.mark.parametrize(
    "load", [lambda: metrix.load(FIXTURES / "checkpoint-v1.metrix"), from_state_dict_fixture]
)
def test_version_1_opens_whole_and_goes_on(load):
    loaded, unbroken = load(), stored.mid_epoch()
    assert_same(loaded, unbroken)
    for metric in (loaded, unbroken):
        stored.feed(metric, slice(6, 8))
    assert_same(loaded, unbroken)
    assert loaded.get_global()[1][0] == 6 / 8
    assert loaded.get_global()[1][-2:] == [stored.SCORES.mean()] * 2
    assert loaded.get_metric("numpy_False").kept["sizes"] == [3, 3, 2]
    configs = [json.dumps(each.get_config(), sort_keys=True) for each in (loaded, unbroken)]
    assert configs[0].replace('"pooled": true', '"pooled": false') == configs[1]


def test_version_1_of_kept_rows_opens_whole_and_goes_on():
    loaded = metrix.load(FIXTURES / "kept-rows-v1.metrix")
    unbroken = stored.keeping_rows_mid_epoch()
    for metric in (loaded, unbroken):
        stored.feed_with_boxes(metric, slice(6, 8))
    assert_same(loaded, unbroken)
    assert loaded.result()["median"] == np.median(stored.SCORES)
    assert 0 < loaded.result()["boxes/ap"] < 1


def test_version_1_keeps_the_defaults_of_its_time():
    loaded = metrix.load(FIXTURES / "old-defaults-v1.metrix")
    wanted = {"mrr": 1, "ndcg": 0.5, "r2": 0.9996, "precision": 0.708333, "auroc": 0.5, "wer": 1}
    assert loaded.result()["boxes/ap"] == 1
    for _ in range(2):
        assert_close({name: loaded.result()[name] for name in wanted}, wanted)
        stored.feed_what_the_defaults_decide(loaded)


def test_version_1_is_refused_by_a_metric_with_another_default():
    path, like = FIXTURES / "old-defaults-v1.metrix", stored.with_old_defaults()
    with pytest.raises(metrix.CheckpointError, match=r"holds mrr=MRR\(empty='skip'\)"):
        metrix.load(path, like=like)
    members = {member.name: member.clone() for member in like.metrics} | {
        "mrr": metrix.MRR(empty="skip"),
        "precision": metrix.AveragePrecision(
            class_names=["no", "yes"], resolution=2, average="macro"
        ),
    }
    assert metrix.load(path, like=metrix.Collection(members)).result()["mrr"] == 1


def test_version_2_opens_whole_and_goes_on():
    loaded, unbroken = metrix.load(FIXTURES / "checkpoint-v2.metrix"), stored.of_version_2()
    restored = unbroken.clone()
    with np.load(FIXTURES / "state-dict-v2.npz") as arrays:
        restored.load_state_dict(dict(arrays))
    for metric in (loaded, restored, unbroken):
        stored.feed_with_boxes(metric, slice(6, 8))
    assert_same(loaded, unbroken)
    assert_same(restored, unbroken)
    assert loaded.result()["few"] == roc_auc_score(stored.LABELS, stored.SCORES)


@pytest.mark.parametrize(("version", "slack"), [(1, 0.06), (2, 0.005)])
def test_stored_intervals_open_and_go_on(version, slack):
    loaded = metrix.load(FIXTURES / f"intervals-v{version}.metrix")
    unbroken = stored.with_intervals()
    for _ in range(2):
        assert_same(loaded, unbroken)
        for name, ends in unbroken.intervals().items():
            assert loaded.intervals()[name] == pytest.approx(ends, abs=slack)
        for metric in (loaded, unbroken):
            metric.update(stored.LABELS, stored.SCORES)


def test_resuming_on_another_device_count(tmp_path):
    def on(count, values):
        mesh = Mesh(np.array(jax.devices("cpu")[:count]), "rows")
        return jax.device_put(values, NamedSharding(mesh, P("rows")))

    metric = metrix.Sum(name="total", on_invalid="skip")
    metric.update(None, on(8, np.float32([np.nan, *range(7)])))
    metric.reset_local()
    metric.update(None, [2.0**40])
    metrix.save(metric, tmp_path / "m")
    metric = metrix.load(tmp_path / "m")
    metric.update(None, on(2, np.ones(2, "f4")))
    assert (metric.get(), metric.get_global()[1]) == (("total", 2**40 + 2), 2**40 + 23)
    assert metric.invalid_counts() == {"nan_prediction": 1}


class Longest(metrix.EvalMetric):
    def __init__(self):
        super().__init__("longest")

    def reset(self):
        super().reset()
        self.sizes = {"seen": [], "last": np.zeros(2)}

    def update(self, labels, preds):
        self.sizes["seen"].append(len(preds))
        self.sum_metric += np.sum(preds)
        self.num_inst += len(preds)


def test_users_own_metrics_need_like(tmp_path):
    def make():
        return metrix.create([metrix.from_function(lambda _, p: 2 * p, name="twice"), Longest()])

    metric, like = make(), make()
    metric.update(None, [1.0, 2.0])
    metric.reset_local()
    metric.update(None, [6.0])
    metrix.save(metric, tmp_path / "m")
    with pytest.raises(metrix.CheckpointError, match="pass it as like="):
        metrix.load(tmp_path / "m")
    loaded = metrix.load(tmp_path / "m", like=like)
    assert (loaded.get()[1], loaded.get_global()[1]) == ([12, 6], [6, 3])
    assert loaded.get_metric(1).sizes["seen"] == [2, 1]
    assert np.isnan(like.get_global()[1]).all()
    with pytest.raises(metrix.CheckpointError, match=r"Longest\(\), not Sum\(\)"):
        metrix.load(tmp_path / "m", like=metrix.Sum())
    metric.get_metric(1).sizes["file"] = tmp_path
    with pytest.raises(TypeError, match="its attribute sizes holds a PosixPath"):
        metrix.save(metric, tmp_path / "m")


def test_a_class_is_not_taken_for_the_built_in_one_of_its_name(tmp_path):
    metrix.save(type("Sum", (metrix.Sum,), {"__module__": __name__})(), tmp_path / "m")
    with pytest.raises(metrix.CheckpointError, match="pass it as like="):
        metrix.load(tmp_path / "m")


@pytest.mark.filterwarnings("ignore")
def test_state_dict_through_orbax(tmp_path):
    metric, fresh = stored.mid_epoch(), stored.make()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"metric": metric.state_dict()})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", {"metric": fresh.state_dict()})
    fresh.load_state_dict(restored["metric"])
    assert_same(fresh, metric)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("14.closed.tally"), "checksum"),
        (lambda state: state["0.window.totals.total.limbs"].fill(99), "checksum"),
        (lambda state: state.update(version=np.array(1.9)), "malformed"),
        (lambda state: state.update(version=np.array(3)), "upgrade metrix"),
        (lambda s: s.update({"14.closed.tally": s["14.closed.tally"].ravel()}), "no array 14"),
    ],
)
def test_a_refused_state_dict_changes_nothing(change, message):
    metric, state = stored.mid_epoch(), stored.make().state_dict()
    change(state)
    with pytest.raises(metrix.CheckpointError, match=message):
        metric.load_state_dict(state)
    assert_same(metric, stored.mid_epoch())


def test_a_direction_set_later_and_either_spelling_of_the_average_are_kept(tmp_path):
    metric = metrix.create([metrix.Mean(), metrix.F1(num_classes=3)])
    with pytest.raises(ValueError, match="higher_is_better must be"):
        metric.get_metric("mean").higher_is_better = "max"
    metric.get_metric("mean").higher_is_better = np.True_
    metric.update([0, 1], [0, 2])
    metrix.save(metric, tmp_path / "m")
    assert metrix.load(tmp_path / "m").get_metric("mean").higher_is_better is True
    like = metrix.create([metrix.Mean(), metrix.F1(num_classes=3, average="macro")])
    assert metrix.load(tmp_path / "m", like=like).get()[1] == [1, 1 / 3]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    metric = metrix.create(["sum", "max", stored.StoredInNumpy()])
    path = tmp_path_factory.mktemp("good") / "m"
    metric.update(np.zeros(2), np.array([1.0, 2.0]))
    metric.reset_local()
    metrix.save(metric, path)
    return path, path.read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b"", "truncated"),
        (lambda b: b[:-1], "truncated"),
        (lambda b: b + b"\n", "damaged"),
        (lambda b: b[:-40] + b"x" + b[-39:], "checksum"),
        (lambda b: b"PK\x03\x04" + b, "no metrix checkpoint"),
        (lambda b: b[:8] + b"\x03" + b[9:], "upgrade metrix"),
    ],
)
def test_bad_files(good, tmp_path, change, message):
    (tmp_path / "bad").write_bytes(change(good[1]))
    with pytest.raises(metrix.CheckpointError, match=f"cannot load .*bad: .*{message}"):
        metrix.load(tmp_path / "bad")


def test_an_oversized_file_is_refused_unread(good, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.write(good[1])
        file.truncate(2**36)
    with pytest.raises(metrix.CheckpointError, match="the limit is 2 GiB"):
        metrix.load(tmp_path / "huge")


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["", "sum", "O", "<f8", "window"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("metric"), inner),
    max_leaves=4,
)


def with_one_change(node, data):
    keys = (
        list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
    )
    if not keys or data.draw(st.integers(0, 5)) == 5:
        return data.draw(JSON)
    key = data.draw(st.sampled_from(keys))
    node[key] = with_one_change(node[key], data)
    return node


@settings(max_examples=400)
@given(data=st.data())
def test_any_header_with_a_right_checksum_loads_or_is_refused(good, data):
    path, content = good[0].with_name("fuzzed"), good[1]
    (length,) = struct.unpack_from("<I", content, 12)
    header = json.dumps(with_one_change(json.loads(content[24 : 24 + length]), data)).encode()
    rest = header + content[24 + length : -32]
    body = content[:12] + struct.pack("<IQ", len(header), 24 + len(rest) + 32) + rest
    path.write_bytes(body + hashlib.sha256(body).digest())
    try:
        metric = metrix.load(path)
    except metrix.CheckpointError:
        return
    assert metric.get_metric(0).global_num_inst == 2
    assert len(metric.get_global()[1]) == 3


def test_a_killed_save_leaves_the_last_good_file(good, tmp_path):
    path = tmp_path / "m"
    path.write_bytes(good[1])
    code = "import os, sys, metrix; os.fsync = lambda _: os._exit(7)\n"
    code += "metrix.save(metrix.Min(), sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode == 7
    assert metrix.load(path).get_global()[1] == [3, 2, 1.5]


@pytest.mark.filterwarnings("ignore")
def test_a_pure_state_goes_through_flax_and_orbax(tmp_path):
    metric = metrix.create(["sum", "std", metrix.Quantile(q=[0.5, 0.9], resolution=0)])
    state, fresh = metric.accumulate(metric.init(), None, [1.0, 3.0]), {"metrics": metric.init()}
    restored = [serialization.from_bytes(fresh, serialization.to_bytes({"metrics": state}))]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"metrics": state})
        checkpointer.wait_until_finished()
        restored.append(checkpointer.restore(tmp_path / "step", fresh))
    for each in restored:
        assert np.hstack(list(metric.compute(each["metrics"]).values())).tolist() == [4, 1, 2, 3]
