"""Measures how well the planner chooses, and refits its weights.

python -m benchmarks.planner sweep a.json.xz --seed 1   time many plans of random shapes (GPU)
python -m benchmarks.planner report a.json.xz           how much slower is the choice than the best?
python -m benchmarks.planner fit [a.json.xz ...]        rewrite the weights; then rebuild

Without a file, report and fit take the sweep that the present weights come from.
"""

import argparse
from pathlib import Path

from .fit import fit
from .measurements import FITTED_SWEEP, POLICIES, load, report
from .sweep import sweep

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("action", choices=["sweep", "report", "fit"])
parser.add_argument("files", nargs="*", type=Path, default=[FITTED_SWEEP])
parser.add_argument("--shapes", type=int, default=300, help="how many to sweep")
parser.add_argument("--seed", type=int, default=0, help="report on a seed that was not fitted")
arguments = parser.parse_args()

if arguments.action == "sweep":
    if len(arguments.files) > 1 or arguments.files[0].exists():
        parser.error("sweep takes one file, which must not exist yet")
    sweep(arguments.files[0], arguments.shapes, arguments.seed)
measured = {
    policy: [product for file in arguments.files for product in load(file, policy)]
    for policy in POLICIES
}
if arguments.action == "fit":
    fit([product for products in measured.values() for product in products])
else:
    for policy, products in measured.items():
        print(f'\nkernel="{policy}"')
        report(products)
