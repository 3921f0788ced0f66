"""The primitives in Triton, and the memory accesses that all its kernels share.

A tile is a tuple with the fields of `Tile`. Build it in the call that uses it, and index it: Triton turns the
constants of a tuple that is assigned or unpacked into tensors.
"""

from enum import IntEnum

import triton.language as tl

from mpt.kernels.gpu.unmasked import load_aligned, load_anywhere, store_aligned, store_vectors
from mpt.kernels.primitives import Const, Lanes, Several
from mpt.kernels.specs import Dtype
from mpt.kernels.tables import BLOCK, CHUNK, SETTING_SIZE, Row


class Tile(IntEnum):
    START = 0  # the first element's index in its tensor
    LEFT = 1  # how many elements are left from there on
    LANES = 2  # a constant
    ACCESS = 3  # a constant


class Access(IntEnum):
    WIDE = 0  # a full tile at an aligned address
    STREAMED = 1  # the same, marked to leave the cache first
    NARROW = 2  # a full tile at any address
    RAGGED = 3  # a tile that may end early
    GATHERED = 4  # for loads: START has each element's index


# Wide accesses move this many elements of every type, not a number of bytes: all streams then share one
# layout across threads, and nothing is shuffled through shared memory. A kernel may set its own.
VECTOR = 4
IN_PAIRS = False  # whether wide loads of bf16 are `load_pairs`. A kernel may set this too.


def sqrt(x: Lanes) -> Lanes:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


def div(a: Lanes, b: Lanes) -> Lanes:
    return tl.div_rn(a, b) if (a + b).dtype == tl.float32 else a / b


def as_bits(x: Lanes) -> Lanes:
    return x.to(tl.int32, bitcast=True)


def as_float(x: Lanes) -> Lanes:
    return x.to(tl.float32, bitcast=True)


def as_bits64(x: Lanes) -> Lanes:
    return x.to(tl.int64, bitcast=True)


def as_float64(x: Lanes) -> Lanes:
    return x.to(tl.float64, bitcast=True)


def double(x: Lanes) -> Lanes:
    return x.to(tl.float64)


def like(x: Lanes, value: Const) -> Lanes:
    return tl.full(x.shape, value, x.dtype)


def from_half(bits: Lanes) -> Lanes:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


def to_half(x: Lanes) -> Lanes:
    return x.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)


def single(x: Lanes) -> Lanes:
    return x.to(tl.float32).to(tl.float64)


def where(condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return tl.where(condition, a, b)


def magnitude(x: Lanes) -> Lanes:
    return tl.abs(x)


def clamp(x: Lanes, limit: Lanes) -> Lanes:
    below = tl.minimum(x, limit, propagate_nan=tl.PropagateNan.ALL)
    return tl.maximum(below, 0.0 - limit, propagate_nan=tl.PropagateNan.ALL)


def at_most(x: Lanes, limit: Const) -> Lanes:
    return tl.where(x < limit, x, limit)


def power(base: Lanes, exponent: Lanes) -> Lanes:
    result = tl.full(base.shape, 1.0, tl.float64)
    left = tl.max(exponent)
    while left > 0:
        result = tl.where((exponent & 1) != 0, result * base, result)
        base *= base
        exponent >>= 1
        left >>= 1
    return result


def misalignment(address: Lanes, dtype: Const) -> Lanes:
    return address & (VECTOR * (4 if dtype == Dtype.FP32 else 1 if dtype == Dtype.INT8 else 2) - 1)


def typed(address: Lanes, dtype: Const) -> Lanes:
    return address.to(
        tl.pointer_type(tl.float32 if dtype == Dtype.FP32 else tl.int8 if dtype == Dtype.INT8 else tl.int16)
    )


def pointers(address: Lanes, dtype: Const, tile: Several) -> Lanes:
    # The hint counts only on the pointer itself, after the offset is added. It marks the operation that
    # made the pointer, so each branch must make its own.
    first = typed(address, dtype) + tile[Tile.START]
    if tile[Tile.ACCESS] <= Access.STREAMED:
        first = tl.multiple_of(first, VECTOR * (4 if dtype == Dtype.FP32 else 1 if dtype == Dtype.INT8 else 2))
    return first + tl.arange(0, tile[Tile.LANES])


def load_pairs(address: Lanes, tile: Several) -> Lanes:
    """16-bit elements, two to an int32. Each then becomes an fp32 in one instruction, and not in two."""
    first = (typed(address, Dtype.INT16) + tile[Tile.START]).to(tl.pointer_type(tl.int32))
    # Triton gives loads of one shape one layout. In two dimensions, this does not impose its own on a ragged tile.
    at = tl.multiple_of(first, VECTOR * 2) + tl.arange(0, tile[Tile.LANES] // 2)[None, :]
    words = load_aligned(at, tile[Tile.ACCESS] == Access.STREAMED)
    return tl.reshape(tl.join(words << 16, words), (tile[Tile.LANES],)) >> 16


def load(address: Lanes, dtype: Const, tile: Several) -> Lanes:
    if tile[Tile.ACCESS] == Access.GATHERED:
        stored = tl.load(typed(address, dtype) + tile[Tile.START])
    elif tile[Tile.ACCESS] == Access.RAGGED:
        stored = tl.load(pointers(address, dtype, tile), tl.arange(0, tile[Tile.LANES]) < tile[Tile.LEFT], other=0)
    elif tile[Tile.ACCESS] == Access.NARROW:
        stored = load_anywhere(pointers(address, dtype, tile))
    elif IN_PAIRS and (dtype == Dtype.BF16 or dtype == Dtype.INT16):
        stored = load_pairs(address, tile)
    else:
        stored = load_aligned(pointers(address, dtype, tile), tile[Tile.ACCESS] == Access.STREAMED)
    return stored if dtype == Dtype.FP32 else stored.to(tl.int32)


def store(address: Lanes, dtype: Const, tile: Several, value: Lanes) -> None:
    stored = value if dtype == Dtype.FP32 else value.to(tl.int8 if dtype == Dtype.INT8 else tl.int16)
    if tile[Tile.ACCESS] == Access.RAGGED:
        tl.store(pointers(address, dtype, tile), stored, tl.arange(0, tile[Tile.LANES]) < tile[Tile.LEFT])
    else:
        store_aligned(pointers(address, dtype, tile), stored, tile[Tile.ACCESS] == Access.STREAMED)


def zeros(tile: Several) -> Lanes:
    return tl.zeros((tile[Tile.LANES],), tl.float32)


def pair_numbers(tile: Several) -> Lanes:
    """In a ragged tile, where a thread holds no neighbours, each element has its pair's number."""
    first = (tile[Tile.START] & (CHUNK - 1)).to(tl.int32) >> 1
    if tile[Tile.ACCESS] == Access.RAGGED:
        return first + (tl.arange(0, tile[Tile.LANES]) >> 1)
    else:
        return first + tl.arange(0, tile[Tile.LANES] // 2)


def halves(bits: Lanes, tile: Several) -> Lanes:
    if tile[Tile.ACCESS] == Access.RAGGED:
        return tl.where((tl.arange(0, tile[Tile.LANES]) & 1) == 0, bits, bits >> 16) & 0xFFFF
    else:
        return tl.interleave(bits & 0xFFFF, (bits >> 16) & 0xFFFF)


def larger(a: Lanes, b: Lanes) -> Lanes:
    return tl.maximum(a, b)


def smaller(a: Lanes, b: Lanes) -> Lanes:
    return tl.minimum(a, b)


def to_float(x: Lanes) -> Lanes:
    return x.to(tl.float32)


def upper(bits: Lanes) -> Lanes:
    return bits >> 16


def shortened(bits: Lanes) -> Lanes:
    """A GPU works on int32s as fast."""
    return bits


def lengthened(bits: Lanes) -> Lanes:
    return bits


def each_block(function: tl.constexpr, arguments: Several) -> Several:
    return function(*arguments)


def by_block(x: Lanes) -> Lanes:
    return tl.reshape(x, (x.shape[0] // BLOCK, BLOCK))


def by_element(x: Lanes) -> Lanes:
    return tl.reshape(x, (x.shape[0] * BLOCK,))


def block_max(x: Lanes) -> Lanes:
    return tl.max(x, 1, keep_dims=True) & -0x10000


def block_min(x: Lanes) -> Lanes:
    return tl.min(x.to(tl.uint32), 1, keep_dims=True).to(tl.int32) & 0x7FFF0000


def inside(value: Lanes, tile: Several) -> Lanes:
    if tile[Tile.ACCESS] == Access.RAGGED:
        value = tl.where(tl.arange(0, tile[Tile.LANES]) < tile[Tile.LEFT], value, 0.0)
    return value


def first_header(address: Lanes, tile: Several) -> Lanes:
    return typed(address, Dtype.INT16) + tile[Tile.START].to(tl.uint64) // BLOCK  # unsigned, it is only a shift


def load_headers(address: Lanes, tile: Several) -> Lanes:
    blocks = tl.arange(0, tile[Tile.LANES] // BLOCK)[:, None]
    at, exists = first_header(address, tile) + blocks, blocks * BLOCK < tile[Tile.LEFT]
    return (tl.load(at, exists, other=0) if tile[Tile.ACCESS] == Access.RAGGED else tl.load(at)).to(tl.int32)


def store_headers(address: Lanes, tile: Several, headers: Lanes) -> None:
    """The thread that holds a block's first element stores its header, so nothing goes through shared memory."""
    held: tl.constexpr = 1 if tile[Tile.ACCESS] == Access.RAGGED else VECTOR  # neighbours in one thread
    copies = by_element(tl.broadcast_to(headers, (tile[Tile.LANES] // BLOCK, BLOCK)))
    if held > 1:
        copies = tl.max(tl.reshape(copies, (tile[Tile.LANES] // held, held)), 1)
    lanes = tl.arange(0, tile[Tile.LANES] // held) * held
    is_first = lanes % BLOCK == 0
    if tile[Tile.ACCESS] == Access.RAGGED:
        is_first &= lanes < tile[Tile.LEFT]
    tl.store(first_header(address, tile) + lanes // BLOCK, copies.to(tl.int16), is_first)


def any_in_vector(condition: Lanes, lanes: Const) -> Lanes:
    """One value for each vector of a full tile. A thread holds all of a vector, so nothing is shuffled."""
    return tl.max(tl.reshape(condition.to(tl.int32), (lanes // VECTOR, VECTOR)), 1) != 0


def store_if(condition: Lanes, address: Lanes, dtype: Const, tile: Several, value: Lanes) -> None:
    stored = value if dtype == Dtype.FP32 else value.to(tl.int16)
    if tile[Tile.ACCESS] == Access.RAGGED:
        tl.store(pointers(address, dtype, tile), stored, condition & (tl.arange(0, tile[Tile.LANES]) < tile[Tile.LEFT]))
    else:  # a mask that differs within a vector would break up the store
        first = tl.multiple_of(
            typed(address, dtype) + tile[Tile.START],
            VECTOR * (4 if dtype == Dtype.FP32 else 1 if dtype == Dtype.INT8 else 2),
        )
        at = first + (tl.arange(0, tile[Tile.LANES] // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :])
        store_vectors(at, tl.reshape(stored, at.shape), any_in_vector(condition, tile[Tile.LANES])[:, None])


def pairwise_sum(sums: Lanes) -> Lanes:
    """Sums each row by adding neighbours. One `tl.sum` would choose its tree by warp count and alignment."""
    for _ in tl.static_range(10):
        if sums.shape[1] > 1:
            sums = tl.sum(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)), 2)
    return tl.sum(sums, 1)


def add_up(sums: Lanes) -> Lanes:
    """`pairwise_sum` of one row."""
    return tl.sum(pairwise_sum(tl.reshape(sums, (1, sums.shape[0]))))


def load_tuple(pointer: Lanes, count: Const) -> Several:
    values: Several = ()
    for k in tl.static_range(count):
        values = values + (tl.load(pointer + k),)  # noqa: RUF005
    return values


def load_setting(settings: Lanes, which: Const) -> Lanes:
    """In float64. `settings` is a pointer, or a block of pointers, to the step's settings or to a group's."""
    address = tl.load(settings + which * SETTING_SIZE + 1)
    live = tl.load(address.to(tl.pointer_type(tl.float32)), address != 0, other=0.0).to(tl.float64)
    fixed = tl.load(settings + which * SETTING_SIZE).to(tl.float64, bitcast=True)
    return tl.where(address != 0, live, fixed)


def load_settings(settings: Lanes, first: Const, end: Const) -> Several:
    values: Several = ()
    for k in tl.static_range(first, end):
        values = values + (load_setting(settings, k),)  # noqa: RUF005
    return values


def extent(row: Lanes, chunk: Lanes) -> Several:
    """A chunk's first element in its tensor (int64: tensors pass 2^31 elements) and its length (int32)."""
    start = (chunk - tl.load(row + Row.FIRST_CHUNK)) * CHUNK
    return start, tl.minimum(tl.load(row + Row.NUMEL) - start, CHUNK).to(tl.int32)
