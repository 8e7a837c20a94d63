"""Attention. torch's backends take all the calls as one batch, and each call has its own limits."""

import math
import random
from unittest import mock

import torch
from attention_checks import ours
from test_random_calls import random_case

from torch_sgemm._attention_contract import FAMILIES, contract, references
from torch_sgemm._attention_contract.inputs import with_four_dimensions

from .rounds import Round, inputs_of_call, stacked_inputs, tensors_of


class Attention(Round):
    def __init__(self, seed, device):
        rng, case = random.Random(-seed), random_case(seed)
        self.case = case = case.but(family=rng.choice([case.family, rng.choice(list(FAMILIES))]))
        channels = case.size + (case.value_size or case.size)
        of_a_head = case.queries * case.keys + (case.queries + case.keys) * channels
        self.calls = self.calls_for(case.batch * case.heads * of_a_head)
        self.has_gradients = case.backward
        self.inputs = stacked_inputs(case, self.calls, device)

    def call(self, index):
        return inputs_of_call(self.inputs, index).run(ours)

    def _as_one_batch(self):
        def merged(x):
            x = torch.vmap(with_four_dimensions)(x)
            return x.expand(-1, self.case.batch, -1, -1, -1).flatten(0, 1)

        return self.inputs.but(**{name: merged(x) for name, x in tensors_of(self.inputs).items()})

    def _for_each_call(self, outputs):
        outputs = {name: x.unflatten(0, (self.calls, -1)) for name, x in outputs.items()}
        if "dMask" in outputs:
            shape = self.inputs.mask.shape[1:]
            outputs["dMask"] = torch.vmap(lambda x: x.sum_to_size(shape))(outputs["dMask"])
        return outputs

    def shares(self, outputs):
        batch = self._as_one_batch()
        peers = (
            references.math_backend(batch, torch.float64),
            references.term_sizes(batch),
            references.math_backend(batch, torch.float32),
            references.fused_backend(batch),
        )
        # vmap has no rule for clamp_(), and would launch a kernel for each call.
        with mock.patch.object(torch.Tensor, "clamp_", torch.Tensor.clamp):
            return torch.vmap(self._shares_of_call)(outputs, *map(self._for_each_call, peers))

    def _shares_of_call(self, outputs, exacts, sizes, *torchs):
        """As Contract.shares(), which computes its own references and waits for the GPU."""
        case, shares = self.case, {}
        keys = min(case.keys, case.queries) if case.mask == "causal" else case.keys
        has_few_scores = case.queries * keys < contract._FEWEST_SCORES
        for name, output in outputs.items():
            exact = contract._Exact(name, exacts[name], sizes[name], has_few_scores)
            theirs = [exact.errors(backend[name]) for backend in torchs if name in backend]
            for part, error in exact.errors(output).items():
                worse = torch.stack([x[part] for x in theirs]).nan_to_num(0, 0).max()
                shares[f"{name} {part}"] = error / (
                    contract._TIMES_TORCH * worse + contract._ALLOWANCE
                )
            faults = {"zeros": exact.has_no_terms & exact.is_finite & (output != 0)}
            if case.mask == "none":
                faults["not finite"] = ~exact.is_finite & output.isfinite()
            for fault, entries in faults.items():
                shares[f"{name} {fault}"] = torch.where(entries.any(), math.inf, 0)
        return shares
