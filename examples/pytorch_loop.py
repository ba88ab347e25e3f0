"""A plain PyTorch loop. Tensors go into the metric as they are, gradients and all.

    python examples/pytorch_loop.py

It needs torch and scikit-learn, whose copy of the UCI handwritten digits it trains on.
"""

import logging

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import metrix
from metrix.callbacks import BatchEndParam, LogValidationMetricsCallback, Speedometer

BATCH_SIZE, TRAINING_ROWS, EPOCHS = 32, 1200, 3


def main():
    torch.manual_seed(0)
    pictures, labels = map(torch.tensor, load_digits(return_X_y=True))
    training, held_out = (
        TensorDataset(pictures[rows].float() / 16, labels[rows])
        for rows in (slice(TRAINING_ROWS), slice(TRAINING_ROWS, None))
    )
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    metric = metrix.create(["accuracy", metrix.CrossEntropy(from_logits=True)])
    speedometer = Speedometer(BATCH_SIZE, frequent=15)
    for epoch in range(EPOCHS):
        metric.reset()
        for nbatch, (x, y) in enumerate(DataLoader(training, BATCH_SIZE, shuffle=True)):
            logits = model(x)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, y).backward()
            optimizer.step()
            metric.update(y, logits)
            speedometer(BatchEndParam(epoch, nbatch, metric, num_examples=len(y)))

        metric.reset()
        with torch.no_grad():
            for x, y in DataLoader(held_out, BATCH_SIZE):
                metric.update(y, model(x))
        LogValidationMetricsCallback()(BatchEndParam(epoch, nbatch, metric))
    return model, metric


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("metrix").setLevel(logging.INFO)
    main()
