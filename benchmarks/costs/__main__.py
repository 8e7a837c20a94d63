"""Measures and refits the cost models of csrc/plan/costs.

python -m benchmarks.costs refit     all of the below for this GPU, then rebuild and time the suite
python -m benchmarks.costs measure [MODEL ...] --into FOLDER   time random shapes (GPU)
python -m benchmarks.costs report [MODEL ...]    the present weights' error, and what they lose
python -m benchmarks.costs fit [MODEL ...]       the same for new weights, which it writes

Without a model, measure and fit take all but the products, which need many minutes. report and fit
read the sweeps in benchmarks/costs/sweeps. Rebuild after a fit.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from torch_sgemm._extension import _C, REBUILD_COMMAND

from . import sweeps
from .cases import Subject, Weights, results_of
from .choices import Attention, ComplexProducts, Convolutions, Solvers
from .fit import cross_validate, write_weights
from .products import Products
from .report import print_table, print_worst

ROOT = Path(__file__).parents[2]
SUBJECTS: dict[str, Subject] = {
    x.name: x for x in (Attention(), Convolutions(), ComplexProducts(), Solvers(), Products())
}


def report(sweep: sweeps.Sweep, fits: bool) -> None:
    print(f"\n{sweep.subject.name}, on {sweep.name}", flush=True)
    cases = sweep.cases()
    results = {"present": results_of(cases)}
    if fits:
        weights: Weights = {}
        if any(case.estimates for case in cases):
            weights, results["refitted, held out"] = cross_validate(sweep, cases)
        with sweep.using(weights, cases):
            weights |= sweep.subject.rules(sweep.cases())
        with sweep.using(weights, cases):
            results["refitted"] = results_of(sweep.cases())
        write_weights(sweep.name, weights)
    print_table(results)
    print_worst(results.get("refitted, held out", results["present"]))


def rebuild_and_bench() -> None:
    """In the way that it is installed. The new build needs a new process."""
    is_in_place = Path(_C.__file__).parent.resolve() == (ROOT / "torch_sgemm").resolve()
    in_place = [sys.executable, "setup.py", "build_ext", "--inplace"]
    bench = [sys.executable, "-m", "torch_sgemm", "bench", "--suite"]
    for command in (in_place if is_in_place else shlex.split(REBUILD_COMMAND), bench):
        print(f"\n{shlex.join(command)}", flush=True)
        if status := subprocess.run(command, cwd=ROOT).returncode:
            sys.exit(status)


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["refit", "measure", "report", "fit"])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(SUBJECTS))
    parser.add_argument("--into", type=Path, default=sweeps.FOLDER, help="for the new sweep")
    parser.add_argument("--seconds", type=float, help="to measure for (default: 70; refit: 600)")
    parser.add_argument("--seed", type=int, help="of the shapes to measure")
    parser.add_argument("--sweeps", type=Path, nargs="+", default=sweeps.stored(), metavar="FILE")
    options = parser.parse_args(words)
    if unknown := set(options.models) - set(SUBJECTS):
        parser.error(f"{', '.join(sorted(unknown))} is not one of {', '.join(SUBJECTS)}")
    usual = [
        name for name in SUBJECTS if name != "products" or options.action in ("report", "refit")
    ]
    subjects = [SUBJECTS[name] for name in options.models or usual]

    files = options.sweeps
    if options.action in ("measure", "refit"):
        seconds = options.seconds or (600 if options.action == "refit" else 70)
        files = [sweeps.measure(subjects, options.into, seconds, options.seed)]
    if options.action == "measure":
        return
    if not (found := list(sweeps.load(files, subjects))):
        sys.exit(f"No sweep holds {' or '.join(subject.name for subject in subjects)}")
    for sweep in found:
        report(sweep, fits=options.action != "report")
    if options.action == "refit":
        rebuild_and_bench()


if __name__ == "__main__":
    main(sys.argv[1:])
