"""Very many seeded random cases of every op, fast enough to run a million. See docs/testing.md."""

import sys
from pathlib import Path

# It draws its cases with the generators of these suites.
sys.path += [str(Path(__file__).parents[1] / x) for x in ("kernels", "attention", "convolution")]
