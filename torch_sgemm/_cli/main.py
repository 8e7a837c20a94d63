"""The commands and their options."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .._extension import _C
from .._program import run_program
from .._shapes import parse_shape, parse_size
from . import bench, check, first_run, info, profile
from .gpu import POLICIES
from .measure import Contender

_SHAPE_HELP = "(M x K) times (K x N); also BATCHxMxNxK, and :NT, :TN or :TT for transposed operands"


def main(arguments: Sequence[str] | None = None, peers: Sequence[Contender] = ()) -> int:
    """`peers` are other libraries' products, for `bench` to time too."""
    options = _parser().parse_args(arguments)
    if options.run is bench.run:
        return run_program(lambda: bench.run(options, peers))
    return run_program(lambda: options.run(options))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-sgemm",
        description="Measure and check torch_sgemm's float32 kernels on this GPU. With no command, "
        "time each kernel once beside torch.matmul.",
        epilog="Each command has its own --help. CUDA_VISIBLE_DEVICES chooses the GPU.",
    )
    parser.set_defaults(run=first_run.run)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, run: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(name, help=summary, description=description)
        subparser.set_defaults(run=run)
        return subparser

    _bench_options(command("bench", bench.run, "time kernels against torch.matmul"))
    _check_options(command("check", check.run, "test accuracy on hard inputs, or on your own"))
    _profile_options(command("profile", profile.run, "tell why a kernel runs as fast as it does"))
    command("info", info.run, "show the build, the GPUs and the usable kernels")
    return parser


def _bench_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Example: torch-sgemm bench --suite --kernels auto,ieee --json out.json --plot plots. "
        "Ctrl-C keeps the rows so far. The exit status is 1 if a timed result was wrong."
    )
    add = parser.add_argument_group(
        "shapes (these add up; by default, squares of 256 to 8192)"
    ).add_argument
    add("--suite", action="store_true", help="the built-in suite, from tiny to large")
    add("--sizes", type=_list_of(parse_size), action="extend", metavar="N,...", help="squares")
    add("--shape", type=_explained(parse_shape), action="append", metavar="MxNxK", help=_SHAPE_HELP)
    add(
        "--shapes",
        type=Path,
        metavar="FILE.csv",
        help="a table with the columns m, n and k, and optionally batch, layout, name and class",
    )
    add = parser.add_argument_group("what to time").add_argument
    _kernels_option(add, default="auto")
    add("--backward", action="store_true", help="forward and both gradients")
    add("--no-tf32", dest="tf32", action="store_false", help="leave out the TF32 reference")
    add("--seconds", type=_explained(_seconds), default=0.2, help="to time each row (default: 0.2)")
    add = parser.add_argument_group("files").add_argument
    add("--json", type=Path, metavar="FILE", help="save the results, with GPU, driver and torch")
    add("--csv", type=Path, metavar="FILE", help="save the rows")
    add("--plot", type=Path, metavar="FOLDER", help="draw PNG files there (needs the extra 'plot')")
    add("--from", dest="saved", type=Path, metavar="FILE.json", help="use saved results; no GPU")


def _check_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a kernel breaks the accuracy contract."
    _kernels_option(parser.add_argument, default="every one, or auto with --tensors")
    parser.add_argument(
        "--tensors",
        type=Path,
        metavar="FILE",
        help='your own operands, from torch.save({"a": a, "b": b}, FILE): '
        "their error, their speed and the share of outputs recomputed",
    )


def _profile_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With Nsight Compute (ncu) on the PATH, it also reads the hardware counters."
    add = parser.add_argument
    add("kernel", choices=_kernel_names(), metavar="KERNEL", help=", ".join(_kernel_names()))
    add(
        "--shape",
        type=_explained(parse_shape),
        default="4096x4096x4096",
        metavar="MxNxK",
        help=_SHAPE_HELP + " (default: %(default)s)",
    )
    add("--no-ncu", dest="ncu", action="store_false", help="do not run Nsight Compute")


def _kernel_names() -> list[str]:
    return [*(kernel.name for kernel in _C.kernel_table()), *POLICIES]


def _kernels_option(add: Callable[..., Any], default: str) -> None:
    names = [*_kernel_names(), "ladder", "all"]

    def kernel(name: str) -> str:
        if name not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}")
        return name

    described = f"any of {', '.join(names)} (default: {default})"
    add("--kernels", type=_list_of(kernel), action="extend", metavar="NAME,...", help=described)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text!r} is not a positive number of seconds")
    return float(text)


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return _explained(lambda text: [parse(word.strip()) for word in text.split(",")])


def _explained(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse shows the message of its own error only."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
