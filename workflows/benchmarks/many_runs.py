"""Accuracy, time and memory on the borehole function as the runs grow many.

    python workflows/benchmarks/many_runs.py [--seed N] [--most N]

Times are CPU seconds on one thread.
"""

import argparse
from collections.abc import Iterator

from measure import Row, accuracy, empty_caches, isolated, run_parts, timed

import emucal as ec
from emucal.simulators import borehole, design


def fit_and_predict(count: int, neighbours: int | None, seed: int) -> Row:
    x, new = design(count, 8, seed), design(2000, 8, seed + 1)
    runs, model = ec.read_runs(x, borehole(x)), ec.GP(neighbours=neighbours)
    fit, fitting = timed(lambda: ec.emulate(runs, model, random_seed=seed))
    found, predicting = timed(lambda: ec.predict(fit, new))
    scores = accuracy(found["mean"].values, found["sd"].values, borehole(new))
    return scores | {"fit": fitting, "predict": predicting}


def sizes(asked: argparse.Namespace) -> Iterator[Row]:
    """The most runs that are exact, the same in blocks, and many more; 2,000 predictions."""
    for count, neighbours in ((5000, None), (5000, 300), (asked.most, None)):
        with empty_caches():
            found = isolated(fit_and_predict, count, neighbours, asked.seed)
        yield {"runs": count, "neighbours": neighbours or "default"} | found


if __name__ == "__main__":
    run_parts(__doc__, sizes, most=50_000)
