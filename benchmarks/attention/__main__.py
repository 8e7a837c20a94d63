"""Attention beyond `torch-sgemm bench --attention`. The exit status is 1 if a limit is passed.

python -m benchmarks.attention lengths worst masked sweep
"""

import argparse
import sys
from collections.abc import Sequence

from ..parts import run_parts
from . import lengths, masked, sweep, worst

PARTS = {"lengths": lengths, "worst": worst, "masked": masked, "sweep": sweep}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    return run_parts(parser, PARTS, arguments, shapes_in_sweep=300)


if __name__ == "__main__":
    sys.exit(main())
