"""Runs the simulator over a range of seeds: `python -m tests.sim --seeds 10000 --jobs 4`."""

import argparse
import gc
import logging
import multiprocessing
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.sim.scenario import simulate

_SEEDS_PER_TASK = 25
_SEEDS_PER_LINE = 500


def try_seed(seed):
    """Gives the counts of what happened, and the traceback of a violation."""
    try:
        return simulate(seed), None
    except Exception:
        return Counter(), traceback.format_exc()


def run(seeds, pool):
    """Results come in the order of the seeds, so a run that is cut off can go on from its last line."""
    totals, violations, began = Counter(), [], time.monotonic()
    for seed, (counts, violation) in zip(seeds, pool.map(try_seed, seeds, chunksize=_SEEDS_PER_TASK), strict=True):
        totals += counts
        if violation:
            violations.append(seed)
            print(f"{violation}to replay: make simulate SEEDS=1 FIRST_SEED={seed}", flush=True)
        if (seed + 1 - seeds.start) % _SEEDS_PER_LINE == 0:
            seconds = time.monotonic() - began
            print(f"seeds {seeds.start} to {seed}: {len(violations)} violations, {seconds:.0f} s", flush=True)
    return totals, violations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", "--processes", type=int, help="default: one for each core")
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL if arguments.seeds > 1 else logging.NOTSET)
    gc.freeze()  # or every full collection walks all that was imported
    gc.set_threshold(50_000)  # most of a seed's objects die with it, and need not be walked before
    pool = ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork"))
    try:
        totals, violations = run(range(arguments.first, arguments.first + arguments.seeds), pool)
    finally:
        pool.shutdown(cancel_futures=True)
    print(
        f"{arguments.seeds} seeds, {f'violations in {violations}' if violations else 'no violation'}:",
        ", ".join(f"{name} {count:.0f}" for name, count in sorted(totals.items())),
    )
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
