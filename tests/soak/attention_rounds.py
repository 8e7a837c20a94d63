"""Attention. torch's backends take all the calls as one batch, and each call has its own limits."""

import math
import random

import torch

from tests.attention.test_random_calls import random_case
from tests.soak.rounds import FRESH_DRAWS, SMALL_MISS, Round, inputs_of_call, stacked_inputs
from torch_sgemm._tools.attention import FAMILIES, contract, references
from torch_sgemm._tools.attention.inputs import with_four_dimensions
from torch_sgemm._tools.ops import OPS


def _our_error_and_torchs(exact, output, torchs, _):
    theirs = exact.torchs_errors(torchs)
    return {
        f"{exact.name} {part}": torch.stack([x, theirs[part]])
        for part, x in exact.errors(output).items()
    }


class Attention(Round):
    op = "attention"

    def __init__(self, seed, device):
        rng, case = random.Random(-seed), random_case(seed)
        case = case.but(family=rng.choice([case.family, rng.choice(list(FAMILIES))]))
        channels = case.size + (case.value_size or case.size)
        of_a_head = case.queries * case.keys + (case.queries + case.keys) * channels
        self.has_gradients, self._device = case.backward, device
        self._draw(case, self.calls_for(case.batch * case.heads * of_a_head))

    def _draw(self, case, calls):
        self.case, self.calls = case, calls
        self.inputs = stacked_inputs(case, calls, self._device)

    def missed_by_chance(self, figures, share):
        """On fresh draws, which replace the round's, our median error is within twice torch's.

        A fault that few draws reach must not pass for chance. So a large miss must also be within
        the limit that torch's unluckiest draw would have set.
        """
        missed = self._errors()
        self._draw(self.case.but(seed=self.case.seed + 1), FRESH_DRAWS)
        fresh = self._errors()

        def is_chance(name):
            own, torchs = fresh[name].median(0).values
            errors, all_torchs = torch.cat([missed[name], fresh[name]]).unbind(1)
            limits = contract._TIMES_TORCH * all_torchs
            is_small = share <= SMALL_MISS or (errors * (errors > limits)).max() <= limits.max()
            return own <= 2 * torchs and is_small

        return all(map(is_chance, figures))

    def _errors(self):
        outputs, _ = self.run(launched_by=lambda work: work())
        errors = self._of_each_call(outputs, _our_error_and_torchs)
        return {name: x.nan_to_num(math.inf) for name, x in errors.items()}

    def call(self, index):
        return OPS[self.op].by_name(inputs_of_call(self.inputs, index))

    def _as_one_batch(self):
        def merged(x):
            x = torch.vmap(with_four_dimensions)(x)
            return x.expand(-1, self.case.batch, -1, -1, -1).flatten(0, 1)

        return self.inputs.map(merged)

    def _for_each_call(self, outputs):
        outputs = {name: x.unflatten(0, (self.calls, -1)) for name, x in outputs.items()}
        if "dMask" in outputs:
            shape = self.inputs.mask.shape[1:]
            outputs["dMask"] = torch.vmap(lambda x: x.sum_to_size(shape))(outputs["dMask"])
        return outputs

    def shares(self, outputs):
        def shares_of(exact, output, torchs, masked):
            return exact.shares(output, exact.limits(torchs), masked)

        return self._of_each_call(outputs, shares_of)

    def _of_each_call(self, outputs, figures_of):
        batch = self._as_one_batch()
        peers = (
            references.math_backend(batch, torch.float64),
            references.term_sizes(batch),
            references.math_backend(batch, torch.float32),
            references.fused_backend(batch),
        )
        few_scores, masked = contract.has_few_scores(batch), contract.is_masked(batch)

        @torch.vmap
        def of_call(outputs, exacts, sizes, *torchs):
            figures = {}
            for name, output in outputs.items():
                exact = contract.Exact(name, exacts[name], sizes[name], few_scores)
                figures |= figures_of(exact, output, list(torchs), masked)
            return figures

        return of_call(outputs, *map(self._for_each_call, peers))
