"""Every candidate gives the same bits, and a trial touches nothing but its scratch."""

import copy
import math

import pytest
import torch

import mpt
from mpt.audit.survey import kernels_of
from mpt.kernels.tables import BLOCK, Span
from tests import scenario
from tests.helpers import BF16, assert_equal, assert_same_bits, parameter, snapshot

pytest.importorskip("triton")

from mpt.kernels import clock as timer
from mpt.kernels import launches
from mpt.kernels.gpu import (
    measure_pass,
    trials,
    tuning,
)
from mpt.kernels.gpu.passes import Setting, Walk
from mpt.kernels.specs import Dtype, NormSpec
from mpt.kernels.tables import CHUNK, Partial
from tests.kernels.tuning.common import (
    GPU,
    RECIPES,
    SGD,
    SHRINK,
    UNITS,
    Clock,
    first_step,
)


@pytest.mark.backends("emulator")
def test_the_first_step_with_tuning_is_exactly_one_update(emulator, monkeypatch):
    clock = Clock(emulator, monkeypatch)
    before = torch.get_rng_state()
    p = first_step()
    assert clock.trials == len(SGD.candidates)
    assert_equal(p, 0.75)
    assert_equal(p.grad, 1.0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
@pytest.mark.backends("emulator")
@pytest.mark.parametrize("name", RECIPES)
def test_tuning_between_two_steps_times_every_pass_and_changes_no_bit(emulator, monkeypatch, name):
    def two_steps(tunes):
        torch.manual_seed(0)
        p = parameter(torch.randn(8, 1030), "cpu", BF16, grad=torch.randn(8, 1030))
        opt = RECIPES[name]([p])
        opt.step()
        if tunes:  # a copy has no plan, so its step tunes beside state that is in use
            tuning._chosen.clear()
            opt = copy.deepcopy(opt)
            opt.param_groups[0]["params"][0].grad = p.grad
        walks = [call.walk for call in kernels_of(opt.step) if call.walk]
        (p,) = opt.param_groups[0]["params"]
        return snapshot(opt) | {"master": opt.master_weights(p), "grad": p.grad}, {w.job.kernel.name for w in walks}

    def time_the_default_and_choose_the_last(job, size, gpu, device, deadline):
        assert trials._time(job, job.candidates[:1], 1, device, deadline).speeds
        timed.add(job.kernel.name)
        return job.candidates[-1]

    timed = set()
    monkeypatch.setattr(timer, "seconds", lambda run, *_, **__: 1.0)  # each trial still runs once, to warm up
    monkeypatch.setattr(timer, "evictor", lambda _: lambda: None)
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "_choose", time_the_default_and_choose_the_last)
        found, _ = two_steps(tunes=True)
    tuning._chosen.clear()
    expected, passes_run = two_steps(tunes=False)
    assert timed == passes_run
    assert_same_bits(found, expected)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("state_dtype", [BF16, torch.int8], ids=str)
def test_every_candidate_gives_the_same_bits(device, backend, request, monkeypatch, state_dtype):
    if backend == "emulator":
        monkeypatch.setattr(request.getfixturevalue("emulator"), "hardware", GPU)
    # With more chunks than some settings have programs, so that those loop.
    sizes = (5, 8192, 8192 + 3000, *[3] * (14 if backend == "emulator" else 2000))
    digests = set()
    for k in range(max(len(SGD.candidates), len(measure_pass(NormSpec(Dtype.BF16)).candidates))):
        monkeypatch.setattr(tuning, "_chosen", {})
        monkeypatch.setattr(tuning, "_choose", lambda job, *_, k=k: job.candidates[k % len(job.candidates)])
        digests.add(scenario.train(device, sizes, [(mpt.AdamW, BF16, {"state_dtype": state_dtype})], measure=True))
        assert set(tuning._chosen.values()) >= {SGD.candidates[k % len(SGD.candidates)]}
    assert len(digests) == 1


@pytest.mark.backends("emulator")
@pytest.mark.parametrize("job", [UNITS, SHRINK], ids=["units", "shrink"])
def test_the_trials_of_a_unit_wise_clip_stay_within_their_scratch_and_do_its_work(emulator, monkeypatch, job):
    Clock(emulator, monkeypatch)
    table, streams = trials._scratch(job, 2, torch.device("cpu"))
    monkeypatch.setattr(trials, "_scratch", lambda *_: (table, streams))
    speeds, _ = trials._time(job, job.candidates[:2], 2, torch.device("cpu"), math.inf)
    assert tuple(speeds) == job.candidates[:2]
    if job is UNITS:
        assert_equal(table.factors[:-1], 0.25)
    else:
        assert (streams[1] < 1).all()


@pytest.mark.backends("emulator")
def test_trials_with_8_bit_moments_stay_within_their_scratch(emulator):
    p = torch.nn.Parameter(torch.ones(3, dtype=BF16))
    p.grad = torch.ones_like(p)
    calls = kernels_of(mpt.Lamb([p], state_dtype=torch.int8).step)
    reduce, update = (call.walk.job for call in calls if call.walk and call.walk.job.headers)
    for job in (reduce, update):
        tables, buffers = trials._scratch(job, 1, torch.device("cpu"))
        Walk(job, tables, Span(0, 1, CHUNK)).bind(job.candidates[0]).run()
        assert tables.reduced.isfinite().all()
        assert (tables.reduced > 0).all()
    assert buffers[1].isfinite().all()
    assert (buffers[1] != 1).all()


@pytest.mark.backends("emulator", "cuda")
def test_units_have_the_same_bits_for_every_candidate_and_alignment(device, backend, request, monkeypatch):
    if backend == "emulator":
        monkeypatch.setattr(request.getfixturevalue("emulator"), "hardware", GPU)
    shapes = ((9, 8), (5, 68), (5, 147), (3, 600), (2, 2500), (1, 8200))  # every tile shape, and a unit in pieces
    found = []

    def shifted(seed, by):
        tensors = [scenario.values(rows * length, seed, BF16, device) for rows, length in shapes]
        return [torch.cat([t[:by], t])[by:].view(shape) for t, shape in zip(tensors, shapes, strict=True)]

    def measure_only(launch):
        if launch.stage == launches.HOST:
            launch.run()
        elif launch.stage == "measure":
            walk = launch.kernel[0].walk
            walk.bind(setting).run()
            sums = (walk.tables.partials[:, Partial.RAW], walk.tables.pieces, walk.tables.factors[: -BLOCK - 1])
            found.append(b"".join(each.cpu().numpy().tobytes() for each in sums))

    monkeypatch.setenv("MPT_AUTOTUNE", "0")
    default = UNITS.candidates[0]
    runs = [
        *((each, 0, 0) for each in UNITS.candidates),
        (default, 1, 0),
        (default, 0, 1),
        (Setting(1024, 4, False), 0, 0),
    ]
    for setting, grad_shift, weight_shift in runs:  # noqa: B007
        with launches.observed(measure_only):
            mpt.clip_adaptive_(shifted(1, grad_shift), shifted(2, weight_shift))
    assert (len(found), len(set(found))) == (len(runs), 1)
