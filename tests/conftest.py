import pytest
import torch
from emulator import Emulator

pytest.register_assert_rewrite("output_checks", "convolution_checks")


def pytest_addoption(parser):
    parser.addoption(
        "--fuzz-cases", type=int, default=480, help="random products on each machine (default 480)"
    )
    parser.addoption(
        "--attention-cases", type=int, default=450, help="random calls of attention (default 450)"
    )
    parser.addoption(
        "--convolution-cases", type=int, default=450, help="random convolutions (default 450)"
    )


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def emulator():
    emulator = Emulator()
    yield emulator
    emulator.close()
