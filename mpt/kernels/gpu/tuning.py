"""Chooses each pass's launch setting: from memory, else from disk, else by timing the candidates."""

import contextlib
import hashlib
import json
import math
import os
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from mpt.kernels.gpu import trials
from mpt.kernels.gpu.jit import INTERPRETED, on_device
from mpt.kernels.gpu.passes import Hardware, Pass, Setting, hardware
from mpt.kernels.layout import Span, Table

# No candidate is started after this many seconds of one step. With the compilations that the step needs
# anyway, that keeps a first step near 10 s. A search that was cut short is not saved, and resumes quickly
# in the next process, since Triton keeps what it compiled.
_BUDGET_SECONDS = 4.0

# Each size class with its scratch size. Sizes count in L2 caches: a span that moves less than half of one is
# bound by its launch, and is not tuned.
SCRATCH_IN_L2 = {"medium": 4, "large": 16}


def size_class(job: Pass, span: Span, gpu: Hardware | None) -> str:
    moved = job.bytes_moved * span.elements
    if gpu is None or 2 * moved < gpu.l2_bytes or not gpu.l2_bytes:
        return "small"
    return "large" if moved >= SCRATCH_IN_L2["large"] * gpu.l2_bytes else "medium"


class Search(NamedTuple):
    kernel: str
    size: str
    speeds: dict[Setting, float]  # GB/s
    best: Setting
    saved: Path | None


def _path(job: Pass, size: str, gpu: Hardware) -> Path:
    key = (gpu, triton.__version__, job.kernel.jit.cache_key, job.candidates)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mpt"
    return folder / f"{job.kernel.name}-{size}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


def _recall(job: Pass, path: Path) -> Setting | None:
    try:
        # One of our own candidates, so that nothing in the file reaches a kernel.
        return job.candidates[job.candidates.index(Setting(**json.loads(path.read_bytes())))]
    except (OSError, ValueError, TypeError):
        return None


def _save(setting: Setting, path: Path) -> Path | None:
    """By renaming, so that other processes find the whole file or none."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_text(json.dumps(setting._asdict()))
            draft.replace(path)
    except OSError:
        return None
    return path


def _search(job: Pass, size: str, gpu: Hardware, device: torch.device, deadline: float) -> Search:
    speeds = trials.run(job, gpu, SCRATCH_IN_L2[size] * gpu.l2_bytes, device, deadline)
    best = max(speeds, key=speeds.__getitem__, default=job.candidates[0])
    saved = _save(best, _path(job, size, gpu)) if len(speeds) == len(job.candidates) else None
    return Search(job.kernel.name, size, speeds, best, saved)


_chosen: dict[tuple[str, str, torch.device], Setting] = {}
_searching = threading.Lock()  # two searches at once would time each other
_searches: list[Search] | None = None


@contextlib.contextmanager
def searching_afresh() -> Iterator[list[Search]]:
    """Within this block each pass that is used is searched in every size class, without a deadline."""
    global _searches
    _chosen.clear()
    _searches = []
    try:
        yield _searches
    finally:
        _searches = None


def _choose(job: Pass, size: str, gpu: Hardware | None, device: torch.device, deadline: float) -> Setting:
    if gpu and _searches is not None and all(search.kernel != job.kernel.name for search in _searches):
        _searches.extend(_search(job, each, gpu, device, math.inf) for each in SCRATCH_IN_L2)
    if gpu is None or size == "small" or os.environ.get("MPT_AUTOTUNE") == "0":
        return job.candidates[0]
    return _recall(job, _path(job, size, gpu)) or _search(job, size, gpu, device, deadline).best


def prepare(table: Table, jobs: Iterable[tuple[Pass, Span]], capturing: bool) -> None:
    """Chooses a setting for each pass and compiles it, unless that has been done."""
    device = table.rows.device
    gpu, deadline = hardware(device), time.monotonic() + _BUDGET_SECONDS
    for job, span in jobs:
        size = size_class(job, span, gpu)
        if (job.kernel.name, size, device) in _chosen:
            continue
        if capturing:
            raise RuntimeError(
                f"mpt cannot tune its {job.kernel.name} kernel while a CUDA graph is captured; "
                "make the same call once eagerly first"
            )
        with _searching, on_device(device):
            setting = _choose(job, size, gpu, device, deadline)
            if not INTERPRETED:
                job.kernel.compiled(job.arguments(table, span, setting)[1], setting.warps)
        _chosen[job.kernel.name, size, device] = setting


def launch(job: Pass, table: Table, span: Span) -> None:
    device = table.rows.device
    key = (job.kernel.name, size_class(job, span, hardware(device)), device)
    job.launch(table, span, _chosen.get(key, job.candidates[0]))
