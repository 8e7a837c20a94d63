import pytest

from tests.support.gpu_room import skip_unless_it_runs


@pytest.fixture
def device():
    skip_unless_it_runs("convolutions")
    return "cuda"
