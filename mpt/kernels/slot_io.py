"""Loads and stores a tile's state, in whatever coding each slot has. Shared code; see `primitives`.

A header depends on all of its block, so 8-bit slots are stored in stages. Between two of them, the headers of all of
the tile's blocks are worked out together.
"""

# Triton cannot unpack a tuple into another.
# ruff: noqa: RUF005

from mpt.kernels.formats import narrow_randomly, widen
from mpt.kernels.noise import STATE_NOISE, noise_for
from mpt.kernels.primitives import (
    PER_VARIANT,
    Const,
    Lanes,
    Several,
    as_bits,
    by_block,
    by_element,
    each_block,
    halves,
    inside,
    load,
    load_along,
    load_headers,
    store,
    store_headers,
    store_if,
)
from mpt.kernels.quantization import (
    beside_square,
    decode,
    encode_log,
    encode_relative,
    inverse_root,
    inverse_step,
    log_header,
    ratio_size,
    relative_header,
    round_size,
    split,
)
from mpt.kernels.slots import Coding
from mpt.kernels.specs import Dtype
from mpt.kernels.tables import Axis, Row

SLOTS = STATE_STREAMS = AXES = PER_VARIANT
CHANGES_OFTEN = PER_VARIANT  # a bit for each slot
# Triton takes no tuple as a constant, so each of these packs a byte for each of the state's streams.
STATE_DTYPES = CODINGS = LOADED = PER_VARIANT
BROADCAST = PER_VARIANT  # 1 or 2 for one that lacks the last dimension or the one before it


def axis_of(row: Several, column: Const) -> Several:
    return row[column : column + Axis.COUNT]


def read_state(row: Several, tile: Several, unused: Lanes) -> Several:
    """The state's streams in fp32, with `unused` in place of those that this pass does not need."""
    stored: Several = ()
    headers: Several = ()
    for k in range(STATE_STREAMS):
        if (LOADED >> 8 * k) & 255 == 0:
            stored, headers = stored + (unused,), headers + (unused,)
        elif (BROADCAST >> 8 * k) & 255 != 0:
            axis = axis_of(row, AXES + (((BROADCAST >> 8 * k) & 255) - 1) * Axis.COUNT)
            stored, headers = stored + (load_along(row[Row.STATE + k], axis, tile),), headers + (unused,)
        elif (STATE_DTYPES >> 8 * k) & 255 == Dtype.INT8:
            stored = stored + (by_block(load(row[Row.STATE + k], Dtype.INT8, tile)),)
            headers = headers + (load_headers(row[Row.STATE + STATE_STREAMS + k], tile),)
        else:
            bits = load(row[Row.STATE + k], (STATE_DTYPES >> 8 * k) & 255, tile)
            stored, headers = stored + (widen(bits, (STATE_DTYPES >> 8 * k) & 255),), headers + (unused,)
    state: Several = ()
    for k in range(STATE_STREAMS):
        if (LOADED >> 8 * k) & 255 != 0 and (STATE_DTYPES >> 8 * k) & 255 == Dtype.INT8:
            state = state + (by_element(decode(stored, headers, k, (CODINGS >> 8 * k) & 255)),)
        else:
            state = state + (stored[k],)
    return state


def slot_noise(bits: Lanes, k: Const, tile: Several) -> Lanes:
    return halves(noise_for(bits, STATE_NOISE + k), tile)


def write_state(row: Several, tile: Several, old: Several, state: Several, g: Lanes, bits: Lanes) -> Several:
    """Stores the float slots, and returns what `write_coded` needs for the others. `bits` are the tile's noise."""
    values: Several = ()
    for k in range(SLOTS):
        if (CHANGES_OFTEN >> k) & 1 == 0:
            store_if(as_bits(old[k]) != as_bits(state[k]), row[Row.STATE + k], Dtype.FP32, tile, state[k])
            values = values + (g,)  # only to keep the others in their places
        elif (STATE_DTYPES >> 8 * k) & 255 != Dtype.INT8:
            rounded = narrow_randomly(state[k], (STATE_DTYPES >> 8 * k) & 255, slot_noise(bits, k, tile))
            store(row[Row.STATE + k], (STATE_DTYPES >> 8 * k) & 255, tile, rounded)
            values = values + (g,)
        elif (CODINGS >> 8 * k) & 255 >= Coding.SQUARE:
            values = values + (split(by_block(inside(state[k], tile)), by_block(g)),)
        else:
            values = values + (by_block(inside(beside_square(state[k], state[(CODINGS >> 8 * k) & 255]), tile)),)
    return values, bits


def write_coded(row: Several, tile: Several, values: Several, bits: Lanes) -> None:
    headers: Several = ()
    for k in range(SLOTS):
        if (CODINGS >> 8 * k) & 255 >= Coding.SQUARE:
            headers = headers + (log_header(values[k], (CODINGS >> 8 * k) & 255 == Coding.SIGNED, 0),)
            store_headers(row[Row.STATE + STATE_STREAMS + k], tile, headers[k])
        else:
            headers = headers + (bits,)
    ratios = each_block(write_log_codes, (row, tile, values, headers, bits))
    for k in range(SLOTS):
        if (CODINGS >> 8 * k) & 255 < Coding.FP32:
            header = relative_header(ratios[k][1])
            store_headers(row[Row.STATE + STATE_STREAMS + k], tile, header)
            each_block(write_relative_codes, (row, tile, k, ratios[k][0], inverse_step(header), bits))


def rounded_square(tile: Several, values: Several, headers: Several, bits: Lanes, k: Const) -> Lanes:
    """The compilers work this out only once, for its own code and for all moments beside it."""
    return round_size(values[k], headers[k], by_block(slot_noise(bits, k, tile)), 1)


def write_log_codes(row: Several, tile: Several, values: Several, headers: Several, bits: Lanes) -> Several:
    """Returns, for each slot that has the relative code, its ratio to the root of its square, and that ratio's size."""
    ratios: Several = ()
    for k in range(SLOTS):
        if (CODINGS >> 8 * k) & 255 >= Coding.SQUARE:
            noise = by_block(slot_noise(bits, k, tile))
            code = encode_log(values[k], headers[k], noise, (CODINGS >> 8 * k) & 255 == Coding.SIGNED)
            store(row[Row.STATE + k], Dtype.INT8, tile, by_element(code))
        if (CODINGS >> 8 * k) & 255 < Coding.FP32:
            ratio = values[k] * inverse_root(rounded_square(tile, values, headers, bits, (CODINGS >> 8 * k) & 255))
            ratios = ratios + ((ratio, ratio_size(ratio)),)
        else:
            ratios = ratios + (bits,)
    return ratios


def write_relative_codes(row: Several, tile: Several, k: Const, ratio: Lanes, inverse: Lanes, bits: Lanes) -> Several:
    code = encode_relative(ratio, inverse, by_block(slot_noise(bits, k, tile)))
    store(row[Row.STATE + k], Dtype.INT8, tile, by_element(code))
    return (code,)
