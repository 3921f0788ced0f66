"""A toy GPU, passes to tune on it, and a clock that the tests control."""

import pytest
import torch

import mpt
from tests.helpers import parameter
from tests.kernels.compiled import rule_of

triton = pytest.importorskip("triton")

from mpt.kernels import clock as timer  # noqa: E402
from mpt.kernels import rules  # noqa: E402
from mpt.kernels.gpu import (  # noqa: E402
    jit,
    measure_pass,
    trials,
    tuning,
    update_pass,
)
from mpt.kernels.gpu.passes import Hardware, Walk  # noqa: E402
from mpt.kernels.specs import Dtype, Norm, NormSpec, UpdateSpec  # noqa: E402

GPU = Hardware("Toy GPU", multiprocessors=1, cache_bytes=1 << 16)
SGD = update_pass(UpdateSpec(rule_of(mpt.SGD), Dtype.FP32, Dtype.FP32))
UNITS = measure_pass(NormSpec(Dtype.BF16, Norm.UNITS, reference=Dtype.BF16))
SHRINK = update_pass(UpdateSpec(rules.SHRINK, Dtype.BF16, Dtype.BF16, units=True))
IDLE = jit.BoundKernel("idle", None, lambda: None)
TOO_LARGE = triton.OutOfResources(2, 1, "threads")
CUDA = torch.device("cuda", 0)
MEDIUM, LARGE = 10_000, 200_000  # elements, for the update above on that GPU
RECIPES = {  # whose passes walk an average, a scratch buffer, or widened gradients
    "average": lambda params: mpt.AdamW(params, ema_decay=0.9),
    "muon": lambda params: mpt.Muon(params, ema_decay=0.9),
    "master-optimizer": lambda params: mpt.MasterOptimizer(torch.optim.SGD, params, lr=0.1, momentum=0.9),
}


class Clock:
    """Finds the settings in `fast` twice as fast as the others. Those in `failing` raise their error."""

    def __init__(self, driver, monkeypatch):
        self.fast, self.failing, self.slowdown = {SGD.candidates[-1]: 0.5}, {}, 1.0
        self.tried, self.timed, self.timing = [], [], False
        self.real_bind = Walk.bind
        monkeypatch.setattr(driver, "hardware", GPU)
        monkeypatch.setattr(driver, "free_bytes", 1 << 30)
        monkeypatch.setattr(timer, "seconds", self.seconds)
        monkeypatch.setattr(Walk, "bind", lambda *arguments: self.bind(*arguments))

    @property
    def trials(self):
        return len(self.timed) / len(timer.rounds(trials.ROUNDS))

    def bind(self, walk, setting):
        if setting in self.failing:
            raise self.failing[setting]
        call = self.real_bind(walk, setting)

        def run():
            if self.timing:  # only noted: each setting has run once before, and the emulator is slow
                self.timed.append(setting)
            else:
                self.tried.append(setting)
                call.run()

        return call._replace(run=run)

    def seconds(self, run, device, **_):
        self.timing = True
        run()
        self.timing = False
        return 1e-3 * self.slowdown * self.fast.get(self.timed[-1], 1.0)


def first_step(size=MEDIUM):
    """As in a new process: only the disk remembers. Returns the parameter."""
    tuning._chosen.clear()
    p = parameter(torch.ones(size), "cpu", grad=1.0)
    mpt.SGD([p], lr=0.25, skip_nonfinite=False).step()
    return p
