"""PYTHONPATH=tests python -m soak"""

import argparse
import functools
import json
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import torch_sgemm

from .tally import OPS, Tally, shares_of, soak

STEPS = 100  # into which each op's cases are cut, so that all ops advance together
STREAMS = 3  # a small case leaves most of the GPU idle
MOST_LISTED = 20  # failed rounds of one op


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m soak")
    parser.add_argument("--cases", type=int, default=1_000_000, help="at least, over all ops")
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=14)
    parser.add_argument("--seconds", type=float, default=1e9, help="start nothing after so long")
    parser.add_argument("--json", type=Path, help="write the result here")
    parser.add_argument("--replay", metavar="OP:SEED:CALL", help="as a failure prints it")
    return parser.parse_args()


@functools.cache
def streams():
    return [torch.cuda.Stream() for _ in range(STREAMS)]


def step(op, first_seed, cases, deadline):
    return op, soak(op, first_seed, cases, "cuda", streams()) if time.time() < deadline else Tally()


def run(arguments, deadline):
    tallies, parts = {op: Tally() for op in arguments.ops}, {op: OPS[op][1] for op in arguments.ops}
    each = {op: -(-arguments.cases * parts[op] // (sum(parts.values()) * STEPS)) for op in parts}
    # No step has as many as 10^7 rounds, so no two share a seed.
    steps = [
        (op, (arguments.seed * STEPS + number) * 10**7, each[op], deadline)
        for number in range(STEPS)
        for op in parts
    ]
    forking = multiprocessing.get_context("fork")  # so torch is imported only once
    with ProcessPoolExecutor(arguments.processes, forking) as pool:
        for op, tally in pool.map(step, *zip(*steps, strict=True)):
            for failure in tally.failures[: max(MOST_LISTED - len(tallies[op].failures), 0)]:
                print("FAILED: --replay", *failure.values(), flush=True)
            tallies[op].add(tally)
    return tallies


def print_table(summaries):
    columns = list(next(iter(summaries.values())))
    print(" " * 16, *(f"{name.replace('_', ' '):>14}" for name in columns))
    for op, summary in summaries.items():
        print(f"{op:16}", *(f"{summary[name]:14,}" for name in columns))


def replay(name):
    """The whole round is drawn again, since its calls share one stream of random numbers."""
    op, seed, index = name.split(":")
    round = OPS[op][0](int(seed), "cuda")
    names, rows = shares_of(round, round.run()[0])
    print(round.describe(int(index)))
    for figure, share in zip(names, rows[int(index)].tolist(), strict=True):
        print(f"{figure}: {share:.4g} of its limit")
    return rows[int(index)].max().item() <= 1


def main():
    arguments, start = parse_arguments(), time.time()
    warnings.filterwarnings("ignore", "Using padding='same'")
    torch.set_num_threads(1)
    if arguments.replay:
        return replay(arguments.replay)
    tallies, total = run(arguments, start + arguments.seconds), Tally()
    for tally in tallies.values():
        total.add(tally)
    summaries = {op: tally.summary() for op, tally in (tallies | {"all": total}).items()}
    print_table(summaries)
    result = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "torch_sgemm": torch_sgemm.__version__,
        "seed": arguments.seed,
        "seconds": round(time.time() - start, 1),
        "counts": summaries,
        "failures": total.failures,
    }
    print(
        f"{result['seconds']} s on {result['gpu']}, with failures in {len(total.failures):,} rounds"
    )
    if arguments.json:
        arguments.json.write_text(json.dumps(result, indent=1) + "\n")
    if total.counts["cases"] < arguments.cases:
        print(f"Only {total.counts['cases']:,} of {arguments.cases:,} cases ran")
    return not total.failures and total.counts["cases"] >= arguments.cases


sys.exit(0 if main() else 1)
