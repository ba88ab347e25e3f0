"""The metrics in the checkpoints of tests/fixtures, and the rows that they were fed."""

import numpy as np

import metrix

LABELS = np.array([0, 1, 1, 0, 1, 1, 0, 1])
SCORES = np.array([0.125, 0.875, 0.25, 0.625, 0.75, 0.9375, 0.375, 0.5625])
GROUPS = np.arange(8) % 2


@metrix.register
class StoredInNumpy(metrix.EvalMetric):
    """It has every kind of attribute that a metric in MXNet's style can store."""

    def __init__(self, has_global_stats=False):
        super().__init__(f"numpy_{has_global_stats}", has_global_stats=has_global_stats)

    def reset(self):
        super().reset()
        self.kept = {"sizes": [], "labels": set(), 1: ("text", None, np.zeros(2, "f4"))}

    def update(self, labels, preds):
        self.kept["sizes"].append(len(preds))
        self.kept["labels"] |= set(labels.tolist())
        self.global_sum_metric += preds.sum()
        self.global_num_inst += len(preds)
        self.sum_metric += preds.sum()
        self.num_inst += len(preds)


def make():
    """It has every kind of state that a built-in metric keeps."""
    cut = {"threshold": 0.5}
    members = [metrix.Accuracy(**cut), metrix.F1(**cut), metrix.CohenKappa(**cut)]
    members += [metrix.ConfusionMatrix(**cut), metrix.CalibrationError(num_bins=4)]
    members += [metrix.AUROC(resolution=2), metrix.AveragePrecision(resolution=2)]
    members += [metrix.Quantile(resolution=0), "r2", "pearsonr", "sum", "max", "std"]
    members += [metrix.PerGroup("mae", 2), metrix.Bootstrap("mse", 3)]
    return metrix.create([*members, StoredInNumpy(), StoredInNumpy(has_global_stats=True)])


def feed(metric, rows):
    metric.update(LABELS[rows], SCORES[rows], group=GROUPS[rows])


def mid_epoch():
    metric = make()
    feed(metric, slice(0, 3))
    metric.reset_local()
    feed(metric, slice(3, 6))
    return metric


def keeping_rows():
    """Every metric that keeps its rows. The last of them reads boxes."""
    return metrix.Collection(
        spearman=metrix.SpearmanCorrelation(),
        auroc=metrix.PerGroup(metrix.AUROC(exact=True), 2),
        precision=metrix.AveragePrecision(exact=True),
        median=metrix.Quantile(exact=True).on(values="preds"),
        boxes=metrix.DetectionAP(box_format="xywh").on(labels="truth", preds="found"),
    )


def feed_with_boxes(metric, rows):
    truth = [[[0, 0, 40, 40, label]] for label in LABELS[rows]]
    found = [[[0, 0, 40, 20 + 24 * score, score, 1]] for score in SCORES[rows]]
    group = np.arange(8)[rows] // 2 % 2
    metric.update(LABELS[rows], SCORES[rows], group=group, truth=truth, found=found)


def of_version_2():
    """It has all the arrays that version 2 keeps in another way."""
    metric = keeping_rows()
    metric.add(metrix.AUROC(name="few", resolution=2))
    feed_with_boxes(metric, slice(0, 6))
    return metric


def with_intervals():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=400)
    metric = metrix.create([metrix.Bootstrap(name, 100) for name in ("mse", "spearmanr")])
    metric.update(labels, labels + rng.normal(size=400))
    return metric


def keeping_rows_mid_epoch():
    metric = keeping_rows()
    feed_with_boxes(metric, slice(0, 3))
    metric.reset_local()
    feed_with_boxes(metric, slice(3, 6))
    return metric


def with_old_defaults():
    """Metrics whose defaults or arrays have changed since version 1 of the checkpoint."""
    queries, texts = {"labels": "relevance", "preds": "ranks"}, {"labels": "said", "preds": "heard"}
    return metrix.Collection(
        mrr=metrix.MRR().on(**queries),
        ndcg=metrix.Rolling(metrix.NDCG(k=2, empty="zero"), last=3).on(**queries),
        r2=metrix.R2().on(labels="outputs", preds="means"),
        precision=metrix.AveragePrecision(class_names=["no", "yes"], resolution=2),
        auroc=metrix.Bootstrap(metrix.AUROC(resolution=2), 2).on(preds="crowded"),
        wer=metrix.WER().on(**texts),
        boxes=metrix.DetectionAP(box_format="xywh").on(labels="truth", preds="found"),
    )


def feed_what_the_defaults_decide(metric):
    metric.update(
        [0, 1, 0, 0],
        [0.1, 0.4, 0.6, 0.2],
        crowded=[100.0, 100.1, 100.01, 100.02],
        relevance=[[0, 0], [1, 0]],
        ranks=[[1, 1], [1, 1]],
        outputs=[[-1, 99], [1, 101]],
        means=[[0, 100], [0, 100]],
        said=["今天天气很好"],
        heard=["今天天气很坏"],
        truth=[[[0, 0, 9, 9, 0]]] * 2,
        found=[[[0, 0, 9, 9, 1, 0], [50, 50, 9, 9, 1, 0]]] * 2,
    )
