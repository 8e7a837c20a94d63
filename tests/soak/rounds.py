"""A round: many separate calls of one geometry, which one float64 reference checks together."""

import contextlib
import dataclasses
import itertools
import random
from unittest import mock

import torch

from torch_sgemm._extension import _C
from torch_sgemm._tools.draw import Draw

FRESH_DRAWS = 20  # that tell a fault from a miss by chance
SMALL_MISS = 4  # times the limit


def launched_by(work):
    """The GPU functions of ours that `work` launches."""
    return [launch.function for launch in _C.report_launches(work)]


class Round:
    """It is made from a seed and a device. Its tensors have one more dimension, for the calls.

    Nothing in it should wait for the GPU, which other processes hold for most of the time.
    """

    op: str  # its name in the tooling
    case: object  # describes each call, but for its values
    calls: int
    most_calls = 96
    entries_at_once = 1 << 23
    has_gradients = False

    def calls_for(self, entries):
        """Large cases get fewer calls, so that all rounds take about as long."""
        return max(min(self.entries_at_once // entries, self.most_calls), 2)

    @property
    def geometry(self):
        return repr(dataclasses.replace(self.case, family=None, seed=None))

    def describe(self, index):
        return repr(self.case)

    def routing(self):
        """Holds around the calls."""
        return contextlib.nullcontext()

    def call(self, index):
        """Its outputs, by name."""
        raise NotImplementedError

    def shares(self, outputs):
        """By name, each call's error as a share of what the contract allows."""
        raise NotImplementedError

    def missed_by_chance(self, figures, share):
        """Only a limit that comes from torch's own error, which falls at random too, can be."""
        return False

    def run(self, launched_by=launched_by):
        """The outputs of all the calls, and what each one launched."""
        outputs = []
        # On this thread, backward's launches are seen too.
        with self.routing(), torch.autograd.set_multithreading_enabled(False):
            launches = [
                launched_by(lambda index=index: outputs.append(self.call(index)))
                for index in range(self.calls)
            ]
        return {name: torch.stack([x[name] for x in outputs]) for name in outputs[0]}, launches


@dataclasses.dataclass
class PlainCase:
    shape: str
    family: str
    seed: int


def plain_round(op):
    """The round of an op that has none of its own, from its small random shapes.

    It is slow, because the op's contract checks each call alone, and waits for the GPU.
    """

    class Plain(Round):
        most_calls = 4

        def __init__(self, seed, device):
            shape = min(itertools.islice(op.random_shapes(seed), 8), key=lambda x: x.bytes)
            family = random.Random(seed).choice(op.families_for(shape))
            self.case, self.calls = PlainCase(str(shape), family, seed), self.most_calls
            self.has_gradients = shape.backward
            self.inputs = [op.inputs(shape, device, family, seed + i) for i in range(self.calls)]

        def routing(self):
            return op.settings(is_timed=False)

        def call(self, index):
            return op.by_name(self.inputs[index])

        def shares(self, outputs):
            return shares_one_by_one(op.contract, self.inputs, outputs)

    return Plain


def shares_one_by_one(contract, inputs, outputs):
    rows = [contract(x).shares({k: y[i] for k, y in outputs.items()}) for i, x in enumerate(inputs)]
    device = next(iter(outputs.values())).device
    return {name: torch.tensor([row[name] for row in rows], device=device) for name in rows[0]}


def worst_of_each(errors):
    return errors.flatten(1).amax(1)


def stacked_inputs(case, calls, device):
    """The case's inputs, whose tensors are drawn anew for each call, in the case's layouts."""
    made = []

    def draw(lane):
        with mock.patch.object(Draw, "_empty", lambda _, *shape: lane.new_empty(shape)):
            made.append(case.inputs(device))
        return made[0].tensors()

    tensors = torch.vmap(draw, randomness="different")(torch.empty(calls, device=device))
    return made[0].but(**tensors)


def inputs_of_call(stacked, index):
    return stacked.map(lambda x: x[index])
