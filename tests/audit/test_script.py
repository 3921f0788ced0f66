"""`mpt audit SCRIPT.py`: its readings of other people's kernels, and what the gate makes of them."""

import copy
import re

import pytest

from mpt import cli
from mpt.audit import amdgcn, sass
from mpt.audit.occupancy import occupancy
from mpt.audit.readings import KernelReading
from tests.audit.scripts import (
    AUDITS_SCRIPTS,
    HERE,
    SLOW,
    audit,
    audit_beside_cuobjdump,
    kernels_of,
    misplaced,
    work_of,
)

pytestmark = AUDITS_SCRIPTS

EXAMPLE = HERE.parents[1] / "examples" / "own_kernel"
LOAD_B = "b = tl.load(b_ptr + offsets, mask=mask).to(tl.float32)"
IMPORTS = "import torch, triton\nimport triton.language as tl\n"


def audit_example(folder, target, *edits):
    """Of a copy with its bf16 launch alone, after replacements in its kernel's file."""
    folder.mkdir(exist_ok=True)
    source = (EXAMPLE / "kernel.py").read_text()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    (folder / "kernel.py").write_text(source)
    (folder / "launch.py").write_text((EXAMPLE / "launch.py").read_text().replace(", torch.float32)", ",)"))
    return audit(folder / "launch.py", folder, target)


def line_of(path, text):
    return next(k for k, line in enumerate(path.read_text().splitlines(), 1) if text in line)


@pytest.fixture(
    scope="module", params=["sm_90", "gfx942", pytest.param("sm_80", marks=SLOW), pytest.param("sm_100", marks=SLOW)]
)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def base(target, tmp_path_factory):
    return audit_example(tmp_path_factory.mktemp("base") / "größe 1", target)


def test_each_access_has_its_width_and_its_own_line(base, target):
    kernel = kernels_of(base)["swiglu_kernel"]
    first, count = line_of(EXAMPLE / "kernel.py", "a = tl.load"), 1 if target == "gfx942" else 2  # twice the lanes
    assert [tuple(each.values())[:5] for each in kernel["accesses"]] == [
        ("kernel.py", first + k, kind, 128, count) for k, kind in enumerate(("load", "load", "store"))
    ]
    assert kernel["accesses"][1]["statement"] == LOAD_B
    assert kernel["variant"].items() >= {"a_ptr": "*bf16:16", "n": "i32:16", "BLOCK": "2048", "num_warps": "4"}.items()
    assert (kernel["spill_bytes"], kernel["shared_bytes"]) == (0, 0)
    assert kernel["instructions"] > 8 * 5  # a thread has 8 elements or more, and a sigmoid takes 5


def test_moved_lines_pass_the_gate(base, target, gate, tmp_path):
    wrapped = "b = tl.load(  # the second factor\n        b_ptr + offsets,\n        mask=mask,\n    ).to(tl.float32)"
    moved = audit_example(tmp_path, target, ("BLOCK = 2048", "\n\n\nBLOCK = 2048"), (LOAD_B, wrapped))
    before, after = (kernels_of(each)["swiglu_kernel"]["accesses"] for each in (base, moved))
    assert all(a["line"] < b["line"] and a["statement"] == b["statement"] for a, b in zip(before, after, strict=True))
    assert gate(base, moved) == (0, [])


def test_a_narrowed_load_fails_the_gate_at_its_line(base, target, gate, tmp_path):
    narrowed = audit_example(tmp_path, target, ("b_ptr + offsets", "b_ptr + 1 + offsets"), ("\nBLOCK", "\n\nBLOCK"))
    line = line_of(tmp_path / "kernel.py", "b = tl.load")
    failure = f"{target} swiglu_kernel, load at kernel.py:{line}: bits 128 16 -87.5% FAIL"
    assert gate(base, narrowed, "--threshold", "1000%") == (1, [failure])


@pytest.mark.thorough
def test_a_new_spill_fails_the_gate(base, target, gate, tmp_path):
    few_registers = "waves_per_eu=8" if target == "gfx942" else "maxnreg=24"
    spilling = audit_example(tmp_path, target, ("num_warps=4", f"num_warps=1, {few_registers}"), ("2048", "4096"))
    status, failures = gate(base, spilling, "--threshold", "10000%")
    assert status == 1
    assert [line.split()[:5] for line in failures] == [[target, "swiglu_kernel:", "spill", "bytes", "0"]]


def edited(document, **kernels):
    """With these kernels, each given as changes to the example's."""
    result = copy.deepcopy(document)
    template = kernels_of(result).pop("swiglu_kernel")
    for name, changes in kernels.items():
        kernels_of(result)[name] = template | changes | {"variant": template["variant"] | changes.get("variant", {})}
    return result


def test_kernels_are_paired_by_what_they_were_compiled_for(base, gate):
    small, large = ({"variant": {"BLOCK": str(n)}, "registers": n} for n in (16, 64))
    assert gate(edited(base, a=small, b=large), edited(base, a=large, b=small)) == (0, [])
    assert gate(edited(base, a=small), edited(base, b=large, c=small)) == (0, [])
    assert "registers 16 64" in gate(edited(base, a=small), edited(base, a=large))[1][0]
    assert "b - - - FAIL: vanished" in gate(edited(base, a=small, b=large), edited(base, b=small))[1][0]


def test_a_renamed_kernel_is_compared_with_its_old_self(base, gate):
    renamed, before = {"function": "other"}, edited(base, a={"registers": 16})
    assert gate(before, edited(base, b=renamed | {"registers": 16})) == (0, [])
    assert "registers 16 64" in gate(before, edited(base, b=renamed | {"registers": 64}))[1][0]
    assert "vanished" in gate(before, edited(base, b=renamed | {"accesses": []}))[1][0]  # it is another kernel


def test_a_released_audit_is_compared_on_what_it_has(base, gate):
    released = copy.deepcopy(base)
    (reading,) = released["targets"].values()
    del reading["work"], reading["kernels"]["swiglu_kernel"]["atomics"], reading["kernels"]["swiglu_kernel"]["tuned"]
    assert gate(released, base) == gate(base, released) == (0, [])
    assert "spill bytes 0 8" in gate(released, edited(base, a={"spill_bytes": 8}), "--fail-on", "clear")[1][0]


def test_fail_on_chooses_among_the_readings(base, gate):
    worse = edited(base, a={"registers": 255, "spill_bytes": 8})
    counts = {
        kinds: len(gate(base, worse, "--fail-on", *kinds.split())[1])
        for kinds in ("width", "clear", "registers spills")
    }
    assert counts == {"width": 0, "clear": 1, "registers spills": 2}


def test_a_second_audit_compiles_nothing(base, target, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    written = set()
    for folder, compiled in (("first", 1), ("second", 0)):
        assert audit_example(tmp_path / folder, target) == base
        assert f"Compiled {compiled} of 1 kernels" in capsys.readouterr().out
        written |= {path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*.ttir")}
    assert len(written) == 1


@pytest.mark.parametrize(
    ("quantity", "worse"), [("shared_bytes", 110), ("instructions", 110), ("registers", 110), ("occupancy", 90)]
)
def test_the_threshold_applies_to_resources(base, gate, quantity, worse):
    unit = 0.01 if quantity == "occupancy" else 1
    before, after = (edited(base, a={quantity: value * unit}) for value in (100, worse))
    assert [gate(before, after)[0], gate(before, after, "--threshold", "11%")[0], gate(after, before)[0]] == [1, 0, 0]


@pytest.mark.parametrize("options", [("--threshold", "100%"), ("--fail-on", "spills")])
def test_no_option_excuses_a_kernel_that_cannot_run(base, gate, options):
    assert gate(edited(base, a={}), edited(base, a={"occupancy": 0}), *options)[0] == 1


def test_an_autotuner_needs_one_configuration_that_can_run(base, gate):
    small, large = ({"variant": {"BLOCK": str(n)}, "tuned": ["BLOCK"]} for n in (16, 64))
    before, too_large = edited(base, a=small, b=large), {"occupancy": 0}
    statuses = [
        gate(before, edited(base, a=a, b=large | too_large), "--fail-on", "clear")[0]
        for a in (small, small | too_large)
    ]
    assert statuses == [0, 1]


def test_audits_with_nothing_in_common_are_not_judged(base, gate):
    other = base | {"targets": {"sm_120": next(iter(base["targets"].values()))}}
    assert gate(base, other, "--fail-on", "clear")[0] == 2


def test_a_scalar_load_neither_hides_a_narrowed_one_nor_is_taken_for_one(base, gate):
    def loads(*found):
        row = {"file": "k.py", "kind": "load", "count": 1}
        return edited(base, a={"accesses": [row | {"line": n, "statement": s, "bits": b} for n, s, b in found]})

    both = "x = tl.load(p + i) * tl.load(s)"
    assert "bits at most 128 32" in gate(loads((1, both, 32), (1, both, 128)), loads((1, both, 32)))[1][0]
    vector = loads((1, "x = tl.load(p + i)", 128))
    assert gate(vector, loads((1, "s = tl.load(scale)", 32), (2, "y = tl.load(p + i)", 128))) == (0, [])


@pytest.mark.parametrize(
    ("target_name", "warps", "registers", "shared", "expected"),
    [
        ("sm_90", 4, 32, 0, (1.0, "warps")),
        ("sm_90", 4, 33, 0, (48 / 64, "registers")),
        ("sm_90", 1, 32, 0, (32 / 64, "programs")),
        ("sm_90", 8, 255, 0, (8 / 64, "registers")),
        ("sm_90", 16, 129, 0, (0, "registers")),
        ("sm_90", 4, 32, 227 * 1024, (4 / 64, "shared memory")),
        ("sm_90", 4, 32, 227 * 1024 + 1, (0, "shared memory")),
        ("sm_80", 4, 32, 41 * 1024, (12 / 64, "shared memory")),
        ("gfx942", 4, 65, 0, (7 / 8, "registers")),
        ("gfx942", 4, 64, 32 * 1024, (2 / 8, "shared memory")),
        ("gfx942", 32, 16, 0, (0, "warps")),
    ],
)
def test_occupancy(target_name, warps, registers, shared, expected):
    assert occupancy(target_name, KernelReading(warps, registers, 0, shared, None)) == expected


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("LDG.E.LTC128B.U16 R4, desc[UR4][R2.64]", ("load", 16)),
        ("LDG.E.ENL2.256 R4, R8, desc[UR4][R2.64]", ("load", 256)),
        ("LDGSTS.E.BYPASS.128 [R3], desc[UR4][R2.64]", ("load", 128)),
        ("REDG.E.ADD.F32x4.FTZ.RN.STRONG.GPU desc[UR4][R2.64], R4", ("atomic", 128)),
        ("ATOMG.E.ADD.BF16x2.RN.STRONG.GPU PT, R4, desc[UR4][R2.64], R4", ("atomic", 32)),
        ("UTMALDG.2D [UR8], [UR4]", ("bulk load", 0)),
        ("LDS.128 R4, [R2]", ("", 0)),
        ("global_load_lds_dword v[2:3], off", ("load", 32)),
        ("global_atomic_add_f64 v[2:3], v[4:5], off", ("atomic", 64)),
        ("scratch_load_dword v1, off, off", ("", 0)),
    ],
)
def test_every_way_to_global_memory_is_read(instruction, expected):
    code = sass.parse(f"/*0000*/ {instruction} ;", []) if instruction[0].isupper() else amdgcn.parse(instruction)
    assert [(each.access, each.bits) for each in code.instructions] == [expected]


@pytest.mark.parametrize("name", ["sm_90", pytest.param("sm_80", marks=SLOW), pytest.param("sm_100", marks=SLOW)])
@pytest.mark.thorough
def test_every_configuration_of_a_matrix_product_is_read(name, tmp_path, capsys):
    kernels = audit_beside_cuobjdump(HERE / "matmul.py", tmp_path, name)
    assert {key: bool(kernel["occupancy"]) for key, kernel in kernels.items()} == {
        "matmul[TILE=32, DEPTH=32, num_warps=2, num_stages=2]": True,
        "matmul[TILE=64, DEPTH=32, num_warps=4, num_stages=3]": True,
        "matmul[TILE=64, DEPTH=256, num_warps=4, num_stages=6]": False,
    }
    assert not misplaced(kernels)
    report = capsys.readouterr().out
    assert re.search(r"DEPTH=256.*cannot run +shared memory", report)
    assert re.search(r"matmul\[TILE=8.* does not compile: a tile of less than 16", report)
    assert re.search(rf"matmul.py:{line_of(HERE / 'matmul.py', 'a = tl.load')} +load +4 x 128 +a = tl.load", report)


KERNEL = f"{IMPORTS}@triton.jit\ndef fill(p):\n    tl.store(p, 1)\n"


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        ("x = 1\n1 / 0", ["on gfx942", "failed", 'script.py", line 2', "ZeroDivisionError"]),
        ("def (", ["SyntaxError"]),
        ("raise SystemExit(3)", ["sys.exit(3)"]),
        ("import os; os._exit(0)", ["crashed"]),
        (f"{KERNEL}raise SystemExit(0)", ["launched no Triton kernel"]),
        (f"{IMPORTS}torch.cuda.CUDAGraph().capture_begin()", ["no stand-in"]),
        (f"{KERNEL}fill[1,](1.0)", ["does not compile", "tl.store(p, 1)"]),
        (f"{KERNEL}fill[1,](x := torch.ones(1).cuda())\n1 / x.sum().item()", ["are not executed"]),
    ],
    ids=["error", "syntax", "exit", "crash", "no-launch", "cuda-graph", "bad-kernel", "uses-output"],
)
def test_a_script_that_cannot_be_audited_gets_status_2_and_the_cause(source, messages, tmp_path, capsys):
    (script := tmp_path / "script.py").write_text(source)
    assert cli.main(["audit", "--json", str(tmp_path / "audit.json"), "--target", "gfx942", str(script)]) == 2
    error = capsys.readouterr().err
    assert [message for message in messages if message not in error] == []
    assert "runpy" not in error
    assert not (tmp_path / "audit.json").exists()


def test_a_script_on_cpu_tensors_gets_its_arguments_and_may_fail_its_comparison(tmp_path, capsys):
    source = "import sys\nfill[int(sys.argv[1]),](x := torch.zeros(1))\nassert x + 0 == 1, 'differs'"
    (script := tmp_path / "script.py").write_text(KERNEL + source)
    work = work_of(audit(script, tmp_path, "gfx942", "--", "7"))["script"]
    assert (work["kernels"]["fill"]["grids"], work["operators"]["add"]["count"]) == ([[7, 1, 1]], 1)
    assert (
        "Stopped early, so the rest was not seen:\n  script: at script.py:8, AssertionError: differs"
        in capsys.readouterr().out
    )


def test_only_the_chosen_kernels_are_compiled(tmp_path, capsys):
    broken = "@triton.jit\ndef broken(p):\n    tl.static_assert(False)\n"
    (script := tmp_path / "script.py").write_text(f"{KERNEL}{broken}for f in (broken, fill): f[1,](torch.zeros(1))")
    assert list(kernels_of(audit(script, tmp_path, "gfx942", "--kernel", "f*l"))) == ["fill"]
    assert cli.main(["audit", str(script), "--target", "gfx942", "--kernel", "other"]) == 2
    assert "It launched broken, fill" in capsys.readouterr().err


def test_wrong_arguments_beside_a_script_are_named(tmp_path, capsys):
    (script := tmp_path / "script.py").touch()
    for arguments, message in (
        ([tmp_path / "missing.py"], "is not a file"),
        ([script, "--candidates"], "mpt's own kernels"),
        ([script, "--json", script], "would overwrite the script"),
    ):
        assert cli.main(["audit", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
