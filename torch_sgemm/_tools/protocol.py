"""What an op fills in, to get `bench`, `check`, the sweep, the worst case and the soak.

An op has a folder with four classes: its shape, its inputs, its contract and, in `op.py`, the `Op`
that joins them. `ops.py` lists the ops, and `grouped/` is the shortest example. For its inputs, an
op can draw on `draw.py` and `layouts.py`, and for its grammar on `sizes.py`.
"""

import contextlib
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import plans
from .products.accuracy import torch_precision

Device = torch.device | str
Outputs = dict[str, Tensor]  # "result" and, after a backward pass, gradients such as "dWeight"
Call = Callable[[Any], Outputs]  # takes an op's inputs
HardInput = Callable[[Device], Iterable[Any]]  # makes the inputs of one or more calls

_BACKWARD = ":backward"

_Record = TypeVar("_Record", bound="Record")
_Inputs = TypeVar("_Inputs", bound="OpInputs")
_Shape = TypeVar("_Shape", bound="OpShape")
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Record:
    def but(self: _Record, **changes: Any) -> _Record:
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class OpShape(Record, ABC):
    """The sizes of a call that is timed. `Op.parse(str(shape))` gives them back."""

    name: str = ""
    group: str = ""  # the column "class"
    backward: bool = False

    @property
    @abstractmethod
    def text(self) -> str:
        """In the op's grammar."""

    @property
    @abstractmethod
    def flops(self) -> float: ...

    @property
    @abstractmethod
    def bytes(self) -> int:
        """The least traffic."""

    @property
    def label(self) -> str:
        """In a table of `bench`."""
        return self.name or self.text

    @property
    def mode(self) -> str:
        """`bench` prints a table for each."""
        return "forward" + " and backward" * self.backward

    def __str__(self) -> str:
        return self.text + _BACKWARD * self.backward


@dataclass(frozen=True)
class OpInputs(Record):
    """The arguments of one call. If they hold the result's gradient, the call runs backward too."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def map(self: _Inputs, change: Callable[[Tensor], Tensor]) -> _Inputs:
        return self.but(**{name: change(x) for name, x in self.tensors().items()})

    def all_nan(self: _Inputs) -> _Inputs:
        return self.map(lambda x: x * math.nan)


class OpContract(ABC):
    """What is allowed for some inputs, whoever computes the outputs."""

    @abstractmethod
    def shares(self, outputs: Outputs) -> dict[str, float]:
        """Each error, by name, as a share of its limit: over 1 fails. It is never NaN."""

    @abstractmethod
    def normwise_errors(self, outputs: Outputs) -> dict[str, float]:
        """Of each whole output, against float64. They rank kernels, but hide bad entries."""

    def worst(self, outputs: Outputs) -> float:
        return max(self.shares(outputs).values())

    def failures(self, outputs: Outputs) -> dict[str, float]:
        return {name: share for name, share in self.shares(outputs).items() if share > 1}


class Part(NamedTuple):
    """Of a call, which enable() takes or leaves as a whole."""

    name: str
    through_torch: Callable[[], Outputs]
    by_name: Callable[[], Outputs]


class Op(ABC, Generic[_Shape, _Inputs]):
    name: str  # of its options, such as --attention, and in saved results

    # Shapes

    shape_type: type[_Shape]
    columns: tuple[str, ...]  # the shape's fields in saved results
    grammar: str  # for --help and errors, such as "MxNxK"
    example: str  # of a shape in the grammar
    has_backward = True
    classes: Mapping[str, Mapping[str, str]]  # of the suite: each one's names, and their shapes

    @abstractmethod
    def parse_text(self, text: str) -> _Shape | None:
        """None if that is not in the grammar. A ValueError names any other fault."""

    def suite(self) -> list[_Shape]:
        """The built-in shapes of `bench`."""
        return self.named(self.classes)

    @abstractmethod
    def random_shapes(self, seed: int) -> Iterator[_Shape]:
        """Without end, for the sweep. They should lie around where our kernels begin to win."""

    def modes(self, shape: _Shape) -> list[_Shape]:
        """What `bench` times when it is given this shape."""
        return [shape.but(backward=self.has_backward)]

    # Values

    hostile_shapes: Sequence[str]  # the worst case times each hostile family on each of these
    hostile_families: Sequence[str]  # "normal" is the first
    costliest_families: Sequence[str]  # the few of them that it times on random shapes too
    hard_inputs: Mapping[str, HardInput]  # the rows of `check`

    def families_for(self, shape: _Shape) -> Sequence[str]:
        """The only families that this shape may be given."""
        return self.hostile_families

    @abstractmethod
    def inputs(
        self, shape: _Shape, device: Device, family: str = "normal", seed: int = 0
    ) -> _Inputs:
        """With the values of a hostile family, the same on every run."""

    # The contract

    contract: Callable[[_Inputs], OpContract]
    legend: str  # what a share is, under the table of `check`
    has_fixed_bound: bool  # if not, torch's own error sets the limit, so chance can break it

    # Calls

    optional_columns: tuple[str, ...] = ()  # of "plan" and "peak_megabytes", in saved results
    # Classes of the suite that our kernels are not meant for, so `bench` lets enable() choose.
    classes_under_enable: tuple[str, ...] = ()

    @abstractmethod
    def by_name(self, inputs: _Inputs) -> Outputs:
        """Our own function."""

    @abstractmethod
    def through_torch(self, inputs: _Inputs) -> Outputs:
        """torch's function, as a program calls it. Under enable(), it may reach our kernels."""

    def baseline(self, inputs: _Inputs) -> Outputs:
        """The best that torch can do."""
        return self.through_torch(inputs)

    def contenders(self, kernels: Sequence[str]) -> dict[str, Call]:
        """Our calls by name: one for each of these kernels, if the op has that choice."""
        return {"ours": self.by_name}

    def plan(self, inputs: _Inputs, contender: str, facts: plans.Device) -> str:
        """What runs, if the op can tell."""
        return ""

    def parts(self, inputs: _Inputs) -> Iterator[Part]:
        """The sweep times each on its own. By default, the whole call is one."""
        yield Part("", lambda: self.through_torch(inputs), lambda: self.by_name(inputs))

    def runs_on(self, facts: plans.Device) -> bool:
        """Whether `by_name` reaches our kernels there on every hard input. Or `check` skips it."""
        return not plans.obstacles(facts).get(self.name)

    @contextlib.contextmanager
    def settings(self, is_timed: bool) -> Iterator[None]:
        """torch's switches while the op is timed, or else checked."""
        with torch_precision("ieee"):
            yield

    # The rest follows from the above.

    def parse(self, text: str) -> _Shape:
        """One shape in the grammar, which ":backward" may follow."""
        backward = self.has_backward and text.endswith(_BACKWARD)
        if shape := self.parse_text(text.removesuffix(_BACKWARD * backward)):
            return shape.but(backward=backward)
        words = classes_and_names(self.suite())
        raise ValueError(f"{text!r} is not {self.grammar}, nor one of all, {words}")

    def choose(self, text: str) -> list[_Shape]:
        """From "all", a class or name in the suite, or the grammar."""
        return chosen_from(self.suite(), text) or [self.parse(text)]

    def named(self, classes: Mapping[str, Mapping[str, str]]) -> list[_Shape]:
        """A suite, from each class's names and their shapes in the grammar."""
        return [
            self.parse(text).but(name=name, group=group)
            for group, texts in classes.items()
            for name, text in texts.items()
        ]


class Named(dict[str, _Function]):
    """Functions under their own names, such as families of values."""

    def add(self, function: _Function) -> _Function:
        self[function.__name__.lstrip("_")] = function
        return function


def of_cases(*cases: Any) -> HardInput:
    return lambda device: (case.inputs(device) for case in cases)


def of_families(families: Iterable[str], *cases: Any) -> dict[str, HardInput]:
    """A hard input for each family: these cases, with its values."""
    return {name: of_cases(*(case.but(family=name) for case in cases)) for name in families}


def with_gradients(
    function: Callable[..., Tensor], arguments: Mapping[str, Tensor], gradient: Tensor | None
) -> Outputs:
    """Calls it, and backward if there is a gradient. Each argument is under its gradient's name."""
    if gradient is None:
        return {"result": function(*arguments.values()).detach()}
    leaves = [x.detach().requires_grad_() for x in arguments.values()]
    result = function(*leaves)
    gradients = torch.autograd.grad(result, leaves, gradient)
    return {"result": result.detach(), **dict(zip(arguments, gradients, strict=True))}


def chosen_from(suite: Sequence[_Shape], word: str) -> list[_Shape]:
    return [shape for shape in suite if word and word in ("all", shape.group, shape.name)]


def classes_and_names(suite: Sequence[OpShape]) -> str:
    words = [*(x.group for x in suite), *(x.name for x in suite)]
    return ", ".join(filter(None, dict.fromkeys(words)))


def worst_of(errors: Collection[float]) -> float:
    """NaN if any is, which max() would miss."""
    return math.nan if any(map(math.isnan, errors)) else max(errors)
