"""Accuracy, time and memory on the borehole function as the runs grow many.

Each case runs in a process of its own, so that its peak memory is its own.

    python workflows/benchmarks/many_runs.py [RUNS ...]
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import emucal as ec
from emucal.simulators import borehole, design


def measure(count: int, neighbours: int | None) -> str:
    x, new = design(count, 8, seed=1), design(2000, 8, seed=2)
    start = time.process_time()
    fit = ec.emulate(ec.read_runs(x, borehole(x)), ec.GP(neighbours=neighbours), random_seed=1)
    fitted = time.process_time()
    found, true = ec.predict(fit, new).squeeze("output"), borehole(new)
    error = np.sqrt(((found["mean"].values - true) ** 2).mean()) / true.std()
    covered = ((found["lower"].values <= true) & (true <= found["upper"].values)).mean()
    unit = 1 if sys.platform == "darwin" else 1024
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    return (
        f"| {count:,} | {neighbours or 'default'} | {error:.5f} | {covered:.1%} | "
        f"{fitted - start:.0f} | {time.process_time() - fitted:.1f} | {memory:.1f} |"
    )


def main() -> None:
    cases = [(int(count), None) for count in sys.argv[1:]]
    print("| Runs | Neighbours | RMSE/sd | Coverage | Fit, CPU s | Predict, CPU s | Peak GB |")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for case in cases or [(5000, None), (5000, 300), (50_000, None)]:
            print(pool.submit(measure, *case).result(), flush=True)


if __name__ == "__main__":
    main()
