import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.special import log_softmax
from sklearn import metrics as sk

import metrix
from metrix._engine import programs
from metrix._engine.placement import Placement
from metrix.inputs._layout import Arrays
from tests.metrics.catalogue import EVERY, example_for
from tests.metrics.feeding import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

DEVICES = jax.devices("cpu")
ROWS, CLASSES = 64, 4096


def mesh_of(kind=AxisType.Auto):
    return Mesh(np.reshape(DEVICES, (4, 2)), ("rows", "classes"), axis_types=(kind, kind))


def composite():
    members = ["acc", "top_k_acc_5", metrix.CrossEntropy(from_logits=True)]
    return metrix.create([*members, metrix.F1(num_classes=CLASSES)])


@pytest.fixture
def batch(rng):
    labels = rng.integers(CLASSES, size=ROWS, dtype="i4")
    scores = rng.normal(size=(ROWS, CLASSES)).astype("f4")
    scores[np.arange(ROWS), labels] += 3
    return labels, scores


def reference(labels, scores):
    return [
        sk.accuracy_score(labels, scores.argmax(1)),
        sk.top_k_accuracy_score(labels, scores, k=5, labels=range(CLASSES)),
        -log_softmax(scores.astype("f8"), axis=1)[np.arange(len(labels)), labels].mean(),
        sk.f1_score(labels, scores.argmax(1), average="macro"),
    ]


@pytest.mark.parametrize(
    ("spec", "kind"),
    [
        (P(("rows", "classes")), AxisType.Auto),
        (P(None, ("rows", "classes")), AxisType.Auto),
        (P("rows", "classes"), AxisType.Auto),
        (P("rows", "classes"), AxisType.Explicit),
    ],
)
def test_sharded_scores_are_never_gathered(batch, spec, kind):
    mesh, metric = mesh_of(kind), composite()
    labels = jax.device_put(batch[0], NamedSharding(mesh, P(spec[0])))
    scores = jax.device_put(batch[1], NamedSharding(mesh, spec))
    metric.update(labels, scores)
    metric.reset_local()
    assert_close(metric.get_global()[1], reference(*batch))

    stores, placement = [member._store for member in metric.metrics], Placement.of(scores)
    program = programs.update(tuple(programs.Reader(store.spec) for store in stores), placement)
    windows = [store.on(placement).empty for store in stores]
    text = program.lower(windows, Arrays(labels, scores)).compile().as_text()
    moved = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\(", text)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(moved))
    assert 0 < max(np.prod(list(map(int, shape.split(",")))) for shape in shapes) <= 3 * CLASSES


def test_explicit_meshes_inside_and_outside_jit(batch):
    mesh, metric = mesh_of(AxisType.Explicit), composite()
    with jax.set_mesh(mesh):
        sharded = jax.device_put(batch, (P("rows"), P("rows", "classes")))
        metric.merge_state(jax.jit(metric.accumulate)(metric.init(), *sharded))
        metric.update(*batch)
        metric.reset_local()
        assert_close(metric.get_global()[1], reference(*batch))


def test_a_list_of_uneven_shards_stays_on_its_devices(batch):
    metric, cuts = metrix.TopKAccuracy(5), [30, 30, 60]
    shards = [jax.device_put(np.split(x, cuts), DEVICES[:4]) for x in batch]
    with (
        jax.transfer_guard_device_to_host("disallow"),
        jax.transfer_guard_device_to_device("disallow"),
    ):
        metric.update(*shards)
    used = {device for each in metric._store.on_device for device in each.sharding.device_set}
    assert used == {DEVICES[0], DEVICES[2], DEVICES[3]}
    assert_close(metric.get()[1], reference(*batch)[1])


def test_labels_follow_the_scores_to_their_device(batch):
    metric = metrix.Accuracy()
    metric.update(*jax.device_put(batch, tuple(DEVICES[1:3])))
    assert_close(metric.get()[1], reference(*batch)[0])


def test_states_meet_wherever_they_are():
    metric, parts = metrix.MAE(), jax.device_put([np.ones(2, "f4"), np.zeros(6, "f4")], DEVICES[:2])
    labels = [np.zeros(2), np.zeros(6)]
    states = [metric.accumulate(metric.init(), *each) for each in zip(labels, parts, strict=True)]
    assert metric.compute(metric.merge(*states)) == {"mae": 0.25}
    assert metric.compute(metric.accumulate(metric.init(), labels, parts)) == {"mae": 0.25}
    orders = [NamedSharding(Mesh(np.array(d), "rows"), P("rows")) for d in (DEVICES, DEVICES[::-1])]
    metric.update(*jax.device_put([np.arange(8.0), np.arange(8.0) + 1], orders))
    assert metric.get() == ("mae", 1)


def test_all_reduce_in_shard_map(batch):
    metric, axes = composite(), ("rows", "classes")

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh_of(), in_specs=P(axes), out_specs=P())
    def evaluate(labels, scores):
        return metric.all_reduce(metric.accumulate(metric.init(), labels, scores), axes)

    assert_close(list(metric.compute(evaluate(*batch)).values()), reference(*batch))


@pytest.mark.parametrize("count", [2, 3])
def test_all_reduce_in_pmap_is_exact_and_padding_is_left_out(count):
    metric = metrix.create(["sum", "mean", "min"])

    def evaluate(values, mask):
        return metric.all_reduce(metric.accumulate(metric.init(), None, values, mask), "devices")

    padded = metrix.pad_batch(np.float32([2**30, 1, 1, 2, 1]), count)
    states = jax.pmap(evaluate, "devices", devices=DEVICES[:count])(
        *(x.reshape(count, -1) for x in padded)
    )
    for index in (0, -1):
        state = jax.tree.map(lambda x, index=index: x[index], jax.device_get(states))
        assert metric.compute(state) == {"sum": 2**30 + 5, "mean": (2**30 + 5) / 5, "min": 1}


def test_pad_batch():
    (labels, ids), mask = metrix.pad_batch((np.ones(5, int), jnp.array([1, 0, 0, 1, 0])), 2)
    metric = metrix.Accuracy()
    metric.update(labels, ids, mask=mask)
    assert (len(mask), metric.get()[1], metric.num_inst) == (6, 0.4, 5)
    with pytest.raises(ValueError, match="one first axis"):
        metrix.pad_batch((np.ones(2), np.ones(3)))


@pytest.mark.parametrize(
    "name", [name for name in EVERY if not EVERY[name]()._why_impure() and name != "composite"]
)
def test_every_kernel_lowers_for_cuda_and_tpu(name):
    metric = EVERY[name]()
    labels, preds = example_for(metric)
    extras = {"weight": np.ones(len(preds), "f4")}
    extras |= {"group": np.zeros(len(preds), "i4")} if isinstance(metric, metrix.PerGroup) else {}

    def step(labels, preds, extras):
        return jax.tree.leaves(metric.accumulate(metric.init(), labels, preds, **extras))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        exported = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(
            labels, preds, extras
        )
    assert exported.platforms == ("cuda", "tpu")
    # A TPU emulates float64, and has no bits of one to cast.
    assert not re.search(r"bitcast_convert.*f64", exported.mlir_module())
