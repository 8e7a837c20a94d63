"""What the tests of the attention kernels share."""

import torch

import torch_sgemm
from torch_sgemm._attention_contract import Contract

PADDED_SIZES = [32, 64, 128, 256]


def ours(*arguments, **keywords):
    return torch_sgemm.scaled_dot_product_attention(*arguments, **keywords)


def check_inputs(labelled_inputs, attention=ours):
    """Holds each to the contract, and names all that fail."""
    reports, count = [], 0
    for label, inputs in labelled_inputs:
        count += 1
        if failures := Contract(inputs).failures(inputs.run(attention)):
            shares = ", ".join(f"{name} {share:.3g}" for name, share in failures.items())
            reports.append(f"{label}: {shares}")
    assert count
    assert not reports, f"{len(reports)} of {count} are over their limits:\n" + "\n".join(reports)


def check(cases, device):
    check_inputs((case, case.inputs(device)) for case in cases)


def differing(outputs, expected):
    """The names of the outputs whose bits differ."""
    assert outputs.keys() == expected.keys()
    return [
        name
        for name, x in outputs.items()
        if not torch.equal(x.view(torch.int32), expected[name].view(torch.int32))
    ]
