"""A script for the audit: two operators, in the version that its argument names."""

import sys

import torch
import triton
import triton.language as tl

ROWS, WIDTH = 256, 1024


@triton.jit
def scale_kernel(x_ptr, out_ptr, BLOCK: tl.constexpr, INT64: tl.constexpr):
    program = tl.program_id(0).to(tl.int64) if INT64 else tl.program_id(0)
    offsets = program * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets) * 2)


@triton.jit
def negate_kernel(x_ptr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + offsets, -tl.load(x_ptr + offsets))


@triton.jit
def column_sum_kernel(x_ptr, sums_ptr, rows, WIDTH: tl.constexpr, ATOMICS: tl.constexpr):
    columns, total = tl.arange(0, WIDTH), tl.zeros((WIDTH,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        values = tl.load(x_ptr + row * WIDTH + columns).to(tl.float32)
        total += values
        if ATOMICS == "each row":
            tl.atomic_add(sums_ptr + columns, values)
    if ATOMICS == "each program":
        tl.atomic_add(sums_ptr + columns, total)
    if ATOMICS == "none":
        tl.store(sums_ptr + tl.program_id(0) * WIDTH + columns, total)


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape or (ROWS, WIDTH), dtype=dtype, device="cuda")


def scale(x=None, dtype=torch.bfloat16, blocks=(1024, 2048), int64=False, **options):
    def prune(configs, *args, **kwargs):
        return [config for config in configs if config.kwargs["BLOCK"] <= ROWS * WIDTH]

    configs = [triton.Config({"BLOCK": block}, **options) for block in blocks]
    tuned = triton.autotune(configs, [], prune_configs_by={"early_config_prune": prune})(scale_kernel)
    x, out = tensor(dtype=dtype) if x is None else x, tensor(dtype=dtype)
    tuned[lambda meta: (x.numel() // meta["BLOCK"],)](x, out, INT64=int64)
    return out


def column_sum(atomics, programs=32):
    sums = tensor(programs if atomics == "none" else 1, WIDTH, dtype=torch.float32)
    column_sum_kernel[(programs,)](tensor(), sums, ROWS, WIDTH, atomics)
    return sums.sum(0) if atomics == "none" else sums


VERSIONS = {
    "scale": scale,
    "twice": lambda: scale(scale()),
    "further pass": lambda: negate_kernel[(ROWS,)](scale(), WIDTH),
    "copy": lambda: scale(tensor().t().contiguous()),
    "item": lambda: scale()[0, 0].item(),
    "fp32": lambda: scale(dtype=torch.float32),
    "pruned config": lambda: scale(blocks=(1024, 2048, 2**19)),
    "dropped config": lambda: scale(blocks=(1024,)),
    "doubled block": lambda: scale(blocks=(2048, 4096)),
    "int64": lambda: scale(int64=True),
    "stages": lambda: scale(num_stages=5),
    "two callers": lambda: [negate_kernel[(1,)](tensor().flatten()[start:], WIDTH) for start in (0, 0, 1)],
    "one loses alignment": lambda: [negate_kernel[(1,)](tensor().flatten()[start:], WIDTH) for start in (0, 1, 1)],
    "partial sums": lambda: column_sum("none"),
    "atomic for each program": lambda: column_sum("each program"),
    "atomic for each row": lambda: column_sum("each row"),
    "a program for each row": lambda: column_sum("each program", ROWS),
}
VERSIONS[sys.argv[1]]()
