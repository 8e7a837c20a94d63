"""The commands and their options."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from torch_sgemm import __version__

from ..bench import arguments, runner
from ..products.shapes import parse_shape
from ..program import run_program
from . import check, first_run, info, profile, run


def main(words: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(words)
    return run_program(lambda: options.run(options))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-sgemm",
        description="Run your script on torch_sgemm's float32 kernels, or measure and check them. "
        "With no command, show what this GPU gains.",
        epilog="Each command has its own --help. CUDA_VISIBLE_DEVICES chooses the GPU.",
    )
    parser.add_argument("--version", action="version", version=f"torch_sgemm {__version__}")
    parser.set_defaults(run=first_run.run)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, body: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(name, help=summary, description=description)
        subparser.set_defaults(run=body)
        return subparser

    _run_options(command("run", run.run, "run a Python script under enable(), and report on it"))
    arguments.add_bench_options(command("bench", runner.run, "time our ops against torch's"))
    _check_options(command("check", check.run, "test accuracy on hard inputs, or on your own"))
    _profile_options(command("profile", profile.run, "tell why a kernel runs as fast as it does"))
    command("info", info.run, "show the build, the GPUs and the usable kernels")
    return parser


def _run_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]"
    parser.epilog = "The exit status is the script's, or 1 if it is 0 and --verify found a breach."
    add = parser.add_argument
    kernels = arguments.kernel_names()
    add("--kernel", choices=kernels, default="auto", metavar="K", help="as in enable(K)")
    add("--profile", action="store_true", help="show where the GPU's time goes")
    add("--verify", action="store_true", help="check a sample of the calls against float64")
    add("--json", type=Path, metavar="FILE", help="store the report")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and all its own arguments")


def _check_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a kernel breaks the accuracy contract."
    arguments.add_kernels_option(
        parser.add_argument, default="every one, and all other ops; auto with --tensors"
    )
    for op in check.OPS_WITH_OPTIONS:
        parser.add_argument(f"--{op.name}", action="store_true", help="test only the ops so named")
    parser.add_argument(
        "--tensors",
        type=Path,
        metavar="FILE",
        help='your own operands, from torch.save({"a": a, "b": b}, FILE): '
        "their error, their speed and the share of outputs recomputed",
    )


def _profile_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With Nsight Compute (ncu) on the PATH, it also reads the hardware counters."
    add, kernels = parser.add_argument, arguments.kernel_names()
    add("kernel", choices=kernels, metavar="KERNEL", help=", ".join(kernels))
    add(
        "--shape",
        type=arguments.explained(parse_shape),
        default="4096x4096x4096",
        metavar="MxNxK",
        help=arguments.SHAPE_HELP + " (default: %(default)s)",
    )
    add("--no-ncu", dest="ncu", action="store_false", help="do not run Nsight Compute")
