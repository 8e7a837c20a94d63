import pytest

from tests.attention.routes import skip_unfit_gpu


@pytest.fixture
def device():
    skip_unfit_gpu()
    return "cuda"
