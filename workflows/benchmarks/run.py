"""Every benchmark, one at a time. It takes about an hour of one core.

    uv run --group peers python workflows/benchmarks/run.py [--data FOLDER]

Its arguments go to ``core.py``. Each script can also be run alone.
"""

import subprocess
import sys
from pathlib import Path

SCRIPTS = ("core", "intervals", "deep", "isochrones", "design", "many_runs", "stars", "cluster")

if __name__ == "__main__":
    for name in SCRIPTS:
        print(f"\n===== {name} =====", flush=True)
        script = Path(__file__).with_name(f"{name}.py")
        subprocess.run([sys.executable, script, *sys.argv[1:] * (name == "core")], check=True)
