import pytest
import torch

from tests.support.gpu_room import skip_unless_it_runs


@pytest.fixture(autouse=True)
def _seeded_and_on_a_fit_gpu(request):
    if request.node.get_closest_marker("gpu"):
        skip_unless_it_runs("solvers")
    torch.manual_seed(0)
