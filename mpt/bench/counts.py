"""Counts the bytes that mpt's step moves and keeps, from the specs of its kernels and the workload's shapes.

Left out are scalars, tables, partial sums, and what torch moves within a matrix function.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import torch

from mpt.bench.workloads import Problem, Shape
from mpt.engine import axes
from mpt.kernels import specs
from mpt.kernels.slots import Extent
from mpt.kernels.specs import AxisPass, Dtype, ReducePass, TotalPass, UpdateSpec
from mpt.kernels.tables import BLOCK, Row

# For each element. In 8 bits, each block has a 16-bit header.
_ITEM_BYTES = {code: dtype.itemsize for code, dtype in specs.TORCH_DTYPES.items()} | {Dtype.INT8: 1 + 2 / BLOCK}


def size(shape: Shape, extent: Extent = Extent.ELEMENT) -> int:
    """How many elements, rows, columns or matrices a parameter has."""
    return math.prod(length for dim, length in enumerate(shape, -len(shape)) if dim not in extent.dims)


def moved(problem: Problem, **options: Any) -> dict[str, int]:
    """By the names of `phases`. There is a "reduce" only if a rule takes sums."""
    totals: dict[str, float] = {"measure": problem.dtype.itemsize * problem.workload.parameters}
    for spec, shape, count in _specs(problem, options):
        for phase, each in _passes(spec, shape):
            totals[phase] = totals.get(phase, 0) + count * each
    return {phase: round(total) for phase, total in totals.items()}


def held(problem: Problem, **options: Any) -> int:
    """Weights, masters, gradients, state, and the scratch of rows and columns."""
    total = 0.0
    for spec, shape, count in _specs(problem, options):
        shared_scratch = {each.writes[0] for each in spec.rule.matrix_passes}
        total += count * _bytes(spec, shape, {*range(Row.STATE + len(spec.rule.streams))} - shared_scratch)
    return round(total)


def _specs(problem: Problem, options: dict[str, Any]) -> Iterator[tuple[UpdateSpec, Shape, int]]:
    """Each distinct shape with its kernel, and the number of tensors that have it."""
    dtype = specs.DTYPES[problem.dtype]
    for shape, count in Counter(problem.workload.shapes).items():
        algorithm = problem.algorithm.of(shape)
        small = torch.empty([min(length, 2) for length in shape], dtype=problem.dtype, device="cpu")  # the same rule
        optimizer = algorithm.ours([small], **algorithm.options(problem.workload.parameters), **options)
        group = optimizer._read_group(optimizer.param_groups[0])[0].of(small)
        master = group.master_format(problem.dtype, "a weight")
        yield UpdateSpec(group.rule, dtype, dtype, master, state=group.format.narrowest), shape, count


def _passes(spec: UpdateSpec, shape: Shape) -> Iterator[tuple[str, float]]:
    """The phase and the bytes of each pass over one parameter."""
    rule = spec.rule
    before_update = "reduce" if rule.sums else "update"
    for each in rule.passes:
        if not isinstance(each, TotalPass):
            reads = axes.reads_for_sums(torch.Size(shape), each) if isinstance(each, AxisPass) else 1
            writes = () if isinstance(each, ReducePass) else each.writes
            yield before_update, reads * _bytes(spec, shape, each.reads) + _bytes(spec, shape, writes)
    yield "update", _bytes(spec, shape, {*spec.read, *spec.state_reads}) + _bytes(spec, shape, spec.written)
    for commit in rule.commits:
        yield "update", _bytes(spec, shape, commit.reads) + _bytes(spec, shape, commit.writes)


def _bytes(spec: UpdateSpec, shape: Shape, columns: Collection[int]) -> float:
    """Of the tensors behind these address columns. Those for rows or columns are fp32."""
    extents = (extent for column, extent in enumerate(spec.rule.streams, Row.STATE) if column in columns)
    of_axes = sum(4 * size(shape, extent) for extent in extents if extent != Extent.ELEMENT)
    return of_axes + size(shape) * sum(_ITEM_BYTES[dtype] for dtype in spec.streams_of(columns).values())
