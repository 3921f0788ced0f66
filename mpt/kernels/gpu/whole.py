"""The accesses to whole tiles and whole vectors. `mpt audit` finds them in machine code by this file's name."""

import triton.language as tl

from mpt.kernels.primitives import Const, Lanes


def store_whole(at: Lanes, stored: Lanes, evict: Const) -> None:
    tl.store(at, stored, cache_modifier=".cs" if evict else "")


def store_vectors(at: Lanes, stored: Lanes, mask: Lanes) -> None:
    tl.store(at, stored, mask)


def load_anywhere(at: Lanes) -> Lanes:
    return tl.load(at)


def load_rows_anywhere(at: Lanes, mask: Lanes) -> Lanes:
    return tl.load(at, mask, other=0)


# Keep the aligned loads last: the line table places a wide load some lines below its source, one for each
# register it fills.
def load_rows_aligned(at: Lanes, mask: Lanes) -> Lanes:
    return tl.load(at, mask, other=0)


def load_aligned(at: Lanes, evict: Const) -> Lanes:
    return tl.load(at, eviction_policy="evict_first" if evict else "")
