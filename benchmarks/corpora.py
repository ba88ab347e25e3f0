"""Made-up sentences and detections for the benchmarks."""

import pydoc_data.topics

import numpy as np

from tests.metrics.coco import scenes


def sentences(count):
    """Runs of 20 words from Python's manual, and copies in which a sixth of them are replaced."""
    rng, words = np.random.default_rng(0), " ".join(pydoc_data.topics.topics.values()).split()
    places = rng.integers(len(words) - 20, size=(count, 1)) + np.arange(20)
    wrong = np.where(rng.random(places.shape) < 1 / 6, rng.permuted(places, axis=0), places)
    return [[" ".join(words[at] for at in row) for row in each] for each in (places, wrong)]


def coco_scenes(count):
    truth, found = scenes(
        np.random.default_rng(0), count, classes=80, detections=100, most_boxes=16
    )
    return [(truth[at : at + 50], found[at : at + 50]) for at in range(0, count, 50)], truth, found
