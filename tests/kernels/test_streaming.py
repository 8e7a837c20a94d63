"""tf32x3 has copies of its own for an A that is read once and does not fit in L2."""

import pytest

from tests.kernels.cases import Case, check
from tests.kernels.machines import tiles_of
from tests.kernels.variants import with_tile

EMULATED_L2_BYTES = 1 << 20


@pytest.mark.parametrize("kernel, tile", [("tf32x3", x) for x in tiles_of("tf32x3")], ids=str)
@pytest.mark.parametrize("layout", ["dense", "dense.T"])
def test_a_streamed_operand_with_ragged_edges(machine, kernel, tile, layout):
    l2_bytes = machine.facts.l2_bytes if machine.device == "cuda" else EMULATED_L2_BYTES
    k = 8 * tile[2] + 4
    m = (l2_bytes // (4 * k * tile[0]) + 1) * tile[0] + 4

    def untransposed(plans):
        return [plan for plan in with_tile(tile)(plans) if not plan.transposed][:1]

    check(machine, kernel, [Case(m, 9, k, a=layout)], untransposed)
