"""The update of one tile of elements: load, apply the rule, store. A back end says what a tile is."""

from collections.abc import Iterable
from typing import Any

from mpt.kernels.formats import narrow, narrow_randomly, read_master, widen, write_master
from mpt.kernels.noise import WEIGHT_NOISE, draw, noise_for
from mpt.kernels.primitives import (
    PER_VARIANT,
    Lanes,
    Several,
    as_bits,
    clamp,
    each_block,
    halves,
    like,
    load,
    load_factors,
    magnitude,
    pair_numbers,
    store,
    store_if,
    where,
    zeros,
)
from mpt.kernels.slot_io import read_state, write_coded, write_state
from mpt.kernels.specs import AxisSpec, Dtype, Master, ReduceSpec, UpdateSpec
from mpt.kernels.tables import Coef, Row

apply_rule = reduction_operands = GRAD_DTYPE = WEIGHT_DTYPE = MASTER_FORMAT = MASTER_DTYPE = HAS_MASTER = PER_VARIANT
SCALES = CLAMPS = HAS_UNITS = SKIP_UNCHANGED = KEEPS_WEIGHT = IN_BLOCKS = PER_VARIANT
LOADS_GRAD = LOADS_WEIGHT = EMITS = TARGETS = TARGET_DTYPE = PER_VARIANT


def _packed(values: Iterable[int]) -> int:
    return sum(value << 8 * k for k, value in enumerate(values))


def constants(spec: UpdateSpec) -> dict[str, Any]:
    """The values of the names above, and of those that `slot_io` and a back end's update kernel read."""
    targets = spec.emitted.writes if spec.emitted else ()
    return {
        "apply_rule": spec.emitted.operands if spec.emitted else spec.rule.apply,
        "GRAD_DTYPE": spec.grad,
        "WEIGHT_DTYPE": spec.weight,
        "MASTER_FORMAT": spec.master,
        "MASTER_DTYPE": spec.streams.get(Row.MASTER, Dtype.FP32),
        "HAS_MASTER": Row.MASTER in spec.streams,
        "LOADS_GRAD": Row.GRAD in spec.streams,
        "LOADS_WEIGHT": Row.WEIGHT in spec.streams,
        "SLOTS": spec.rule.updated,
        "STATE_STREAMS": len(spec.state_streams),
        "STATE_DTYPES": _packed(spec.state_streams.values()),
        "CODINGS": _packed(spec.codings[: spec.rule.updated]),
        "LOADED": _packed(column in spec.state_reads for column in spec.state_streams),
        "BROADCAST": _packed(extent & ~spec.domain for extent in spec.rule.streams),
        "WALKED": sum((extent == spec.domain) << k for k, extent in enumerate(spec.rule.streams)),
        "CHANGES_OFTEN": sum(slot.changes_often << k for k, slot in enumerate(spec.rule.slots)),
        "AXES": spec.rule.axis_column,
        "IN_BLOCKS": bool(spec.headers),
        "EMITS": len(targets),
        "TARGETS": _packed(targets),
        "TARGET_DTYPE": spec.state_streams[targets[0]] if targets else Dtype.FP32,
        "ROW_COLUMNS": spec.rule.columns,
        "COEF_COLUMNS": Coef.RULE + spec.rule.coefs,
        "SCALES": spec.rule.scales,
        "CLAMPS": spec.clamps,
        "HAS_UNITS": spec.units,
        "FLAGS_NONFINITE": spec.rule.flags_nonfinite,
        "SKIP_UNCHANGED": spec.rule.skip_unchanged,
        "KEEPS_WEIGHT": spec.rule.keeps_weight,
    }


def reduction_constants(spec: ReduceSpec) -> dict[str, Any]:
    """The same for a kernel that takes reductions. Bit k of SQUARED says whether its sum k is of squares."""
    operands, _, first, squared = spec.reduction
    sums = {"FIRST": first, "COUNT": len(squared), "SQUARED": sum(flag << k for k, flag in enumerate(squared))}
    loaded = _packed(column in spec.update.needed_for(spec.reduction.reads) for column in spec.update.state_streams)
    return {**constants(spec.update), "reduction_operands": operands, "LOADED": loaded, **sums}


def axis_constants(spec: AxisSpec) -> dict[str, Any]:
    """The same for a launch that sums over dimensions. Bit k of DOWN or ACROSS says whether it so takes sum k."""
    ways = {"DOWN": spec.down, "ACROSS": spec.across}
    bits = {name: sum((dim == way) << k for k, dim in enumerate(spec.sums.dims)) for name, way in ways.items()}
    gathers = {"GATHERS": spec.across is None}
    return {**constants(spec.update), "reduction_operands": spec.sums.operands, **bits, **gathers}


def scales_once(coefs: Several) -> Lanes:
    """Whether `with_one_scaling` changes nothing, which holds in all but extreme steps; see `gradient_coefs`."""
    if SCALES and not CLAMPS:
        return (coefs[Coef.COARSE] == 1.0) & (coefs[Coef.UNSCALE] == 1.0)
    else:
        return coefs[Coef.COARSE] == 1.0


def with_one_scaling(coefs: Several) -> Several:
    """With constants, so that the compilers drop those multiplications."""
    one = like(coefs[Coef.COARSE], 1.0)
    unscale = coefs[Coef.UNSCALE] if CLAMPS else one
    return coefs[: Coef.UNSCALE] + (unscale, coefs[Coef.LIMIT], one) + coefs[Coef.FACTOR :]  # noqa: RUF005


def read_tile(row: Several, coefs: Several, factors: Lanes, tile: Several, grad_tile: Several) -> Several:
    """What a rule takes: weight, gradient and state in fp32; then gradient and master as they are stored.

    `row` and `coefs` are the first ROW_COLUMNS and COEF_COLUMNS entries of the tensor's rows in the tables. The
    gradient has a tile of its own because it may be less aligned. The compilers drop whatever is not used.
    """
    factor = load_factors(factors, row, tile) if HAS_UNITS else coefs[Coef.FACTOR]
    grad = load(row[Row.GRAD], GRAD_DTYPE, grad_tile) if LOADS_GRAD else zeros(tile)
    weight = load(row[Row.WEIGHT], WEIGHT_DTYPE, tile) if LOADS_WEIGHT else grad
    master_bits = load(row[Row.MASTER], MASTER_DTYPE, tile) if HAS_MASTER else weight
    state = read_state(row, tile, grad)

    g = widen(grad, GRAD_DTYPE)
    if SCALES:
        g = g * coefs[Coef.UNSCALE]
    if CLAMPS:
        g = clamp(g, coefs[Coef.LIMIT])
    if HAS_UNITS:
        g = g * factor * where(factor < 0.0, -(2.0**-80), 1.0)  # undoes `decisions.pack_factor`
    if SCALES:
        g = g * coefs[Coef.COARSE] * coefs[Coef.FACTOR]
    return read_master(weight, master_bits, WEIGHT_DTYPE, MASTER_FORMAT), g, state, grad, master_bits


def reduce_tile(row: Several, coefs: Several, factors: Lanes, tile: Several, grad_tile: Several) -> Several:
    w, g, state, _, _ = read_tile(row, coefs, factors, tile, grad_tile)
    return reduction_operands(w, g, state, coefs[Coef.RULE :])


def update_tile(
    row: Several, coefs: Several, factors: Lanes, keys: Several, tile: Several, grad_tile: Several
) -> Lanes:
    """Returns the new weights. `keys` are the chunk's `noise.chunk_keys`."""
    w, coded = each_block(update_elements, (row, coefs, factors, keys, tile, grad_tile))
    if IN_BLOCKS and EMITS == 0:
        write_coded(row, tile, *coded)
    return w


def update_elements(
    row: Several, coefs: Several, factors: Lanes, keys: Several, tile: Several, grad_tile: Several
) -> Several:
    """All that needs no neighbour. Returns the new weights, and what `write_state` does."""
    w, g, state, grad, master_bits = read_tile(row, coefs, factors, tile, grad_tile)
    results = apply_rule(w, g, state, coefs[Coef.RULE :])
    if EMITS != 0:
        for k in range(EMITS):
            store(row[(TARGETS >> 8 * k) & 255], TARGET_DTYPE, tile, narrow(results[k], TARGET_DTYPE))
        return w, w
    else:
        bits = draw(keys, pair_numbers(tile))
        if not KEEPS_WEIGHT:
            w = write_weight(row, tile, results[0], grad, bits)
        elif HAS_MASTER:
            store_if(as_bits(w) != as_bits(master_bits), row[Row.MASTER], Dtype.FP32, tile, w)
        return w, write_state(row, tile, state, results[1:], g, bits)


def write_weight(row: Several, tile: Several, w: Lanes, grad: Lanes, bits: Lanes) -> Lanes:
    """Returns it as it is stored, widened."""
    if MASTER_FORMAT == Master.NONE:
        weight = narrow_randomly(w, WEIGHT_DTYPE, halves(noise_for(bits, WEIGHT_NOISE), tile))
    else:
        weight, master_bits = write_master(w, WEIGHT_DTYPE, MASTER_FORMAT)

    if SKIP_UNCHANGED:
        store_if(magnitude(w) < magnitude(widen(grad, GRAD_DTYPE)), row[Row.WEIGHT], WEIGHT_DTYPE, tile, weight)
    else:
        store(row[Row.WEIGHT], WEIGHT_DTYPE, tile, weight)
    if HAS_MASTER:
        store(row[Row.MASTER], MASTER_DTYPE, tile, master_bits)
    return widen(weight, WEIGHT_DTYPE)
