"""python -m tests.soak"""

import argparse
import functools
import json
import math
import multiprocessing
import signal
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch

import torch_sgemm
from tests.soak.tally import ROUNDS, Tally, shares_of, soak
from tests.support.backend import gpu_under_test
from torch_sgemm._tools import plans

STEPS = 100  # into which each op's cases are cut, so that all ops advance together
STREAMS = 3  # a small case leaves most of the GPU idle
SECONDS_BETWEEN_SAVES = 4
MOST_LISTED = 20  # failed rounds of one op
MOST_CACHED_BYTES = 3 << 30  # that a process keeps from the others between steps

deadline = multiprocessing.RawValue("d", math.inf)  # the forked workers share it


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.soak")
    parser.add_argument("--cases", type=int, default=1_000_000, help="at least, over all ops")
    parser.add_argument("--ops", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after so long")
    parser.add_argument("--json", type=Path, help="write the result here")
    parser.add_argument("--replay", metavar="OP:SEED:CALL", help="as a failure prints it")
    return parser.parse_args()


@functools.cache
def streams():
    return [torch.cuda.Stream() for _ in range(STREAMS)]


def is_over():
    return time.time() >= deadline.value


def stop(*_):
    """Each worker finishes its round, and hands in its counts."""
    deadline.value = 0


def step(op, first_seed, cases):
    if is_over():
        return Tally()
    if torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
        torch.cuda.empty_cache()
    with gpu_under_test():
        return soak(op, first_seed, cases, "cuda", streams(), is_over=is_over)


def gpu_name_and_obstacles():
    return torch.cuda.get_device_name(), plans.obstacles()


def steps_of(arguments):
    """The op, the first seed and the count of cases. Seeds lie too far apart to be shared."""
    whole = sum(ROUNDS[op][1] for op in arguments.ops) * STEPS
    for number in range(STEPS):
        for op in arguments.ops:
            first_seed = (arguments.seed * STEPS + number) * 10**7
            yield op, first_seed, -(-arguments.cases * ROUNDS[op][1] // whole)


def run(arguments, pool):
    """The result is saved as it grows, so a run that is killed keeps its counts."""
    start = saved_at = time.time()
    deadline.value = start + arguments.seconds
    # CUDA must not start in a process that forks.
    gpu, obstacles = pool.submit(gpu_name_and_obstacles).result()
    for op in [op for op in arguments.ops if obstacles.get(ROUNDS[op][0].op)]:
        print(f"{op} is left out, because {obstacles[ROUNDS[op][0].op]}")
        arguments.ops.remove(op)
    steps = {pool.submit(step, *x): x for x in steps_of(arguments)}
    tallies = {op: Tally() for op in (*arguments.ops, "all")}

    def save():
        result = {
            "gpu": gpu,
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "torch_sgemm": torch_sgemm.__version__,
            "seed": arguments.seed,
            "seconds": round(time.time() - start, 1),
            "counts": {op: tally.summary() for op, tally in tallies.items()},
            "failures": tallies["all"].failures,
        }
        if arguments.json:
            arguments.json.write_text(json.dumps(result, indent=1) + "\n")
        progress = "{passed:,} of {cases:,} cases passed".format_map(result["counts"]["all"])
        print(f"{result['seconds']} s on {result['gpu']}: {progress}", flush=True)
        return result

    is_broken = False
    for done in as_completed(steps):
        (op, first_seed, _), tally = steps[done], Tally()
        try:
            tally = done.result()
        except Exception:  # a worker died, or a fault spoiled its CUDA context
            if not is_broken:
                tally.count_error(op, first_seed)
            is_broken = True
            stop()
        for failure in tally.failures[: max(MOST_LISTED - len(tallies[op].failures), 0)]:
            print("FAILED: --replay", *failure.values(), flush=True)
        tallies[op].add(tally)
        tallies["all"].add(tally)
        if time.time() > saved_at + SECONDS_BETWEEN_SAVES:
            save()
            saved_at = time.time()
    return save()


def print_table(summaries):
    columns = list(next(iter(summaries.values())))
    print(" " * 16, *(f"{name.replace('_', ' '):>14}" for name in columns))
    for op, summary in summaries.items():
        print(f"{op:16}", *(f"{summary[name]:14,}" for name in columns), flush=True)


def replay(name):
    """The whole round is drawn again, since its calls share one stream of random numbers."""
    op, seed, index = name.split(":")
    round = ROUNDS[op][0](int(seed), "cuda")
    names, rows = shares_of(round, round.run()[0])
    print(round.describe(int(index)))
    for figure, share in zip(names, rows[int(index)].tolist(), strict=True):
        print(f"{figure}: {share:.4g} of its limit")
    return rows[int(index)].max().item() <= 1


def main():
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", "Using padding='same'|.*SVD computation")
    torch.set_num_threads(1)
    if arguments.replay:
        with gpu_under_test():
            return replay(arguments.replay)
    signal.signal(signal.SIGINT, stop)
    forking = multiprocessing.get_context("fork")  # so torch is imported only once
    with ProcessPoolExecutor(arguments.processes, forking) as pool:
        result = run(arguments, pool)
        print_table(result["counts"])
    cases = result["counts"]["all"]["cases"]
    if cases < arguments.cases:
        print(f"Only {cases:,} of {arguments.cases:,} cases ran")
    return cases >= arguments.cases and not result["failures"]


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
