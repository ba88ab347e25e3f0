"""Retrieval, picture, segmentation, text and detection metrics beside the libraries for them."""

import copy
import functools
import sys
import time

import faster_coco_eval
import jax
import jiwer
import metrax
import numpy as np
import sacrebleu
import skimage.metrics
import torch
import torchmetrics.functional as tm

import metrix
from benchmarks.corpora import coco_scenes, sentences
from benchmarks.harness import print_table, race
from benchmarks.streams import streaming
from benchmarks.tensors import as_tensors
from tests.metrics.coco import as_coco, twelve_figures

REPEATS = 4


def ours(metrics, batch):
    metric = metrix.create(metrics)
    return {
        "metrix": streaming(metric, [jax.device_put(batch)] * REPEATS),
        "metrix, NumPy input": streaming(metric, [batch] * REPEATS),
    }


def with_metrax(from_batch, batch):
    """`from_batch` gives a list of metrax's metrics. It is jitted, with their merging."""

    @jax.jit
    def step(states, *batch):
        return [a.merge(b) for a, b in zip(states, from_batch(*batch), strict=True)]

    first, batch = jax.jit(from_batch), jax.device_put(batch)

    def run():
        states = first(*batch)
        for _ in range(REPEATS - 1):
            states = step(states, *batch)
        return [np.ravel(state.compute())[0] for state in states]

    return run


def repeated(function, *batch):
    return torch.inference_mode()(lambda: [function(*batch) for _ in range(REPEATS)][-1])


def retrieval():
    rng = np.random.default_rng(0)
    relevance = (rng.random((1024, 1000)) < 0.02).astype("i4")
    batch = relevance, (rng.random(relevance.shape) + relevance * 0.2).astype("f4") + 1e-3

    def in_metrax(relevance, scores):
        kinds = {metrax.NDCGAtK: 10, metrax.MRR: 1000, metrax.RecallAtK: 10}
        return [c.from_model_output(scores, relevance, np.array([k])) for c, k in kinds.items()]

    def in_torchmetrics(relevance, scores):
        kinds = tm.retrieval
        each = [
            [
                kinds.retrieval_normalized_dcg(*query, top_k=10),
                kinds.retrieval_reciprocal_rank(*query),
                kinds.retrieval_recall(*query, top_k=10),
            ]
            for query in zip(scores, relevance, strict=True)
        ]
        return torch.tensor(each).mean(0).tolist()

    return ours(["ndcg_10", "mrr", "recall_at_10"], batch) | {
        "metrax": with_metrax(in_metrax, batch),
        "torchmetrics": repeated(in_torchmetrics, *as_tensors([batch])[0]),
    }


def pictures():
    rng = np.random.default_rng(0)
    originals = rng.random((16, 256, 256, 3), "f4")
    batch = originals, np.clip(originals + 0.1 * rng.standard_normal(originals.shape, "f4"), 0, 1)

    def in_metrax(originals, noisy):
        return [
            kind.from_model_output(noisy, originals, 1.0) for kind in (metrax.SSIM, metrax.PSNR)
        ]

    def in_torchmetrics(originals, noisy):
        ssim = tm.image.structural_similarity_index_measure(noisy, originals, data_range=1.0)
        psnr = tm.image.peak_signal_noise_ratio(noisy, originals, data_range=1.0, dim=(1, 2, 3))
        return [float(ssim), float(psnr)]

    def in_scikit_image(originals, noisy):
        window = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
        ssim = functools.partial(skimage.metrics.structural_similarity, **window)
        kinds = ssim, skimage.metrics.peak_signal_noise_ratio
        pairs = list(zip(originals, noisy, strict=True))
        return [np.mean([kind(*pair, data_range=1) for pair in pairs]) for kind in kinds]

    channels_first = [x.permute(0, 3, 1, 2).contiguous() for x in as_tensors([batch])[0]]
    return ours([metrix.SSIM(data_range=1), metrix.PSNR(data_range=1)], batch) | {
        "metrax": with_metrax(in_metrax, batch),
        "torchmetrics": repeated(in_torchmetrics, *channels_first),
        "scikit-image": repeated(in_scikit_image, *batch),
    }


def segmentation():
    rng = np.random.default_rng(0)
    labels = rng.integers(19, size=(8, 32, 32), dtype="i4").repeat(16, 1).repeat(16, 2)
    batch = (
        labels,
        rng.standard_normal((*labels.shape, 19), "f4") + 3 * np.eye(19, dtype="f4")[labels],
    )

    def in_metrax(labels, scores):  # Its Dice is binary, so it gives only the IoU.
        return [metrax.IoU.from_model_output(scores, labels, 19, np.arange(19), from_logits=True)]

    def in_torchmetrics(labels, scores):  # Both follow from one matrix, its quickest way.
        matrix = tm.classification.multiclass_confusion_matrix(
            scores.argmax(-1), labels, 19, validate_args=False
        )
        hits, sizes = matrix.diag(), matrix.sum(0) + matrix.sum(1)
        return [float((hits / (sizes - hits)).mean()), float((2 * hits / sizes).mean())]

    return ours([metrix.Jaccard(num_classes=19), metrix.Dice(num_classes=19)], batch) | {
        "metrax": with_metrax(in_metrax, batch),
        "torchmetrics": repeated(in_torchmetrics, *as_tensors([batch])[0]),
    }


def text(name):
    references, hypotheses = sentences(10_000)
    fresh = iter(range(10**6))

    def unseen(run):
        """sacreBLEU remembers the lines that it has tokenized, so each run gets new ones."""

        def on_new_lines():
            mark = f" {next(fresh)}"
            return run([x + mark for x in references], [x + mark for x in hypotheses])

        return on_new_lines

    peers = {
        "wer": {"jiwer": unseen(lambda r, h: [jiwer.wer(r, h)])},
        "bleu": {"sacreBLEU": unseen(lambda r, h: [sacrebleu.corpus_bleu(h, [r]).score / 100])},
    }
    return {"metrix": unseen(lambda r, h: [metrix.evaluate(name, r, h)])} | peers[name]


def detection():
    batches, *whole = coco_scenes(5000)
    annotations, results = as_coco(*whole)

    def peer(*classes):
        return lambda: twelve_figures(annotations, list(map(copy.copy, results)), *classes)

    return {
        "metrix": streaming(metrix.DetectionAP(box_format="xywh"), batches),
        "pycocotools": peer(),
        "faster-coco-eval": peer(faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster),
    }


def growth():
    """The time and the memory of the metrics that keep rows, at one size and at ten times that."""
    rng, rows = np.random.default_rng(0), []
    pairs = [(rng.integers(2, size=10**4), rng.random(10**4, "f4")) for _ in range(1000)]
    work = {
        "DetectionAP, 5,000 pictures": (
            metrix.DetectionAP(box_format="xywh"),
            coco_scenes(50_000)[0],
        ),
        "SpearmanCorrelation, 1 M rows": (metrix.SpearmanCorrelation(), pairs),
        "AUROC(exact=True), 1 M rows": (metrix.AUROC(exact=True), pairs),
    }
    for title, (metric, batches) in work.items():
        streaming(metric, batches[:10])()
        rows.append([title])
        for some in (batches[: len(batches) // 10], batches):
            start = time.perf_counter()
            streaming(metric, some)()
            seconds = time.perf_counter() - start
            size = sum(x.nbytes for x in metric.state_dict().values())
            rows[-1] += f"{seconds:.2f}", f"{size / 1e6:.0f}"
    header = ["", "seconds", "MB", "seconds at 10 times", "MB at 10 times"]
    print_table("Metrics that keep their rows", header, rows)


WORK = {
    "NDCG@10, MRR and recall@10: 4 x (1024, 1000)": retrieval,
    "SSIM and PSNR: 4 x (16, 256, 256, 3)": pictures,
    "mean IoU and Dice: 4 x (8, 512, 512, 19)": segmentation,
    "WER: 10,000 sentences": functools.partial(text, "wer"),
    "BLEU: 10,000 sentences": functools.partial(text, "bleu"),
    "COCO's figures: 5,000 pictures of 100 detections": detection,
}


def main(words):
    rows = []
    for title, make in WORK.items():
        if words and not any(word in title for word in words):
            continue
        timed = race(make(), rounds=1 if make is detection else 3)
        for name, (seconds, values) in timed.items():
            # torchmetrics pads a picture for SSIM, which moves the value a little.
            np.testing.assert_allclose(values, timed["metrix"].result[: len(values)], rtol=1e-3)
            rows.append(
                [title, name, f"{seconds * 1e3:,.0f}", f"{seconds / timed['metrix'].seconds:.1f}"]
            )
            title = ""
    print_table("More families", ["work", "library", "ms", "times metrix's"], rows)
    if not words or "growth" in words:
        growth()


if __name__ == "__main__":
    main(sys.argv[1:])
