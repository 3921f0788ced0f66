"""`mpt audit`: its readings of the real kernels, and that planted faults change them."""

import dataclasses
import functools
import inspect
import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import mpt
from mpt import cli
from mpt.audit import limits, scenarios
from mpt.cli import audit as command
from mpt.kernels import rules
from mpt.kernels.specs import DTYPES, Dtype, Master, Norm, NormSpec, Rule, UpdateSpec
from tests.kernels.compiled import rule_of

standin = pytest.importorskip("mpt.kernels.gpu.standin")

from mpt.audit import paths, sass, survey  # noqa: E402
from mpt.kernels.gpu import contraction, jit, measure_pass, unmasked  # noqa: E402
from mpt.kernels.gpu.update import update_pass  # noqa: E402

UPDATE = "update_adam_bf16_bf16_split"
SGD = UpdateSpec(rule_of(mpt.SGD), Dtype.FP32, Dtype.FP32)


KEPT = []  # a compiled kernel that is collected calls the driver, and outside the stand-in there may be none


def compile_updates_afresh(monkeypatch):
    """A planted fault must neither meet a kernel that was built before it, nor outlive its test."""
    KEPT.append(functools.cache(update_pass.__wrapped__))
    for module in ("mpt.kernels.gpu", "mpt.kernels.gpu.update"):
        monkeypatch.setattr(sys.modules[module], "update_pass", KEPT[-1])


def audit(tmp_path, *arguments):
    status = cli.main(["audit", *arguments, "--json", str(tmp_path / "audit.json")])
    return status, (tmp_path / "audit.json").read_text()


def test_the_default_step_keeps_every_limit_and_reads_the_same_twice(tmp_path, capsys):
    arguments = ("--target", "sm_90", "--scenario", "adamw-bf16")
    status, text = audit(tmp_path, *arguments)
    document = json.loads(text)
    assert (status, document["format"], document["version"], document["broken"]) == (0, "mpt-audit", 1, [])
    assert document["versions"]["triton"] == standin.triton.__version__
    target = document["targets"]["sm_90"]
    assert target["launches"] == {"adamw-bf16": ["measure_bf16", "decide_adam", UPDATE]}
    update, measure = (target["kernels"][name]["paths"] for name in (UPDATE, "measure_bf16"))
    widths = {kind: (path["fp32_bits"], path["half_bits"], path["misaligned_bits"]) for kind, path in update.items()}
    assert widths == {"aligned": (128, 64, None), "misaligned": (128, 64, 16)}
    # Widening, squaring and adding take three; a lower count would have missed the arithmetic.
    assert all(path["instructions_per_element"] > 4 for path in measure.values())
    assert UPDATE in capsys.readouterr().out
    assert audit(tmp_path, *arguments) == (0, text)


@pytest.mark.thorough
def test_amd_code_is_read_too():
    kernels = survey.survey("gfx942", {"step": scenarios.step(mpt.SGD, torch.float32)}).kernels
    for name, misaligned_state in (("measure_fp32", None), (f"update_{SGD.name}", 128)):
        assert kernels[name].registers > 0
        assert [path.fp32_bits for path in kernels[name].paths.values()] == [128, misaligned_state]


def test_a_lost_alignment_hint_narrows_the_readings_and_fails_the_command(tmp_path, monkeypatch, capsys):
    compile_updates_afresh(monkeypatch)
    monkeypatch.setattr(sys.modules["mpt.kernels.gpu.update"], "VECTOR", 1)
    status, text = audit(tmp_path, "--target", "sm_90", "--scenario", "adamw-bf16-unchecked")
    path = json.loads(text)["targets"]["sm_90"]["kernels"][UPDATE]["paths"]["aligned"]
    assert (status, path["fp32_bits"], path["half_bits"]) == (1, 32, 16)
    assert f"{UPDATE}: the aligned path moves fp32 values 32 bits at a time" in capsys.readouterr().err


@pytest.mark.thorough
def test_a_forced_spill_is_found(monkeypatch):
    unchecked = {"step": scenarios.SCENARIOS["adamw-bf16-unchecked"]}
    survey.survey("sm_90", unchecked)  # decide keeps this compilation
    compile_updates_afresh(monkeypatch)
    monkeypatch.setattr(sys.modules["mpt.kernels.gpu.update"], "REGISTERS", 24)
    faults = limits.broken({"sm_90": survey.survey("sm_90", unchecked)})
    assert any(fault.startswith(f"{UPDATE}: spills") for fault in faults)


LEAN = ("--scenario", "adamw-bf16-no-master")


@pytest.mark.thorough
def test_nothing_is_fused_on_blackwell(tmp_path, capsys):
    assert audit(tmp_path, "--target", "sm_100", "sm_120", *LEAN)[0] == 0
    assert "No multiply and add are fused on sm_100, sm_120" in capsys.readouterr().out


@pytest.mark.thorough
def test_a_fused_multiply_add_fails_the_command(tmp_path, monkeypatch, capsys):
    unchecked = ("--target", "sm_80", "--scenario", "adamw-bf16-unchecked")
    survey.survey("sm_80", {"step": scenarios.SCENARIOS[unchecked[-1]]})  # decide keeps this compilation
    compile_updates_afresh(monkeypatch)
    monkeypatch.setitem(jit._OPTIONS, "enable_fp_fusion", True)
    assert audit(tmp_path, *unchecked)[0] == 1
    assert re.search(rf"{UPDATE}: has \d+ fused multiply-adds on sm_80", capsys.readouterr().err)


@pytest.mark.skipif(not standin.triton.__version__.startswith("3.6."), reason="later releases bring a sound ptxas")
def test_the_old_ptxas_would_fuse_paired_multiplies(tmp_path, monkeypatch, capsys):
    compile_updates_afresh(monkeypatch)
    monkeypatch.setattr(contraction, "_FIRST_SOUND_PTXAS", (0, 0))
    assert audit(tmp_path, "--target", "sm_100", "--scenario", "adamw-bf16-unchecked")[0] == 1
    assert re.search(rf"{UPDATE}: has \d+ fused multiply-adds on sm_100", capsys.readouterr().err)


def test_a_setting_of_tritons_that_prevents_the_remedy_is_named(monkeypatch):
    monkeypatch.setattr(contraction, "_FIRST_SOUND_PTXAS", (99, 0))
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "1")
    binary = SimpleNamespace(metadata=SimpleNamespace(target=standin.TARGETS["sm_100"]))
    with pytest.warns(UserWarning, match="TRITON_STORE_BINARY_ONLY; unset"):
        assert contraction.unpaired_ptx_file(binary) is None


@pytest.mark.thorough
def test_a_rule_with_many_moments_and_sums_does_not_spill():
    class Large(mpt.Optimizer):
        moments = tuple("abcdef")

        @staticmethod
        def rule(w, g, state, hp, step):
            for k, name in enumerate("abcdef"):
                setattr(state, name, moment := getattr(state, name).lerp(g, 0.5**k / step))
                w = w - moment / moment.norm()
            return w

    reading = survey.survey("sm_90", {"step": scenarios.step(Large, torch.bfloat16)})
    assert not [name for name, kernel in reading.kernels.items() if kernel.spill_bytes]
    assert reading.kernels["reduce_0_large_bf16_bf16_split"].registers > 128


OTHER_TARGETS = {f"sm_{arch}": standin.GPUTarget("cuda", arch, 32) for arch in (70, 75, 86, 89)}


@pytest.mark.parametrize(("target", "cap"), [("sm_70", None), ("sm_75", 80), ("sm_86", 80), ("sm_89", 80)])
@pytest.mark.thorough
def test_the_clamped_update_spills_on_no_other_nvidia_gpu(target, cap, monkeypatch):
    monkeypatch.setattr(standin, "TARGETS", standin.TARGETS | OTHER_TARGETS)
    with standin.standing_in(driver := standin.StandInDriver(target)):
        scenarios.step(mpt.AdamW, torch.bfloat16, clip_value=1.0, skip_nonfinite=False)()
    kernel = driver.launches[-1].kernel
    assert kernel.name == f"mpt_{UPDATE}_clamped"
    assert (sass.resources(kernel)[1], kernel.metadata.maxnreg) == (0, cap)


def read_sass(*lines):
    source, first = inspect.getsourcelines(unmasked.load_aligned)
    place, sources = '//## File ".nv_debug_ptx_txt", line 1', [sass.Source(unmasked.__file__, first + len(source) - 1)]
    text = [line if line.endswith(":") else f" /*0000*/ {line} ;" for line in lines]
    return paths.read(sass.parse("\n".join([place, *text]), sources), update_pass(SGD))["aligned"]


FIRST, SECOND, USE, STORE = "LDG.E.128 R4, [R0]", "LDG.E.128 R8, [R2]", "FMUL R12, R7, R1", "STG.E.128 [R2], R8"


def test_a_load_behind_the_first_use_of_another_is_late():
    assert read_sass(FIRST, "FMUL R12, R1, R1", SECOND, USE, STORE, "EXIT").late_loads == 0
    assert read_sass(FIRST, USE, SECOND, STORE, "EXIT").late_loads == 1
    assert read_sass(*(FIRST, SECOND, USE, STORE) * 2, "EXIT").late_loads == 0


def test_instructions_are_counted_for_one_turn_of_the_loop_without_slow_paths():
    slow = ("@P0 BRA `(fast)", "CALL.REL `(slow)", "BRA `(done)", "fast:", USE, USE, USE, "done:")
    path = read_sass("MOV R0, R1", "loop:", FIRST, SECOND, *slow, STORE, "@P1 BRA `(loop)", "EXIT")
    assert path.instructions_per_element == 8 / 4


@pytest.mark.parametrize(
    ("job", "of_kernel", "of_path", "fault"),
    [
        (update_pass(SGD), {"registers": 81}, {}, "81 registers"),
        (update_pass(SGD), {"shared_bytes": 4}, {}, "shared memory"),
        (update_pass(SGD), {"paths": {}}, {}, "no aligned path"),
        (update_pass(SGD), {}, {"half_bits": 32}, "misaligned path moves 16-bit values"),
        (update_pass(SGD), {}, {"byte_bits": 16}, "misaligned path moves 8-bit values"),
        (update_pass(SGD), {}, {"late_loads": 1, "byte_bits": None}, "1 of its loads"),
        (measure_pass(NormSpec(Dtype.BF16)), {}, {"instructions_per_element": 20.5}, "20.5 instructions"),
    ],
)
def test_each_limit_holds_at_its_edge_and_breaks_past_it(job, of_kernel, of_path, fault):
    path = limits.BlockPath(128, 64, 16, 20.0, 0, 32)
    kernel = limits.KernelReading(4, 80, 0, 0, {"aligned": path, "misaligned": path}, limits=job.traits.limits)
    assert not list(limits.kernel_faults(kernel))
    changes = {"paths": {"aligned": path, "misaligned": dataclasses.replace(path, **of_path)}} | of_kernel
    assert fault in next(limits.kernel_faults(dataclasses.replace(kernel, **changes)))


@pytest.mark.parametrize(
    ("spec", "most"),
    [(NormSpec(Dtype.BF16, Norm.UNITS, reference=Dtype.BF16), 40), (NormSpec(Dtype.BF16, Norm.POWERS), 75)],
)
def test_a_second_stream_and_a_general_order_have_their_own_instruction_limits(spec, most):
    for instructions, faults in ((most, 0), (most + 0.5, 2)):
        both = dict.fromkeys(("aligned", "misaligned"), limits.BlockPath(128, 64, 16, instructions, 0))
        kernel = limits.KernelReading(4, 80, 0, 0, both, limits=measure_pass(spec).traits.limits)
        assert len(list(limits.kernel_faults(kernel))) == faults


@pytest.mark.thorough
def test_second_readings_tile_shapes_and_kernels_that_only_write_are_read():
    names = ("norm-3-bf16", "clip-adaptive-bf16", "zero-bf16")
    reading = survey.survey("sm_90", {name: scenarios.SCENARIOS[name] for name in names})
    assert list(limits.broken({"sm_90": reading})) == []
    paths_of = {name: kernel.paths for name, kernel in reading.kernels.items()}
    assert paths_of["measure_powers_bf16"]["aligned"].instructions_per_element > 30  # finding the peak takes 6
    beside_misaligned = paths_of["measure_units_bf16_bf16"]["misaligned"]
    assert (beside_misaligned.misaligned_bits, beside_misaligned.half_bits) == (16, 64)
    assert paths_of["update_zero_bf16_bf16_plain"]["aligned"].half_bits == 64


@pytest.mark.thorough
def test_8_bit_moments_are_read_apart_from_the_16_bit_streams():
    reading = survey.survey("sm_90", {"adamw": scenarios.SCENARIOS["adamw-bf16-int8-moments"]})
    assert list(limits.broken({"sm_90": reading})) == []
    found = reading.kernels["update_adam_bf16_bf16_split_int8state"].paths
    assert [(path.half_bits, path.byte_bits) for path in found.values()] == [(128, 64)] * 2


@pytest.mark.thorough
def test_the_scenarios_reach_every_rule_and_format(monkeypatch):
    def noting(specs, prepare):
        return lambda tables, spec, span: specs.append(spec) or prepare(tables, spec, span)

    gpu, updates, norms = sys.modules["mpt.kernels.gpu"], [], []
    monkeypatch.setattr(gpu, "measure", noting(norms, gpu.measure))
    monkeypatch.setattr(gpu, "update", noting(updates, gpu.update))
    monkeypatch.setattr(jit.Kernel, "bind", lambda kernel, *_, **__: jit.BoundKernel(kernel.name, None, lambda: None))
    with standin.standing_in(standin.StandInDriver()):
        names = {call.name for scenario in scenarios.SCENARIOS.values() for call in survey.kernels_of(scenario)}
    assert names >= {
        "fold_partials",
        "sum_segments",
        "prepare_sgd_momentum",
        "update_scale",
        "reduce_0_lamb_bf16_bf16_split",
    }
    built_in = [kind for kind in mpt.Optimizer.__subclasses__() if kind.__module__.startswith("mpt.")]
    options = [
        (mpt.Adam, {"amsgrad": True}),
        (mpt.SGD, {"momentum": 0.9}),
        (mpt.RMSprop, {"momentum": 0.9, "centered": True}),
        (mpt.AdamW, {}),
        (mpt.AdamW, {"ema_decay": 0.9}),
        (mpt.Adam, {"ema_decay": 0.9, "amsgrad": True}),
        (mpt.Muon, {"ema_decay": 0.9}),
    ]
    expected = {rule_of(kind) for kind in built_in} | {rule_of(kind, **given) for kind, given in options}
    expected |= {rule for name, rule in vars(rules).items() if isinstance(rule, Rule) and not name.startswith("_")}
    for shape in ((4, 4, 1, 1), (40,)):
        expected.add(rule_of(mpt.Adafactor, shape))
    assert {v.rule for v in updates} == expected
    assert {v.grad for v in updates} == {v.weight for v in updates} == set(DTYPES.values())
    assert {v.master for v in updates} == set(Master)
    assert {g.kind for g in norms} == set(Norm)
    assert {g.kind for g in norms if g.clamps} == {Norm.SQUARES, Norm.UNITS}
    assert tuple(standin.TARGETS) == command.TARGETS


def test_what_stands_in_the_way_is_named(tmp_path, monkeypatch, capsys):
    def refusal(*arguments):
        assert cli.main(["audit", *arguments]) == 2
        return capsys.readouterr().err

    assert "does not exist" in refusal("--json", str(tmp_path / "missing" / "audit.json"))
    assert "sm_90" in refusal("--target", "sm_75")
    for variable in ("TRITON_DISABLE_LINE_INFO", "TRITON_INTERPRET"):
        monkeypatch.setenv(variable, "1")
        assert variable in refusal()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "pip install triton" in refusal()
