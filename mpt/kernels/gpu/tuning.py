"""Chooses each pass's launch setting: from memory, else from disk, else by timing the candidates."""

import contextlib
import hashlib
import json
import math
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from mpt.kernels.gpu import trials
from mpt.kernels.gpu.jit import BoundKernel, Kernel, on_device
from mpt.kernels.gpu.passes import Hardware, Pass, Setting, Walk, hardware

# After this many seconds of one step no search begins, and one that has something to compare compiles no more.
# With the compilations that the step needs anyway, that keeps a first step near 10 s.
_BUDGET_SECONDS = 4.0

# A sign test. A candidate that is no faster than the default wins 14 of 16 rounds with a chance of 0.2%, whatever
# the distribution of the noise. So the best of seven such candidates passes in at most 1.5% of all searches.
_ROUNDS_TO_WIN = trials.ROUNDS - 2
_LEAST_GAIN = 1.01  # a smaller one on scratch buffers says little about a model's tensors

# Each size class with its scratch size, in multiples of the GPU's last cache level. A span that moves less than
# half of that cache is short, and is not tuned.
SCRATCH_IN_CACHES = {"medium": 4, "large": 16}


def size_class(walk: Walk, gpu: Hardware | None) -> str:
    moved = walk.bytes_moved
    if gpu is None or 2 * moved < gpu.cache_bytes or not gpu.cache_bytes:
        return "small"
    return "large" if moved >= SCRATCH_IN_CACHES["large"] * gpu.cache_bytes else "medium"


class Score(NamedTuple):
    """A candidate's speed relative to the default's in the same rounds, which is comparable across processes."""

    gain: float  # the median ratio of their speeds
    wins: int  # rounds in which the candidate was faster


Scores = dict[Setting, Score]
_CANNOT_RUN = Score(0.0, 0)


def _score(speeds: list[float], default: list[float]) -> Score:
    ratios = [ours / theirs for ours, theirs in zip(speeds, default, strict=True)]
    return Score(statistics.median(ratios), sum(ratio > 1 for ratio in ratios))


def _default(job: Pass, scores: Scores) -> Setting:
    """The first candidate that is not known to fail. If all do, the first, so that its launch shows the error."""
    return next((each for each in job.candidates if scores.get(each) != _CANNOT_RUN), job.candidates[0])


def _best(job: Pass, scores: Scores) -> Setting:
    winners = [each for each, score in scores.items() if score.wins >= _ROUNDS_TO_WIN and score.gain >= _LEAST_GAIN]
    return max(winners, key=scores.__getitem__, default=_default(job, scores))


class Search(NamedTuple):
    kernel: str
    size: str
    speeds: dict[Setting, float]  # median GB/s of those that this search timed
    best: Setting
    saved: Path | None
    dropped: dict[Setting, trials.Failure]


def _path(job: Pass, size: str, gpu: Hardware) -> Path:
    key = (gpu, triton.__version__, job.kernel.jit.cache_key, job.candidates)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mpt"
    return folder / f"{size}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


def _load_scores(job: Pass, path: Path) -> Scores:
    """A file is a list of `[setting, gain, wins]`. One that is anything else counts as empty."""
    ours = {each: each for each in job.candidates}  # so that nothing in the file reaches a kernel
    try:
        entries = json.loads(path.read_bytes())
        return {ours[Setting(*setting)]: Score(float(gain), int(wins)) for setting, gain, wins in entries}
    except (OSError, ValueError, TypeError, KeyError, OverflowError):
        return {}


def _save(job: Pass, scores: Scores, path: Path) -> Path | None:
    """Merges with what other processes have saved meanwhile, and replaces the file atomically."""
    entries = [(setting, *score) for setting, score in (_load_scores(job, path) | scores).items()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_text(json.dumps(entries))
            draft.replace(path)
    except OSError:
        return None
    return path


def _search(job: Pass, size: str, gpu: Hardware, device: torch.device, deadline: float, known: Scores) -> Search:
    """Times the candidates that have no score yet, and the default beside them."""
    default = _default(job, known)
    settings = [default, *(each for each in job.candidates if each not in known and each != default)]
    speeds, dropped = trials.run(job, settings, gpu, SCRATCH_IN_CACHES[size] * gpu.cache_bytes, device, deadline)
    if not speeds:
        return Search(job.kernel.name, size, {}, _best(job, known), None, dropped)
    reference = next(iter(speeds.values()))  # the default's, or those of the first setting that can run
    scores = known | dict.fromkeys(dropped, _CANNOT_RUN) | {each: _score(speeds[each], reference) for each in speeds}
    medians = {each: statistics.median(speeds[each]) for each in speeds}
    lasting = {each: score for each, score in scores.items() if each not in dropped or dropped[each].lasting}
    # If the default had a temporary fault, these scores are against another setting and compare with no later ones.
    saved = _save(job, lasting, _path(job, size, gpu)) if _default(job, lasting) not in dropped else None
    return Search(job.kernel.name, size, medians, _best(job, scores), saved, dropped)


_chosen: dict[tuple[Kernel, str, torch.device], Setting] = {}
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
        _searches.extend(_search(job, each, gpu, device, math.inf, {}) for each in SCRATCH_IN_CACHES)
    if gpu is None or size == "small" or os.environ.get("MPT_AUTOTUNE") == "0":
        return job.candidates[0]
    known = _load_scores(job, _path(job, size, gpu))
    if len(known) == len(job.candidates):
        return _best(job, known)
    return _search(job, size, gpu, device, deadline, known).best


def _key(walk: Walk) -> tuple[Kernel, str, torch.device]:
    return walk.job.kernel, size_class(walk, hardware(walk.device)), walk.device


def choose_settings(walks: Iterable[Walk], capturing: bool) -> None:
    """Chooses a launch setting for each walk that has none yet. The largest walks get the search time first."""
    deadline = time.monotonic() + _BUDGET_SECONDS
    for walk in sorted(walks, key=lambda walk: -walk.bytes_moved):
        kernel, size, device = key = _key(walk)
        if key in _chosen:
            continue
        if capturing:
            raise RuntimeError(
                f"mpt cannot tune its {kernel.name} kernel while a CUDA graph is captured; "
                "make the same call once eagerly first"
            )
        with _searching, on_device(device):
            _chosen[key] = _choose(walk.job, size, hardware(device), device, deadline)


def bind(walk: Walk) -> BoundKernel:
    """Binds the walk's kernel with its tuned setting, or else with the default."""
    return walk.bind(_chosen.get(_key(walk), walk.job.candidates[0]))
