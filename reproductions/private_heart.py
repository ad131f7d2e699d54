"""The four heart hospitals at epsilon 1 for each patient, with an experiment file's defaults."""

from pathlib import Path

import numpy as np

import fedweave as fw
from reproductions.findings import Finding

EXPERIMENT = Path(__file__).parents[1] / "examples/federation/heart_private.toml"
LEAST, EPSILON, SEEDS = 0.76, 1.0, range(5)


def reproduce(folder):
    results = [trained(folder, seed) for seed in SEEDS]
    scores = [result.history[-1]["test_accuracy"] for result in results]
    is_private = all(r.privacy.verified and r.privacy.epsilon <= EPSILON for r in results)
    yield Finding(
        f"Four heart hospitals, epsilon {EPSILON:g} for each patient",
        "Accuracy",
        f"{np.mean(scores):.3f} ± {np.std(scores):.3f}",
        f"At least {LEAST}",
        is_private and np.mean(scores) >= LEAST,
    )


def trained(folder, seed):
    overrides = {"data.path": folder, "seed": seed}
    return fw.experiment.run(EXPERIMENT, overrides=overrides, progress=False)
