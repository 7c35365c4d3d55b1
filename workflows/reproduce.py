"""Regenerate ``reports/``: the demo, and every result of R. Bajaj's slides and poster.

python workflows/reproduce.py [--output DIR] [--work DIR]
"""

import argparse
import tempfile
import warnings
from pathlib import Path

from reproduction import deep, poster, slides, stars
from reproduction.bench import Bench
from threadpoolctl import threadpool_limits

import emucal as ec
from emucal.stellar.demo import demo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "reports")
    parser.add_argument("--work", type=Path, help="keep the studies' stages here, to resume")
    arguments = parser.parse_args()
    # The sources' small designs fail some checks. The page and the reports say which.
    warnings.simplefilter("ignore", ec.EmucalWarning)
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        bench = Bench(arguments.work or Path(scratch))
        demo(bench.work / "demo", 1, print)
        bench.keep_report("demo")
        parts = {"slides": slides, "poster": poster, "stars": stars, "deep": deep}
        facts = {name: part.reproduce(bench) for name, part in parts.items()}
        bench.publish(arguments.output, facts)
    print(f"Wrote {arguments.output / 'README.md'}")


if __name__ == "__main__":
    main()
