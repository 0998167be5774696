"""Runs the simulator over a range of seeds: `python -m tests.sim --seeds 10000`."""

import argparse
import logging
from collections import Counter

from rich.progress import track

from tests.sim.scenario import simulate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=1000)
parser.add_argument("--first", type=int, default=0)
arguments = parser.parse_args()
logging.disable(logging.CRITICAL if arguments.seeds > 1 else logging.NOTSET)

totals = Counter()
for seed in track(range(arguments.first, arguments.first + arguments.seeds), "simulating"):
    try:
        totals += simulate(seed)
    except Exception as violation:
        violation.add_note(f"to replay: make simulate SEEDS=1 FIRST_SEED={seed}")
        raise
print(
    f"{arguments.seeds} seeds, no violation:",
    ", ".join(f"{name} {count:.0f}" for name, count in sorted(totals.items())),
)
