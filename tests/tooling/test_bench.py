import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import torch_sgemm
from tests.plan.gpus import TURING
from tests.tooling.small_ops import saved
from torch_sgemm._tools.bench import display
from torch_sgemm._tools.bench.results import read_json
from torch_sgemm._tools.ops import PRODUCTS
from torch_sgemm._tools.products.shapes import Shape
from torch_sgemm._tools.products.shapes_file import read_shapes

VERSION_1 = Path(__file__).parent / "data" / "bench_version_1.json"
ATTENTION = Path(__file__).parents[2] / "benchmarks/results/h100/attention.json"


def replace_product(monkeypatch, size, product):
    """Our kernels call `product` in their place where A has this many rows."""

    def matmul(a, b, kernel):
        return product(a, b) if a.shape[-2] == size else a @ b

    monkeypatch.setattr(torch_sgemm, "matmul", matmul)


def raising(error):
    def product(a, b):
        raise error

    return product


@pytest.mark.parametrize("with_rich", [True, False])
def test_figures(command, invented_gpu, monkeypatch, with_rich):
    if with_rich:
        pytest.importorskip("rich")
    monkeypatch.setattr(display, "has_package", lambda name: with_rich)
    run = command("bench --shape 100x200x250:NT --kernels smem --json out.json --csv out.csv")
    assert run.status == 0
    assert ("'.[rich]'" in run.err) != with_rich
    assert any(line.startswith("smem 1000.0 1.0% 0.01 3.00x 50% ") for line in run.lines)
    assert any("torch-tf32" in line and "not float32" in line for line in run.lines)

    document = saved()
    assert (document["format_version"], document["complete"]) == (1, True)
    assert document["environment"]["gpu"] == "Invented GPU"
    assert document["environment"]["torch"] == torch.__version__
    baseline, ours, _ = document["rows"]
    assert (baseline["kernel"], baseline["microseconds"], baseline["speedup"]) == ("torch", 3000, 1)
    assert (ours["layout"], ours["status"], ours["plan"]) == ("NT", "ok", "smem 32x32x32")
    assert 1e-8 < ours["error"] < 1e-6
    assert 0 < ours["bound_share"] < 1
    assert set(read_shapes(Path("out.csv"))) == {Shape(100, 200, 250, layout="NT")}


def test_tf32_is_allowed_for_the_reference_alone(command, invented_gpu, monkeypatch):
    seen, matmul, multiply = [], torch.backends.cuda.matmul, PRODUCTS.through_torch
    before = matmul.fp32_precision
    monkeypatch.setattr(
        PRODUCTS, "through_torch", lambda x: (seen.append(matmul.fp32_precision), multiply(x))[1]
    )
    assert command("bench --sizes 8").status == 0
    seen = ["ieee" if flag == "none" else flag for flag in seen]  # which is torch's default
    assert (seen[-2:], set(seen[:2])) == (["ieee", "tf32"], {"ieee"})
    assert matmul.fp32_precision == before


def test_a_wrong_row_is_left_out_of_the_means(command, invented_gpu, monkeypatch):
    replace_product(monkeypatch, 16, lambda a, b: a @ b + 1e-3)
    run = command("bench --sizes 8,16")
    assert (run.status, "auto all 1 of 2 3.00x 3.00x 8x8x8 NN" in run.lines) == (1, True)


def test_out_of_memory_is_a_marked_row(command, invented_gpu, monkeypatch):
    replace_product(monkeypatch, 16, raising(torch.OutOfMemoryError()))
    run = command("bench --sizes 9000000000000,16,8 --no-tf32 --json out.json --csv out.csv")
    assert run.status == 0
    assert "16x16x16 NN auto - - - - - - OUT OF MEMORY" in run.lines
    assert [row["status"] for row in saved()["rows"]] == [*["out of memory"] * 2, "ok", "ok"]


def test_ctrl_c_keeps_the_rows_so_far(command, invented_gpu, monkeypatch):
    replace_product(monkeypatch, 16, raising(KeyboardInterrupt()))
    run = command("bench --sizes 8,16,32 --json out.json")
    assert run.status == 130
    assert "stopped early" in run.out
    assert ([row["m"] for row in saved()["rows"]], saved()["complete"]) == ([8, 8, 8], False)

    assert command("bench --sizes 16 --json out.json").status == 130
    assert len(saved()["rows"]) == 3, "a run with no rows overwrote the file"


def test_a_crash_keeps_the_rows_so_far(command, invented_gpu, monkeypatch):
    replace_product(monkeypatch, 16, raising(RuntimeError("CUDA error")))
    with pytest.raises(RuntimeError, match="CUDA error"):
        command("bench --sizes 8,16 --json out.json")
    assert len(saved()["rows"]) == 3


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(("full", "other"), [("--json", "--csv"), ("--csv", "--json")])
def test_a_full_disk_costs_only_its_own_file(command, invented_gpu, full, other):
    run = command(f"bench --sizes 8 {full} /dev/full {other} kept")
    assert run.status == 2
    assert "could not write /dev/full: No space left on device" in run.err
    assert any(" 3.00x " in line for line in run.lines) and "Wrote kept" in run.lines
    assert "torch-tf32" in Path("kept").read_text()


def test_names_stay_text_in_a_spreadsheet_and_read_back(command, invented_gpu):
    names = ["=1+1", "+x", "-x", "@x", "'plain", "a=b"]
    Path("in.csv").write_text("class,name,m,n,k\n" + "".join(f"=c,{n},2,2,2\n" for n in names))
    assert command("bench --shapes in.csv --no-tf32 --csv out.csv --json out.json").status == 0
    with open("out.csv", newline="") as file:
        rows = list(csv.DictReader(file))[::2]
    assert [row["name"] for row in rows] == ["'=1+1", "'+x", "'-x", "'@x", "'plain", "a=b"]
    assert {row["class"] for row in rows} == {"'=c"}
    assert [row["name"] for row in saved()["rows"][::2]] == names
    assert read_shapes(Path("out.csv"))[::2] == read_shapes(Path("in.csv"))


def test_class_means_are_geometric(command, no_gpu):
    document = json.loads(VERSION_1.read_text())
    row = next(row for row in document["rows"] if row["kernel"] == "auto")
    speedups = [("wide", "a", 2), ("wide", "b", 8), ("deep", "c", 0.5)]
    document["rows"] = [row | {"class": c, "name": n, "speedup": s} for c, n, s in speedups]
    Path("in.json").write_text(json.dumps(document))
    assert command("bench --from in.json").lines[-3:] == [
        "auto wide 2 4.00x 2.00x a",
        "auto deep 1 0.50x 0.50x c",
        "auto all 3 2.00x 0.50x c",
    ]


def test_version_1_opens_and_plots_without_a_gpu(command, no_gpu):
    pytest.importorskip("matplotlib")
    run = command(f"bench --from {VERSION_1} --plot plots --json out.json")
    assert run.status == 0
    assert "H200" in run.lines[0]
    names = {path.stem for path in Path("plots").iterdir() if path.read_bytes()[1:4] == b"PNG"}
    assert names == {"ladder", "size", "error", "roofline", "shapes"}
    assert saved()["rows"] == json.loads(VERSION_1.read_text())["rows"]
    assert read_json(VERSION_1).rows[0].shape == Shape(512, 512, 64, batch=96, layout="NT")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k", "not a file from `bench --json`"),
        ("[]", "not a file from `bench --json`"),
        ('{"format_version": 1}', "lacks 'environment'"),
        ('{"format_version": 2}', "upgrade"),
        ('{"format_version": 1, "op": "sorting"}', "has results for sorting"),
    ],
)
def test_other_json_is_refused(command, content, message):
    Path("in.json").write_text(content)
    run = command("bench --from in.json")
    assert (run.status, message in run.err) == (2, True)


@pytest.mark.parametrize("value", [0, -1, None])
@pytest.mark.parametrize("name", ["speedup", "microseconds", "tflops", "fma_flops"])
def test_a_figure_that_is_not_positive_is_named(command, name, value):
    document = json.loads(VERSION_1.read_text())
    (document["ceilings"] if name in document["ceilings"] else document["rows"][-1])[name] = value
    Path("in.json").write_text(json.dumps(document))
    run = command("bench --from in.json")
    assert run.status == 2 and name in run.err and "must be a positive number" in run.err


def test_commas_still_part_sizes(command, invented_gpu):
    assert command("bench --sizes 32,256,64,128 --no-tf32 --json out.json").status == 0
    assert {row["m"] for row in saved()["rows"]} == {32, 64, 128, 256}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shapes in.csv --csv ./in.csv", "would overwrite the file of --shapes"),
        ("--from in.json --csv in.json", "would overwrite the file of --from"),
        ("--json out --csv out", "would overwrite the file of --json"),
        ("--json missing/out.json", "no folder missing"),
        ("--json .", "that is a folder"),
        ("--plot in.csv", "that is no folder"),
        ("--plot out.png", "takes a folder"),
        ("--from in.json --suite", "takes no shapes"),
        ("--from in.json --attention", "takes no shapes"),
        ("--attention --suite", "takes no other shapes"),
        ("--attention --kernels auto", "no kernels"),
        ("--convolutions --solvers", "takes no other shapes"),
        ("--convolutions --plot plots", "no --plot"),
        ("--solvers --backward", "takes no --backward"),
        ("--solvers lu:8", "'lu:8' is not OP:ORDER"),
        (f"--from {ATTENTION} --plot plots", "holds attention"),
        ("--structured banded", "not one of grouped, symmetric, groups-8"),
        ("--shapes missing.csv", "missing.csv"),
        ("--shape 3x4", "'3x4' is not MxNxK"),
        ("--sizes 0", "not a positive whole number"),
        ("--sizes 4,096", "write 4096"),
        ("--sizes 512,8,192", "write 8192"),
        ("--sizes 16,384", "write 16384"),
        ("--seconds nan", "not a positive number"),
        ("--kernels smem,fast", "'fast' is not one of"),
    ],
)
def test_bad_options_write_nothing(command, invented_gpu, monkeypatch, options, message):
    monkeypatch.setattr(display, "has_package", lambda name: True)
    Path("in.csv").write_text("m,n,k\n1,2,3\n")
    shutil.copy(VERSION_1, "in.json")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    run = command(f"bench {options}")
    assert run.status == 2
    assert message in run.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_missing_extra_is_named(command, invented_gpu, monkeypatch):
    monkeypatch.setattr(display, "has_package", lambda name: False)
    run = command("bench --plot plots")
    assert (run.status, "pip install '.[plot]'" in run.err) == (2, True)


@pytest.mark.gpu
def test_on_the_gpu(command):
    run = command(
        "bench --shape 3x256x384x320:TN --sizes 512 --seconds 0.01 --backward --json out.json"
    )
    assert run.status == 0
    rows = saved()["rows"]
    assert {row["status"] for row in rows} == {"ok"}
    assert all((row["error"] > 1e-5) == (row["kernel"] == "torch-tf32") for row in rows)
    assert saved()["environment"]["driver"][0].isdigit()


def test_a_kernel_that_the_gpu_cannot_run_is_refused(command, invented_gpu):
    invented_gpu.facts = TURING
    run = command("bench --kernels tf32x3")
    assert (run.status, "needs compute capability 8.0" in run.err) == (2, True)
