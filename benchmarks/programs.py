"""Thirty float32 programs without and with enable(): times, errors, and where the time goes.

Needs the extra `programs`. The exit status is 1 if a program failed, or missed a limit.
"""

import argparse
import contextlib
import importlib.metadata
import multiprocessing
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).parents[1]))  # so that it runs as a script too

from benchmarks.workloads import PROGRAMS, measure
from benchmarks.workloads.report import print_results
from benchmarks.workloads.results import Results, Row, read_json
from torch_sgemm._tools.bench import gpu
from torch_sgemm._tools.bench.arguments import explained
from torch_sgemm._tools.bench.display import has_package, how_to_install
from torch_sgemm._tools.program import UserError, run_program
from torch_sgemm._tools.sizes import parse_size

LIBRARIES = "transformers timm gpytorch linear_operator e3nn neuraloperator pytorch_optimizer"
LIBRARIES += " scikit-learn torchdiffeq"


def environment(options: argparse.Namespace) -> dict[str, Any]:
    facts = {"gpu": "CPU", **gpu.software()} if options.cpu else gpu.current().environment()
    facts["cudnn"] = torch.backends.cudnn.version()
    for library in LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[library] = importlib.metadata.version(library)
    remarks = ", tiny sizes" * options.tiny + ", channels last" * options.channels_last
    return facts | {"remarks": remarks}


def empty_row(name: str, options: argparse.Namespace) -> Row:
    program = PROGRAMS[name]
    sizes = dict(program.tiny if options.tiny else program.usual)
    if "channels_last" in sizes:
        sizes["channels_last"] = int(options.channels_last)
    return Row(name, program.title, sizes, {} if options.tiny else dict(program.for_float64 or {}))


def new_worker() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure_all(
    results: Results, settings: measure.Settings, path: Path | None, has_limits: bool
) -> None:
    """In another process, which is replaced after a failure: a CUDA error would outlast it."""
    worker, began = new_worker(), time.perf_counter()
    for measurement in measure.MEASUREMENTS:
        for index, row in enumerate(results.rows):
            if row.failure:
                continue
            elapsed = time.perf_counter() - began
            print(f"{elapsed:4.0f} s  {row.name}: {measurement.__name__}", file=sys.stderr)
            try:
                row = worker.submit(measure.measured, measurement, row, settings).result()
                row.failure = "its result under enable() is wrong" if row.is_wrong else ""
                if has_limits and row.shares and (limits := PROGRAMS[row.name].limits):
                    row.failure = row.missed(limits)  # the shares are measured last
            except Exception as error:
                traceback.print_exception(error.__cause__ or error, limit=0)
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                row.failure = f"while measuring its {measurement.__name__}, {cause}"
                worker.shutdown()
                worker = new_worker()
            results.rows[index] = row
            if path:
                results.write_json(path)
    worker.shutdown()


def run(options: argparse.Namespace) -> int:
    if options.plot and not has_package("matplotlib"):
        raise UserError(f"--plot needs matplotlib: {how_to_install('plot')}")
    if options.load:
        results = read_json(options.load)
    else:
        rows = [empty_row(name, options) for name in dict.fromkeys(options.names or PROGRAMS)]
        results = Results(environment(options), rows)
        device = torch.device("cpu" if options.cpu else "cuda")
        settings = measure.Settings(device, options.rounds)
        measure_all(results, settings, options.json, has_limits=not (options.tiny or options.cpu))
    print_results(results)
    if options.plot:
        from benchmarks.workloads.plot import write_plot

        write_plot(results, options.plot)
    return int(any(row.failure for row in results.rows))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/programs.py", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PROGRAMS)} (default: all)")
    add("--rounds", type=explained(parse_size), default=5, help="timed steps (default: 5)")
    add("--json", type=Path, metavar="FILE", help="store the results, as they come")
    add("--load", type=Path, metavar="FILE", help="show stored results, and run nothing")
    add("--plot", type=Path, metavar="FILE.png", help="draw the gains")
    add("--channels-last", action="store_true", help="in resnet and unet")
    add("--tiny", action="store_true", help="tiny sizes, to see that everything runs")
    add("--cpu", action="store_true", help="run on the CPU, where enable() changes nothing")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in PROGRAMS]:
        parser.error(f"no program is named {', '.join(unknown)}; there are {', '.join(PROGRAMS)}")
    if options.load and (options.names or options.json):
        parser.error("--load takes no names and no --json")
    return run_program(lambda: run(options))


if __name__ == "__main__":
    sys.exit(main())
