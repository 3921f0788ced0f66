"""The update of one tile of elements: load, apply the rule, store. A back end says what a tile is."""

from typing import Any

from mpt.kernels.formats import narrow_randomly, read_master, widen, write_master
from mpt.kernels.layout import (
    COARSE,
    FACTOR,
    FP32,
    GRAD,
    LIMIT,
    MASTER,
    MOMENT,
    NOWHERE,
    RULE_COEF,
    UNSCALE,
    WEIGHT,
    Variant,
)
from mpt.kernels.noise import MOMENT_NOISE, WEIGHT_NOISE, draw, noise_for
from mpt.kernels.primitives import (
    PER_VARIANT,
    Lanes,
    Several,
    clamp,
    load,
    load_factors,
    magnitude,
    positions,
    store,
    store_if,
    where,
)

apply_rule = GRAD_DTYPE = WEIGHT_DTYPE = MASTER_FORMAT = EXTRA_DTYPE = MOMENTS = PER_VARIANT
STATE_DTYPE = HAS_EXTRA = SCALES = CLAMPS = HAS_UNITS = SPARES = PER_VARIANT


def constants(variant: Variant) -> dict[str, Any]:
    return {
        "apply_rule": variant.rule.apply,
        "GRAD_DTYPE": variant.grad,
        "WEIGHT_DTYPE": variant.weight,
        "MASTER_FORMAT": variant.master,
        "EXTRA_DTYPE": variant.streams.get(MASTER, FP32),
        "HAS_EXTRA": MASTER in variant.streams,
        "STATE_DTYPE": variant.state,
        "MOMENTS": variant.rule.moments,
        "SCALES": variant.rule.scales,
        "CLAMPS": variant.clamps,
        "HAS_UNITS": variant.units,
        "REPORTS": variant.rule.reports,
        "SPARES": variant.rule.spares,
    }


def update_tile(
    row: Several, coefs: Several, factors: Lanes, keys: Several, tile: Several, grad_tile: Several
) -> Lanes:
    """Returns the new fp32 weights. The gradient has a tile of its own because it may be less aligned.

    `keys` are the chunk's `noise.chunk_keys`. The compilers drop whatever the result does not depend on.
    """
    factor = load_factors(factors, row, tile) if HAS_UNITS else coefs[FACTOR]
    grad = load(row[GRAD], GRAD_DTYPE, grad_tile)
    weight = load(row[WEIGHT], WEIGHT_DTYPE, tile)
    extra = load(row[MASTER], EXTRA_DTYPE, tile) if HAS_EXTRA else weight
    moments: Several = ()
    for k in range(MOMENTS):
        moments = moments + (widen(load(row[MOMENT + k], STATE_DTYPE, tile), STATE_DTYPE),)  # noqa: RUF005

    g = widen(grad, GRAD_DTYPE)
    if SCALES:
        g = g * coefs[UNSCALE]
    if CLAMPS:
        g = clamp(g, coefs[LIMIT])
    if HAS_UNITS:
        g = g * factor * where(factor < 0.0, -(2.0**-80), 1.0)  # undoes `decisions.pack_factor`
    if SCALES:
        g = g * coefs[COARSE] * coefs[FACTOR]
    w = read_master(weight, extra, WEIGHT_DTYPE, MASTER_FORMAT)
    w, moments = apply_rule(w, g, moments, coefs[RULE_COEF:])
    bits = draw(keys, positions(tile))
    if MASTER_FORMAT == NOWHERE:
        weight = narrow_randomly(w, WEIGHT_DTYPE, noise_for(bits, WEIGHT_NOISE))
    else:
        weight, extra = write_master(w, WEIGHT_DTYPE, MASTER_FORMAT)

    if SPARES:
        store_if(magnitude(w) < magnitude(widen(grad, GRAD_DTYPE)), row[WEIGHT], WEIGHT_DTYPE, tile, weight)
    else:
        store(row[WEIGHT], WEIGHT_DTYPE, tile, weight)
    if HAS_EXTRA:
        store(row[MASTER], EXTRA_DTYPE, tile, extra)
    for k in range(MOMENTS):
        store(
            row[MOMENT + k],
            STATE_DTYPE,
            tile,
            narrow_randomly(moments[k], STATE_DTYPE, noise_for(bits, MOMENT_NOISE + k)),
        )
    return widen(weight, WEIGHT_DTYPE)
