"""Metrics that were written for MXNet, through `score` and `compare`."""

import threading

import numpy as np
import pytest

import metrix

pytestmark = pytest.mark.usefixtures("quick_compiles")

LABELS = np.tile([0, 1, 1, 1], 8)
SCORES = np.tile(np.float32([1, 0]), (32, 1))  # One row in four is right, the first among them.
RIGHT = np.eye(2, dtype=np.float32)[LABELS]


class Hits(metrix.EvalMetric):
    higher_is_better = True

    def __init__(self):
        super().__init__(type(self).__name__)

    def count(self, labels, preds):
        hits = np.argmax(preds, axis=-1) == labels
        self.sum_metric += np.sum(hits)
        self.num_inst += np.size(hits)


class FirstEntries(Hits):
    def update(self, labels, preds):
        assert len(labels) == len(preds)
        self.count(labels[0], preds[0])


class LoopOverArrays(Hits):
    def update(self, labels, preds):
        for label, pred in zip(labels, preds, strict=True):
            self.sum_metric += np.sum(pred.argmax(axis=1) == label)
            self.num_inst += len(label)


class LoopOverRows(Hits):
    def update(self, labels, preds):
        for label, pred in zip(labels, preds, strict=True):
            self.sum_metric += label == pred.argmax()
            self.num_inst += 1


class LoopOverIndices(Hits):
    def update(self, labels, preds):
        for row in range(len(labels)):
            self.sum_metric += np.all(labels[row] == preds[row].argmax())
            self.num_inst += 1


class WholeArrays(Hits):
    def update(self, labels, preds):
        assert len(preds[0]) > 1
        self.sum_metric += np.sum(np.argmax(preds, axis=-1) == labels)
        self.num_inst += len(labels)


class OwnCounters(Hits):
    def reset(self):
        self.hits = []

    def update(self, labels, preds):
        self.hits.extend(preds[0].argmax(axis=1) == labels[0])

    def get(self):
        return self.name, np.mean(self.hits)


class BuiltInOfFirstEntries(metrix.Accuracy):
    def update(self, labels, preds):
        super().update(labels[0], preds[0])


class Locked(Hits):
    def __init__(self):
        super().__init__()
        self.guard = threading.Lock()

    def update(self, labels, preds):
        with self.guard:
            self.count(labels, preds)


KINDS = [FirstEntries, LoopOverArrays, LoopOverRows, LoopOverIndices, WholeArrays, OwnCounters]
KINDS += [BuiltInOfFirstEntries, Locked]


def compare(metrics):
    return metrix.compare(lambda x: x[0], lambda x: x[1], [((RIGHT, SCORES), LABELS)] * 2, metrics)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_every_row_is_scored_however_update_reads_its_arguments(kind, size):
    batches = [(SCORES[at : at + size], LABELS[at : at + size]) for at in range(0, 8, size)]
    assert list(metrix.score(np.asarray, batches, kind()).metrics.values()) == [0.25]


def test_masked_rows_are_left_out_whichever_form_is_expected():
    batch = metrix.Batch(SCORES[:4], np.array([0, 1, -9, 1]), mask=[1, 1, 0, 0])
    result = metrix.score(np.asarray, [batch], [kind() for kind in KINDS])
    assert list(result.metrics.values()) == [0.5] * len(KINDS)


def test_every_kind_gets_the_same_interval():
    first, *others = compare([kind() for kind in KINDS]).metrics.values()
    assert (first.baseline, first.candidate) == (1, 0.25)
    assert first.interval[0] < -0.75 < first.interval[1] < -0.5
    for other in others:
        assert other.interval == pytest.approx(first.interval)


def test_a_subclass_of_a_composite_passes_on_what_its_members_expect():
    class Several(metrix.CompositeEvalMetric):
        pass

    result = metrix.score(np.asarray, [(SCORES, LABELS)], Several(["acc", FirstEntries()]))
    assert list(result.metrics.values()) == [0.25, 0.25]
    with pytest.raises(TypeError, match="FirstEntries expects lists of arrays and WholeArrays"):
        metrix.score(np.asarray, [(SCORES, LABELS)], Several([WholeArrays(), FirstEntries()]))


def test_fit_gives_lists_to_a_metric_that_expects_them():
    custom = metrix.np(lambda labels, preds: len(labels), name="rows")
    (epoch,) = metrix.callbacks.fit(tuple, [(LABELS, SCORES)] * 2, [FirstEntries(), custom])
    assert epoch["train"] == {"FirstEntries": 0.25, "rows": 32}


def test_a_loop_that_means_two_things_is_an_error():
    class ExactMatch(Hits):
        def update(self, labels, preds):
            for label, pred in zip(labels, preds, strict=True):
                self.sum_metric += np.all(label == pred.argmax(axis=-1))
                self.num_inst += 1

    class ByRows(ExactMatch):
        def update(self, labels, preds):
            super().update(np.asarray(labels), np.asarray(preds))

    with pytest.raises(TypeError, match="check_label_shapes"):
        metrix.score(np.asarray, [(SCORES, LABELS)], ExactMatch())
    assert metrix.score(np.asarray, [(SCORES, LABELS)], ByRows()).metrics == {"ByRows": 0.25}


class ErrorRate(metrix.Accuracy):
    def get(self):
        return "error", 1 - super().get()[1]


class ErrorPairs(metrix.Accuracy):
    def get_name_value(self):
        return [("error", 1 - self.get()[1])]


class ErrorOfState(metrix.Accuracy):
    default_name = "error"

    def finalize(self, state):
        return 1 - super().finalize(state)


@pytest.mark.parametrize("kind", [ErrorRate, ErrorPairs, ErrorOfState])
def test_a_reversed_value_gets_no_verdict_until_it_has_its_own_direction(kind):
    report = compare(kind())
    error = report.metrics["error"]
    assert (error.baseline, error.candidate, error.lost) == (0, 0.75, None)
    assert 0.5 < error.interval[0] < 0.75 < error.interval[1]
    with pytest.raises(ValueError, match="set its higher_is_better"):
        report.verdict()
    assert compare(type("Declared", (kind,), {"higher_is_better": False})()).verdict() == "fail"


def test_a_rescaled_value_is_judged_in_its_own_units():
    class Percent(metrix.Accuracy):
        def get(self):
            return self.name, 100 * super().get()[1]

    report = compare(Percent())
    assert (report.verdict(max_drop=50), report.verdict(max_drop=99)) == ("fail", "pass")


def test_a_metric_that_cannot_be_copied_says_what_to_change():
    metric = FirstEntries()
    metric.finished = threading.Event()
    with pytest.raises(TypeError, match="keep files, queues and the like outside"):
        metrix.score(lambda x: x, [(SCORES, LABELS)], metric)


def test_a_loop_over_the_indices_of_lists():
    class ByIndex(Hits):
        def update(self, labels, preds):
            for i in range(len(labels)):
                self.sum_metric += np.sum(preds[i].argmax(axis=1) == labels[i])
                self.num_inst += len(labels[i])

    assert metrix.score(lambda x: x, [(SCORES, LABELS)], ByIndex()).metrics == {"ByIndex": 0.25}
