import copy
import gc
import pickle

import pytest
import torch

import torch_sgemm
from torch_sgemm._extension import _C
from torch_sgemm._tools.products.accuracy import contract_error

ROWS, INPUTS, OUTPUTS = 1500, 1000, 16001  # so large that the planner prefers the kept split


@pytest.fixture
def layer():
    if not next(kernel.usable for kernel in torch_sgemm.kernels() if kernel.name == "fp16x3"):
        pytest.skip("fp16x3 needs another GPU")
    torch.manual_seed(0)
    return torch_sgemm.nn.Linear(INPUTS, OUTPUTS, bias=False, device="cuda", kernel="fp16x3")


@pytest.fixture
def x():
    return torch.randn(ROWS, INPUTS, device="cuda")


def uses_kept_split(call):
    return any("hash_b" in launch.function for launch in _C.report_launches(call))


def test_a_model_on_the_cpu_is_left_as_it_is():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LazyLinear(3))
    assert torch_sgemm.freeze(model) is model
    assert torch_sgemm.unfreeze(model) is model
    with pytest.raises(TypeError, match=r"freeze: got Tensor, but takes a torch\.nn\.Module"):
        torch_sgemm.freeze(torch.ones(2))


@pytest.mark.gpu
def test_the_kept_split_serves_until_unfreeze(layer, x):
    before = torch_sgemm.freeze(layer)(x)
    assert contract_error(before, x, layer.weight.T) <= 1
    assert uses_kept_split(lambda: layer(x))
    assert torch.equal(layer(x), before)
    assert torch.equal(layer(x.view(3, -1, INPUTS)).flatten(0, 1), before)
    with torch_sgemm.enable("fp16x3"):
        assert uses_kept_split(lambda: torch.nn.functional.linear(x, layer.weight))
    assert not uses_kept_split(lambda: torch_sgemm.linear(x, layer.weight[:7], kernel="fp16x3"))
    assert "B is frozen" in torch_sgemm.explain(x, layer.weight.T, kernel="fp16x3").reason
    torch_sgemm.unfreeze(layer)
    assert not uses_kept_split(lambda: layer(x))
    assert "B is frozen" not in torch_sgemm.explain(x, layer.weight.T, kernel="fp16x3").reason


def fused_adam(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.Adam(layer.parameters(), lr=0.1, fused=True).step()


WRITES = {
    "load_state_dict": lambda layer: layer.load_state_dict(
        {"weight": torch.randn(OUTPUTS, INPUTS)}
    ),
    "in_place": lambda layer: layer.weight.detach().mul_(2),
    "last_entry_through_data": lambda layer: layer.weight.data[-1, -1:].fill_(5),
    "rows_swapped": lambda layer: layer.weight.data[:2].copy_(layer.weight.data[:2].flip(0)),
    "signs": lambda layer: torch._foreach_neg_([layer.weight.data]),
    "fused_adam": fused_adam,
}


@pytest.mark.gpu
@pytest.mark.parametrize("write", WRITES)
def test_no_write_leaves_a_stale_result(layer, x, write):
    stale = torch_sgemm.freeze(layer)(x)
    WRITES[write](layer)
    assert contract_error(stale, x, layer.weight.T) > 1
    with pytest.warns(UserWarning, match="frozen no longer"):
        assert contract_error(layer(x), x, layer.weight.T) <= 1
        assert contract_error(layer(x), x, layer.weight.T) <= 1
    assert not uses_kept_split(lambda: layer(x))
    torch_sgemm.freeze(layer)
    assert contract_error(layer(x), x, layer.weight.T) <= 1
    assert uses_kept_split(lambda: layer(x))


@pytest.mark.gpu
@pytest.mark.usefixtures("layer")
def test_the_direct_variant_uses_a_kept_split_and_notices_a_write():
    if not _C.device_facts(0).has_wgmma:
        pytest.skip("the direct variant needs wgmma")
    narrow = torch_sgemm.nn.Linear(4096, 128, bias=False, device="cuda", kernel="fp16x3")
    x = torch.randn(16384, 4096, device="cuda")
    assert contract_error(torch_sgemm.freeze(narrow)(x), x, narrow.weight.T) <= 1
    hashing, multiplying = (launch.function for launch in _C.report_launches(lambda: narrow(x)))
    assert "hash_b" in hashing and "multiply_direct" in multiplying
    WRITES["last_entry_through_data"](narrow)
    assert contract_error(narrow(x), x, narrow.weight.T) <= 1


@pytest.mark.gpu
def test_moved_and_copied_layers_are_right_and_not_frozen(layer, x):
    expected = layer(x)
    torch_sgemm.freeze(layer)(x)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.cpu().cuda()):
        assert not uses_kept_split(lambda: other(x))  # noqa: B023
        assert torch.equal(other(x), expected)


@pytest.mark.gpu
def test_the_split_is_freed_with_its_weight(layer):
    gc.collect()
    torch.cuda.synchronize()
    size, before = layer.weight.nbytes, torch.cuda.memory_allocated()
    torch_sgemm.freeze(layer)
    assert torch.cuda.memory_allocated() >= before + size
    layer.cpu()
    assert torch.cuda.memory_allocated() <= before - size


@pytest.mark.gpu
def test_a_graph_outlives_unfreeze_and_sees_new_weights(layer, x):
    torch_sgemm.freeze(layer.requires_grad_(False))(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(x)
    torch_sgemm.unfreeze(layer).weight.normal_()
    graph.replay()
    assert contract_error(result, x, layer.weight.T) <= 1


@pytest.mark.gpu
def test_conv1d_keeps_its_weight_the_other_way_round(layer, x):
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D(OUTPUTS, INPUTS).cuda()
    torch_sgemm.freeze(torch_sgemm.convert(conv, "fp16x3"))
    assert uses_kept_split(lambda: conv(x))
    assert contract_error(conv(x), x, conv.weight) <= 1
