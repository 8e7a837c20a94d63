"""`torch-sgemm run`, beside plain python."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.tooling.small_ops import saved
from torch_sgemm._tools import plans
from torch_sgemm._tools.cli.main import main

ROOT = Path(__file__).parents[2]
NO_TORCH = "\ntorch-sgemm: the script did not import torch.\n"
# multiply() is one product on a stand-in, whose kernel is wrong if `fault` is.
HELPER = f"""
import sys
sys.path.append({str(ROOT)!r})

def multiply(fault=0):
    import torch
    from tests.support.backend import StandIn
    from tests.support.stand_in import memory, products

    def kernel(launch):
        products.multiply(launch)
        memory.matrices_at(launch.problem.d, 1, 1, 1)[...] += fault

    with StandIn(kernels={{"product": kernel}}):
        torch.ones(3, 4) @ torch.ones(4, 5)
"""


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))


def outcome(command, **options):
    done = subprocess.run(command, input="typed", capture_output=True, text=True, **options)
    return SimpleNamespace(status=done.returncode, out=done.stdout, err=done.stderr)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """What the command would become, without a launcher that has to import torch again."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "orig_argv", [])
    write("helper.py", HELPER)

    def run(*words):
        found = []
        monkeypatch.setattr(os, "execve", lambda _, argv, env: found.append(outcome(argv, env=env)))
        main(["run", *words])
        return found[0]

    return run


SHOW = "print(__name__, __file__, __package__, sys.argv, sys.path, input(), sorted(globals()))"


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "sys.exit(3)",
        "sys.exit('words')",
        "(lambda: 1 / 0)()",
        "(",
        "os.kill(os.getpid(), signal.SIGINT)",
        "sys.stdout.close(); sys.stderr = None",
    ],
)
@pytest.mark.parametrize("start", [["folder/script.py"], ["-m", "folder.script"]])
def test_it_behaves_as_python_and_then_reports(run, start, ending):
    write("folder/script.py", f"import os, signal, sys\n{SHOW}\n{ending}")
    words = [*start, "--verify", "-m", "a b", "--", "-h", "--ver"]
    expected = outcome([sys.executable, *words])
    expected.err += NO_TORCH
    assert run("--kernel", "ieee", *words) == expected


def test_a_signal_that_kills_python_kills_it(run):
    write("script.py", "import os; os.kill(os.getpid(), 15)")
    assert run("--", "script.py").status == -signal.SIGTERM


def test_the_users_own_sitecustomize_still_runs(run, monkeypatch):
    write("own/sitecustomize.py", "WORD = 'own'")
    write("script.py", "import sitecustomize; print(sitecustomize.WORD)")
    monkeypatch.setenv("PYTHONPATH", "own")
    assert run("script.py").out == "own\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.py", "there is no file 'absent.py'"),
        ("run", "needs a script"),
        ("run -m", "needs a script"),
        ("run --kernel fast .", "invalid choice: 'fast'"),
        ("run --json absent/out.json .", "absent/out.json"),
    ],
)
def test_bad_input(command, monkeypatch, line, message):
    monkeypatch.delattr(os, "execve")
    done = command(line)
    assert (done.status, done.out, message in done.err) == (2, "", True)


def test_each_rank_has_its_own_file(run, monkeypatch):
    write("script.py", "import os; os.chdir('/')")
    monkeypatch.setenv("RANK", "3")
    run("--json", "out.json", "script.py")
    assert saved("out.rank3.json")["processes"] == [] and not Path("out.json").exists()


@pytest.mark.slow
def test_a_script_and_its_forked_workers_are_reported_after_an_exception(run):
    write(
        "script.py",
        """
        import multiprocessing, sys
        from helper import multiply

        assert "torch" not in sys.modules and sys.stdout.write_through
        import torch

        assert not torch.cuda.is_initialized()
        import torch_sgemm

        assert torch_sgemm._switch.current_kernel() == "ieee"
        for work in (multiply, int):
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start(), worker.join()
            multiply()
        raise KeyError("the end")
        """,
    )
    words = "-u -m torch_sgemm run --kernel ieee --profile --verify --json out.json script.py"
    done = outcome([sys.executable, *words.split()], env=os.environ | {"PYTHONPATH": str(ROOT)})
    traceback, own, worker = done.err.split("\ntorch-sgemm: ")
    assert (done.status, done.out) == (1, "") and traceback.endswith("KeyError: 'the end'\n")
    assert "mm: 2 taken" in own and "mm: 1 taken" in worker and "worker" in worker
    stored = saved()
    assert (stored["format_version"], stored["command"]) == (1, ["script.py"])
    assert [x["calls"] for x in stored["processes"]] == [
        [{"op": "mm", "left_because": None, "count": count}] for count in (2, 1)
    ]
    assert all(x["verify"][0]["checked"] and not x["profile"] for x in stored["processes"])


@pytest.mark.slow
def test_a_breach_in_a_spawned_worker_fails_a_script_that_has_no_torch_itself(run):
    write(
        "script.py",
        """
        import multiprocessing
        from helper import multiply

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=multiply, args=[1]).start()
            print("started")
        """,
    )
    done = run("--verify", "script.py")
    assert (done.status, done.out) == (1, "started\n") and "Traceback" not in done.err
    assert f"BREACH: mm of self (3, 4), mat2 (4, 5) at {Path.cwd()}/helper.py:15" in done.err


@pytest.mark.slow
def test_a_breach_is_seen_under_the_scripts_own_enable_and_keeps_its_status(run):
    write(
        "script.py", "import helper, torch_sgemm; torch_sgemm.enable(); helper.multiply(1); exit(3)"
    )
    done = run("--verify", "script.py")
    assert (done.status, "1 WRONG" in done.err) == (3, True)


@pytest.mark.gpu
def test_the_example_is_taken_checked_and_profiled(run):
    if why := plans.obstacles(under_enable=True)["products"]:
        pytest.skip(why)
    done = run(
        "--profile", "--verify", "--json", "out.json", f"{ROOT}/examples/plain_torch.py", "3"
    )
    assert done.status == 0 and done.out.startswith("loss"), done.err
    (process,) = saved()["processes"]
    assert {"mm", "addmm"} <= {x["op"] for x in process["verify"] if x["checked"]}
    assert {("ours", "mm"), ("not replaced", "layer_norm")} <= {
        (x["kind"], x["op"]) for x in process["profile"]
    }


@pytest.mark.gpu
def test_a_worker_that_its_pool_kills_is_reported(run):
    write(
        "script.py",
        """
        import multiprocessing, time, torch

        def work():
            return float(torch.ones(4096, 4096, device="cuda").matrix_power(2).max())

        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(work), pool.apply(time.sleep, [0.5])
        """,
    )
    done = run("--kernel", "ieee", "script.py")
    assert done.status == 0 and "mm: 1 taken" in done.err.split("worker")[1]
