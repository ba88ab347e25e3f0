import copy
import json
import pickle

import pytest

import metrix
from metrix._core import registry
from metrix.testing import check_metric
from tests.metrics.catalogue import EVERY, GROUPS

pytestmark = pytest.mark.usefixtures("quick_compiles")

# One reads inputs by name, and the other's window depends on the batches by design.
WITH_OWN_TESTS = {metrix.Collection, metrix.Rolling}


def test_every_registered_metric_is_covered():
    built_in = {cls for cls in registry.classes() if "_is_built_in" in vars(cls)}
    assert built_in - {type(make()) for make in EVERY.values()} - WITH_OWN_TESTS == set()


@pytest.mark.parametrize("names", GROUPS)
def test_contract(names):
    metrics = [EVERY[name]() for name in names.split(" + ")]
    check_metric(metrics if metrics[1:] else metrics[0], max_examples=4)


@pytest.mark.parametrize("name", sorted(EVERY.keys() - {"from_function", "custom", "composite"}))
def test_config_survives_json_and_copies(name):
    metric = EVERY[name]()
    config = json.loads(json.dumps(metric.get_config()))
    for twin in (metrix.create(config), copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))):
        assert type(twin) is type(metric)
        assert twin.get_config() == config
        assert twin.get()[0] == metric.get()[0]
