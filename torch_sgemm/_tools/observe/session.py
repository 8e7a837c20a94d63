"""What `run` does in each process that imports torch."""

import contextlib
import json
import multiprocessing.util
import os
import threading
from pathlib import Path
from typing import Any

import torch

from torch_sgemm import __version__, enable
from torch_sgemm._torch_private import when_cuda_starts

from .profiler import Profiler

_SECONDS_BETWEEN_SAVES = 0.1


class Session:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        # As a block that never ends, it also verifies under the script's own enable().
        self._counts = enable(settings["kernel"], verify=settings["verify"]).__enter__()
        self._profiler = Profiler(on_gpu=True) if settings["profile"] else None
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)
        self._finish_with_worker()
        multiprocessing.util.register_after_fork(self, Session._finish_with_worker)
        when_cuda_starts(self._begin_watching)

    def _begin_process(self) -> None:
        self._is_worker = os.getpid() != self._settings["pid"]
        self._gpu: str | None = None
        self._saving, self._has_ended = threading.Lock(), threading.Event()
        self._saved = self._report()  # a forked child has its parent's

    def _finish_with_worker(self) -> None:
        """A forked worker of multiprocessing runs these, and no `atexit` handlers."""
        if self._is_worker:
            multiprocessing.util.Finalize(None, self.finish, exitpriority=-100)

    def _begin_watching(self) -> None:
        self._gpu = torch.cuda.get_device_name()
        if self._profiler:
            self._profiler.start()
        if self._is_worker:
            threading.Thread(target=self._keep_saving, daemon=True).start()

    def _keep_saving(self) -> None:
        """A pool kills its workers when it is done with them."""
        while not self._has_ended.wait(_SECONDS_BETWEEN_SAVES):
            self._save()

    def _save(self) -> None:
        with self._saving, contextlib.suppress(OSError):
            if (report := self._report()) == self._saved:
                return
            path = Path(self._settings["folder"], f"{os.getpid():08}.part")
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.write_text(json.dumps(self._with_text(report)))
            path.rename(path.with_suffix(".json"))
            self._saved = report

    def finish(self) -> dict[str, Any]:
        self._has_ended.set()
        if self._profiler:
            self._profiler.stop()
        if self._is_worker:
            self._save()
        return self._with_text(self._report())

    def _report(self) -> dict[str, Any]:
        calls = sorted(self._counts._counts().items())
        verifier, profiler = self._counts._verifier, self._profiler
        return {
            "calls": [
                {"op": op, "left_because": why or None, "count": n} for (op, why), n in calls
            ],
            "verify": verifier and verifier.records(),
            "profile": profiler and profiler.profile.records(),
        }

    def _with_text(self, report: dict[str, Any]) -> dict[str, Any]:
        rank, gpu = os.environ.get("RANK"), self._gpu
        title = [gpu or "no GPU was used", rank and f"rank {rank}"]
        title.append(f"worker {os.getpid()}" * self._is_worker)
        parts = [f"torch-sgemm: {', '.join(filter(None, title))}", self._counts.report()]
        if self._profiler and gpu:
            parts.append(str(self._profiler.profile))
        elif gpu and not self._is_worker:
            parts.append("To see where the time goes, add --profile.")
        return {
            "pid": os.getpid(),
            "rank": int(rank) if rank and rank.isdigit() else None,
            "environment": {"gpu": gpu, "torch": torch.__version__, "torch_sgemm": __version__},
            **report,
            "text": "".join(f"\n{part}\n" for part in parts),
        }
