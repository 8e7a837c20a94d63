"""Attention beyond `torch-sgemm bench --attention`. The exit status is 1 if a limit is passed.

python -m benchmarks.attention lengths worst masked sweep
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torch_sgemm._bench import gpu
from torch_sgemm._bench.arguments import explained
from torch_sgemm._program import run_program
from torch_sgemm._shapes import parse_size

from . import lengths, masked, sweep, worst

PARTS = {"lengths": lengths, "worst": worst, "masked": masked, "sweep": sweep}


def run(options: argparse.Namespace) -> int:
    card = gpu.current()
    print(card.facts.name)
    within = []
    for name in options.parts:
        print(f"\n{PARTS[name].__doc__}\n")
        within.append(PARTS[name].run(card, options))
    return int(not all(within))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    add = parser.add_argument_group("sweep").add_argument
    add("--count", type=explained(parse_size), default=300, help="of shapes (default: 300)")
    add("--seed", type=int, default=0)
    add("--csv", type=Path, metavar="FILE", help="save each shape's times")
    options = parser.parse_args(arguments)
    return run_program(lambda: run(options))


if __name__ == "__main__":
    sys.exit(main())
