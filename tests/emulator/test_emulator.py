"""The emulator itself: what instructions mean, what it refuses, and that it catches faults planted in the kernels."""

import importlib
import inspect
import re

import pytest
import torch
import triton
import triton.language as tl

import mpt
from mpt.kernels import launches
from mpt.kernels.tables import CHUNK
from tests.emulator import huge
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.machine import Kernel
from tests.helpers import BF16, assert_equal, cases, parameter

pytestmark = pytest.mark.backends("emulator")


def run(body, *tensors, threads=32, grid=1):
    """Runs PTX in which %rd0 and on are the tensors' addresses, and %r0 is the thread."""
    ptx = "\n".join(
        [
            ".visible .entry test(",
            *(f".param .u64 test_param_{k}," for k in range(len(tensors))),
            ")\n{",
            ".reg .pred %p<9>; .reg .b16 %rs<9>; .reg .b32 %r<9>; .reg .b64 %rd<9>;",
            *(f"ld.param.b64 %rd{k}, [test_param_{k}];" for k in range(len(tensors))),
            "mov.u32 %r0, %tid.x;",
            body,
            "ret;\n}",
        ]
    )
    Kernel(ptx, threads, shared=1024).run(tensors, grid)


def per_thread(body, threads=32):
    """What each thread leaves in %r1."""
    out = torch.zeros(threads, dtype=torch.int32)
    run(f"{body}\nmad.wide.u32 %rd1, %r0, 4, %rd0; st.global.b32 [%rd1], %r1;", out, threads=threads)
    return out.tolist()


ONE, NAN, MINUS_ZERO = "0f3F800000", "0fFFC00001", "0f80000000"

RESULTS = {
    "shl.b32 %r1, 1, 32": 0,
    "shr.s32 %r1, -8, 200": 0xFFFFFFFF,
    "shr.u32 %r1, -8, 28": 15,
    "shf.l.wrap.b32 %r1, 0x80000001, 0x80000001, 33": 3,
    "div.s32 %r1, -7, 2": 0xFFFFFFFD,
    "rem.s32 %r1, -7, 2": 0xFFFFFFFF,
    "div.u64 %rd1, -1, 3": 0x5555555555555555,
    "mul.lo.s32 %r1, 0x9E3779B9, 0x85EBCA6B": 0x9E3779B9 * 0x85EBCA6B % 2**32,
    "mul.hi.u32 %r1, -1, -1": 0xFFFFFFFE,
    "mul.hi.s64 %rd1, -2, 3": 2**64 - 1,
    "mul.wide.u32 %rd1, -1, 2": 0x1FFFFFFFE,
    "mad.wide.s32 %rd1, -1, 4, 5": 1,
    "bfe.s32 %r1, 0xF0, 4, 4": 0xFFFFFFFF,
    "bfe.u32 %r1, -1, 28, 8": 15,
    "bfi.b32 %r1, 0x1AB, -1, 8, 8": 0xFFFFABFF,
    "prmt.b32 %r1, 0x8001, 0x7700, 0x9510": 0xFF778001,
    "lop3.b32 %r1, 0xF0, 0xCC, 0xAA, 0x96": 0x96,
    "clz.b32 %r1, 0x10000": 15,
    "cvt.s32.s8 %r1, 0x180": 0xFFFFFF80,
    "mov.b32 %r1, {1, 2}": 0x20001,
    "mov.b32 {_, %rs1}, 0x20001": 2,
    "add.rn.f32 %r1, 0f00000001, 0f00000001": 2,
    "add.ftz.f32 %r1, 0f00000001, 0f00000001": 0,
    f"add.rn.f32 %r1, {NAN}, {ONE}": 0x7FFFFFFF,
    f"add.rp.f32 %r1, {ONE}, 0f00000001": 0x3F800001,
    f"sub.rm.f32 %r1, {ONE}, {ONE}": 0x80000000,
    # The product is a tie, and what breaks it is too small for float64.
    "fma.rn.f32 %r1, 0f3F800800, 0f3F800800, 0f00000001": 0x3F801001,
    "fma.rn.f64 %rd1, 0d3FF0000000000001, 0d3FF0000000000001, 0dBFF0000000000002": 0x3970000000000000,
    "add.rn.bf16x2 %r1, 0x3F813F80, 0x3B803B80": 0x3F823F80,
    f"max.f32 %r1, {NAN}, {ONE}": 0x3F800000,
    f"max.NaN.f32 %r1, {NAN}, {ONE}": 0x7FFFFFFF,
    f"min.f32 %r1, 0f00000000, {MINUS_ZERO}": 0x80000000,
    f"max.f32 %r1, {MINUS_ZERO}, 0f00000000": 0,
    "ex2.approx.ftz.f32 %r1, 0f40400000": 0x41000000,
    "rcp.approx.ftz.f64 %rd1, 0d4008000000000000": 0x3FD5555500000000,
    "cvt.rn.f16.f32 %rs1, 0f477FF000": 0x7C00,
    "cvt.rz.f16.f32 %rs1, 0f7F000000": 0x7BFF,
    "cvt.rn.bf16.f32 %rs1, 0f00018000": 2,
    f"cvt.rn.bf16.f32 %rs1, {NAN}": 0x7FFF,
    f"cvt.rn.f16x2.f32 %r1, {ONE}, {MINUS_ZERO}": 0x3C008000,
    "cvt.rn.f32.s64 %r1, 0x4000004000000001": 0x5E800001,
    "cvt.rzi.s32.f32 %r1, 0f7F800000": 0x7FFFFFFF,
    "cvt.rzi.u32.f32 %r1, 0fBF800000": 0,
    f"cvt.rzi.s32.f32 %r1, {NAN}": 0,
    "cvt.rni.f32.f32 %r1, 0f40200000": 0x40000000,
    f"setp.ne.f32 %p1, {NAN}, {ONE}; selp.b32 %r1, 1, 0, %p1": 0,
    f"setp.ltu.f32 %p1, {NAN}, {ONE}; selp.b32 %r1, 1, 0, %p1": 1,
    "setp.lt.u32 %p1, -1, 1; selp.b32 %r1, 1, 0, %p1": 0,
}


@pytest.mark.parametrize(("code", "expected"), RESULTS.items())
def test_result(code, expected):
    register = re.search(r"%r[sd]?1", code)[0]
    out, width = torch.zeros(1, dtype=torch.int64), {"%rs1": 16, "%r1": 32, "%rd1": 64}[register]
    run(f"{code}; st.global.b{width} [%rd0], {register};", out)
    assert out.item() % 2**64 == expected


ACROSS_THREADS = {
    "shfl.sync.bfly.b32 %r1, %r0, 5, 31, -1;": lambda t: t ^ 5,
    "shfl.sync.idx.b32 %r1, %r0, 3, 0x181F, -1;": lambda t: t // 8 * 8 + 3,
    "shfl.sync.up.b32 %r1, %r0, 2, 0, -1;": lambda t: t - 2 if t % 32 >= 2 else t,
    "shfl.sync.down.b32 %r1, %r0, 2, 31, -1;": lambda t: t + 2 if t % 32 < 30 else t,
    "redux.sync.max.s32 %r1, %r0, -1;": lambda t: t | 31,
    "setp.lt.u32 %p1, %r0, 35; vote.sync.ballot.b32 %r1, !%p1, -1;": lambda t: 0 if t < 32 else -8,
    "mov.b32 %r1, 0; $L: add.s32 %r1, %r1, 2; setp.lt.s32 %p1, %r1, %r0; @%p1 bra $L;": lambda t: max(2, t + t % 2),
    """shl.b32 %r2, %r0, 4; add.s32 %r3, %r0, 100; stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%r2], {%r0, %r3};
    ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r4, %r1}, [%r2];""": lambda t: t + 100,
    # The block that some threads detour through comes after the barrier at which the others wait.
    """shl.b32 %r2, %r0, 2; setp.lt.u32 %p1, %r0, 40; @%p1 bra $DETOUR; st.shared.b32 [%r2], 1;
    $MEET: bar.sync 0; xor.b32 %r2, %r2, 252; ld.shared.b32 %r1, [%r2]; bra $END;
    $DETOUR: st.shared.b32 [%r2], 2; bra $MEET; $END:""": lambda t: 1 if t < 24 else 2,
}


@pytest.mark.parametrize(("code", "expected"), ACROSS_THREADS.items(), ids=range(len(ACROSS_THREADS)))
def test_threads_together(code, expected):
    assert per_thread(code, threads=64) == list(map(expected, range(64)))


@pytest.mark.parametrize(
    "code",
    [
        "wgmma.fence.sync.aligned",
        "add.sat.s32 %r1, %r0, %r0",
        "add.rz.f64 %rd1, %rd0, %rd0",
        "cvt.rn.satfinite.f16.f32 %rs1, %r0",
        "ld.global.mmio.b32 %r1, [%rd0]",
        "ld.local.b32 %r1, [%rd0]",
        "mov.u32 %r1, %clock",
        "setp.lt.s32 %p1|%p2, %r0, 1",
        "add.s32 %r1, %r0",
        ".const .b8 table[16]",
    ],
)
def test_what_it_does_not_know_is_refused_even_if_never_reached(code):
    with pytest.raises(Unsupported, match=re.escape(code)):
        run(f"ret; {code};")


FAULTS = {
    "unwritten-register": ("add.s32 %r1, %r2, 1;", "stored value depends on an undefined"),
    "written-on-one-side": ("setp.eq.b32 %p1, %r0, 0; @%p1 bra $L; mov.b32 %r1, 1; $L:", "undefined"),
    "hidden-by-max": ("max.f32 %r1, %r2, 0f3F800000;", "undefined"),
    "undefined-branch": ("mov.b32 %r1, 0; @%p1 bra $L; $L:", "branch depends on an undefined"),
    "undefined-address": ("ld.global.b32 %r1, [%rd5];", "address depends on an undefined"),
    "unwritten-shared": ("ld.shared.b32 %r1, [global_smem+8];", "undefined"),
    "past-shared": ("ld.shared.b32 %r1, [global_smem+1024];", "out of bounds"),
    "misaligned-shared": ("st.shared.v2.b32 [global_smem+4], {%r0, %r0};", "misaligned"),
    "before-the-tensor": ("ld.global.b32 %r1, [%rd0+-4];", "out of bounds"),
    "null": ("mov.b64 %rd1, 0; ld.global.b32 %r1, [%rd1];", "no live tensor"),
    "barrier-in-a-branch": ("mov.b32 %r1, 0; setp.eq.b32 %p1, %r0, 0; @%p1 bra $L; bar.sync 0; $L:", "deadlock"),
}


@cases(("code", "message"), FAULTS)
def test_fault(code, message):
    with pytest.raises(Fault, match=message):
        per_thread(code)


def test_an_undefined_value_that_is_discarded_does_no_harm():
    assert per_thread("mov.b32 %r2, {7, %rs1}; and.b32 %r1, %r2, 255;") == [7] * 32


def read_through(table, offset):
    run(f"ld.global.b64 %rd1, [%rd0]; ld.global.b32 %r1, [%rd1+{offset}];", table)


def test_bounds_are_the_tensors_own_even_beside_another_in_one_buffer():
    flat = torch.zeros(32)
    first, second, _slice = flat[:16], flat[16:], flat[:3]
    table = torch.tensor([[first.data_ptr(), 16], [second.data_ptr(), 16]])
    read_through(table, 60)
    with pytest.raises(Fault, match=r"at byte 64 of torch.float32 \[16\]"):
        read_through(table, 64)


def test_freed_memory_is_never_touched():
    dropped, emptied = torch.zeros(2**24), torch.zeros(2**24)
    tables = [torch.tensor([tensor.data_ptr()]) for tensor in (dropped, emptied)]
    for table in tables:
        read_through(table, 0)
    del dropped
    emptied.untyped_storage().resize_(0)
    for table in tables:
        with pytest.raises(Fault, match="no live tensor"):
            read_through(table, 0)


@triton.jit
def tiles(x, order, out, flipped, divisor, SIZE: tl.constexpr):
    """A little of much that mpt's kernels do not use themselves."""
    at = tl.arange(0, SIZE)
    rows = tl.load(order + at, eviction_policy="evict_last")
    tile = tl.load(x + rows[:, None] * SIZE + at[None, :], cache_modifier=".cg")
    tl.store(flipped + at[:, None] * SIZE + at[None, :], tl.trans(tile * tile), cache_modifier=".cs")
    wide = tile.to(tl.float32)
    tl.store(out + at, tl.sum(wide, 1))
    tl.store(out + SIZE + at, tl.max(wide, 0) - tl.min(wide, 0))
    tl.store(out + 2 * SIZE + at, ((at.to(tl.uint32) * 0x2545F491) >> 9) // divisor.to(tl.uint32) + at % divisor)
    tl.store(out + 3 * SIZE + at, tl.exp2(1.5 * tl.log2(at + 1.0)))


@pytest.mark.parametrize(("warps", "dtype"), [(2, torch.float16), (8, BF16)])
def test_gathers_reductions_transposes_and_hashes(warps, dtype):
    x, order, at = torch.randint(-9, 9, (64, 64)).to(dtype), torch.randperm(64), torch.arange(64)
    out, flipped = torch.zeros(4, 64), torch.zeros_like(x)
    tiles[(1,)](x, order, out, flipped, 7, SIZE=64, num_warps=warps)
    assert_equal(flipped, x[order].square().T)
    assert_equal(out[0], x[order].float().sum(1))
    assert_equal(out[1], (x.amax(0) - x.amin(0)).float())
    assert_equal(out[2], ((at * 0x2545F491 % 2**32 >> 9) // 7 + at % 7).float())
    torch.testing.assert_close(out[3], (at + 1.0) ** 1.5)


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Edits the source of a function in `blocks`, and has the real kernels compiled with it."""
    blocks, measure, update = (importlib.import_module(f"mpt.kernels.gpu.{n}") for n in ("blocks", "measure", "update"))

    def forget_kernels():
        measure.measure_pass.cache_clear()
        update.update_pass.cache_clear()

    def edit(name, pattern, replacement):
        source, edits = re.subn(pattern, replacement, inspect.getsource(getattr(blocks, name)))
        assert edits, f"blocks.{name} has changed; plant the fault anew"
        (path := tmp_path / "planted.py").write_text(source)
        exec(compile(source, str(path), "exec"), scope := dict(vars(blocks)))
        monkeypatch.setattr(getattr(blocks, name), "__code__", scope[name].__code__)
        forget_kernels()

    yield edit
    forget_kernels()


def step(weight, grad):
    p = torch.nn.Parameter(weight)
    p.grad = grad
    mpt.SGD([p], lr=1.0).step()


def test_a_false_alignment_hint_is_caught(plant):
    plant("misalignment", r"return .*", "return address & 0")
    with pytest.raises(Fault, match="misaligned access: 16 bytes at 4 past"):
        step(torch.ones(CHUNK), torch.ones(CHUNK + 1)[1:])


def test_an_int32_offset_is_caught(plant, emulator, monkeypatch):
    plant("extent", r"return start,", "return start.to(tl.int32),")
    huge.run_only_last_programs(emulator, monkeypatch)
    with pytest.raises(Fault, match=r"out of bounds: \d+ bytes at byte -"):
        step(*(huge.untouched(2**31 + 5, torch.float32) for _ in range(2)))


@pytest.mark.parametrize(("function", "instruction"), [("load", "ld"), ("store", "st")])
def test_a_missing_mask_is_caught(plant, function, instruction):
    plant(function, r", tl\.arange\(0, tile\[Tile\.LANES\]\) < tile\[Tile\.LEFT\](, other=0)?", "")
    flat = torch.ones(2 * CHUNK)  # the stray accesses stay within this
    with pytest.raises(Fault, match=rf"out of bounds.* at byte 400 .*{instruction}\.global"):
        step(flat[:100], flat[CHUNK : CHUNK + 100])


def test_a_masked_load_without_other_is_caught(plant):
    plant("load", r", other=0\b", "")
    with pytest.raises(Fault, match=r"mpt_measure_fp32: .* undefined value"):
        step(torch.ones(100), torch.ones(100))


def test_a_read_of_unwritten_scratch_is_caught():
    without_measuring = launches.observed(lambda launch: launch.stage == "measure" or launch.run())
    with without_measuring, pytest.raises(Fault, match=r"mpt_decide_sgd: .* undefined value"):
        step(torch.ones(100), torch.ones(100))


def test_the_kernels_as_they_are_pass_the_same_steps():
    p = parameter(torch.ones(CHUNK + 100), "cpu")
    p.grad = torch.ones(CHUNK + 101)[1:]
    mpt.SGD([p], lr=1.0).step()
    assert_equal(p, 0.0)


@cases(
    ("dtype", "options"),
    {"split": (BF16, {}), "full": (BF16, {"master": "fp32"}), "bf16-moments": (BF16, {"state_dtype": BF16})},
)
def test_each_misaligned_state_tensor_is_updated_in_place_to_the_same_bits(dtype, options):
    weight, grad = torch.randn(2, 1024 + 100)

    def two_steps(shifted=None):
        p = parameter(weight, "cpu", dtype, grad=grad)
        opt = mpt.Adam([p], lr=0.1, amsgrad=True, **options)
        opt.step()
        state = opt.state[p]
        if shifted:
            state[shifted] = torch.cat([state[shifted][:1], state[shifted]])[1:]
        supplied = {key: value for key, value in state.items() if key != "step"}
        opt.step()
        return p, supplied

    expected_weight, expected = two_steps()
    assert len(expected) == 4  # the master and three moments
    for shifted in expected:
        p, found = two_steps(shifted)
        assert found[shifted].data_ptr() % 8
        assert_equal(p, expected_weight)
        for key in expected:
            assert_equal(found[key], expected[key])
