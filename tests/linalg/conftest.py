import pytest
import torch

from torch_sgemm import _plans


@pytest.fixture(autouse=True)
def _seeded_and_on_hopper(request):
    if request.node.get_closest_marker("gpu") and not _plans.device_facts(0).has_wgmma:
        pytest.skip("the solvers need a Hopper GPU")
    torch.manual_seed(0)
