"""The tables through which the host talks to the kernels. Each enum names the columns of one, for both back ends."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

# Tensors are cut into chunks: the unit of work, and of the fixed reduction tree. Changing the size changes
# the last bits of norms. At 8192, table look-ups and the final reduction are a small part of a chunk's cost.
CHUNK = 8192

BLOCK = 32  # 8-bit moments have a header for each run of so many elements of a tensor

# As a gradient's address: leave this tensor alone. Zero will not do, since empty tensors have that address.
ABSENT = -1


class Row(IntEnum):
    """`Tables.rows`, int64, one row for each tensor."""

    NUMEL = 0
    FIRST_CHUNK = 1
    GROUP = 2  # where its group's settings begin in `Tables.settings`
    RULE = 3  # which launch of `decide` prepares its coefficients
    POSITION = 4  # its entry of the status, counted from `Status.BLAME`
    NOISE = 5  # the tensor's key in the noise of stochastic rounding
    # A unit is a run of UNIT elements that is clipped as one. Its factor is entry FIRST_UNIT + u of `Tables.factors`.
    # If FIRST_PIECE is not ABSENT, units are too long for one program. Then the sums over the part of unit u that
    # lies in the tensor's chunk c go to row FIRST_PIECE + c + u of `Tables.pieces`, and the engine adds them up.
    UNIT = 6
    FIRST_UNIT = 7
    FIRST_PIECE = 8
    SUMS = 9  # where its reductions' results begin in `Tables.sums`
    # The rest are addresses, up to the rule's own columns.
    GRAD = 10
    WEIGHT = 11  # what an update writes
    REFERENCE = 12  # what adaptive clipping measures against
    MASTER = 13  # a remainder or a full fp32 copy
    STEP = 14  # an fp32 count, or 0 for none
    STATE = 15  # the first of the rule's streams; see `Rule` for what follows


class Axis(IntEnum):
    """A dimension of a tensor, in a row's columns from `Rule.axis_column` on: first the last one, then the one before.

    Element e belongs to entry e // (LENGTH * STRIDE) * STRIDE + e % STRIDE of a value that is summed over it.
    """

    LENGTH = 0
    STRIDE = 1
    PER_LENGTH = 2  # the bits of the float64 1 / LENGTH
    PER_STRIDE = 3
    SHORT_PER_LENGTH = 4  # 2^31 // min(LENGTH, CHUNK)
    SHORT_PER_STRIDE = 5
    COUNT = 6


def axis_columns(length: int, stride: int) -> list[int]:
    inverses = struct.unpack("2q", struct.pack("2d", 1 / length, 1 / stride))
    return [length, stride, *inverses, 2**31 // min(length, CHUNK), 2**31 // min(stride, CHUNK)]


class Band(IntEnum):
    """One program's share of the sums over a dimension, int64: LINES lines of WIDTH elements, PITCH apart.

    It adds the lines to each other, which gives WIDTH partial sums *down*. If a line's elements are neighbours, it can
    also add up each line, which gives LINES partial sums *across*.
    """

    OWNER = 0  # as in `Tables.owners`
    START = 1
    WIDTH = 2
    LINES = 3
    PITCH = 4
    DOWN = 5  # where in their scratch those sums go
    ACROSS = 6
    # Short lines are gathered into one long one, whose element i is at START + i + (PHASE + i) // PITCH * GAP.
    PHASE = 7
    GAP = 8
    COUNT = 9


class Parts(IntEnum):
    """A run of WIDTH sums at START in their scratch, int64. Each is in PARTS partial sums, PITCH apart."""

    START = 0
    WIDTH = 1
    PARTS = 2
    PITCH = 3
    COUNT = 4


PARTS_WIDTH = 1024  # at most


class Coef(IntEnum):
    """`Tables.coefs`, fp32, one row for each tensor: all that `decide` tells `update`."""

    ACTIVE = 0
    STEP = 1
    UNSCALE = 2
    LIMIT = 3
    COARSE = 4  # COARSE * FACTOR is the global clip's factor, which may be too small for one fp32
    FACTOR = 5
    RULE = 6  # the first of the rule's own


# `Tables.settings` is a flat int64 array: the step's settings, then each group's. A setting is a pair: the bits of a
# float64, and an address. If that is not zero, the fp32 value there is read in place of the float64, on the device.
SETTING_SIZE = 2


class StepSetting(IntEnum):
    SCALE = 0
    OVERFLOW = 1  # not zero: skip, whatever is measured
    ON_NONFINITE = 2
    HAS_NORM = 3
    GIVEN_NORM = 4
    MAX_NORM = 5
    ORDER = 6
    SKIP_NORM = 7
    COUNT = 8


class GroupSetting(IntEnum):
    SIGN = 0
    CLIP_VALUE = 1
    RATIO = 2  # a unit's norm is held to RATIO * max(its weights' norm, FLOOR)
    FLOOR = 3
    HYPER = 4  # the first of the rule's hyperparameters


class OnNonfinite(IntEnum):
    """What a norm that is not finite leads to."""

    IGNORE = 0
    SKIP = 1
    NO_CLIP = 2
    SKIP_UNLESS_CLIPPING = 3  # as NO_CLIP; and any call that clips nothing is skipped


class Partial(IntEnum):
    """`Tables.partials`, float64, one row for each chunk.

    For a norm of another order p than 2, they are a value M and a sum S, and the chunk's norm is M * S ** (1 / p).
    """

    RAW = 0  # the sum of squares
    CLIPPED = 1  # the same after the clips by value and by units, which is what the global clip sees
    COUNT = 2


class Piece(IntEnum):
    """`Tables.pieces`, float64: sums of squares over a part of a long unit."""

    GRAD = 0
    CLAMPED_GRAD = 1
    REFERENCE = 2
    COUNT = 3


class Segment(IntEnum):
    """A run of chunks that `sum_segments` adds up, int64."""

    FIRST = 0
    END = 1
    COUNTED = 2  # whether its sum counts on this rank
    COUNT = 3


class Verdict(IntEnum):
    """`Tables.verdict`, float64: what the first launch of `decide` concludes for the whole step."""

    SKIP = 0
    UNSCALE = 1
    FACTOR = 2
    COUNT = 3


class Status(IntEnum):
    """`Tables.status`, int64."""

    SKIPPED = 0
    SKIPS = 1
    STREAK = 2
    ALARMS = 3  # how often STREAK has reached ALARM_STREAK
    NONFINITE = 4  # the step was skipped for an overflow; or a rule that `flags_nonfinite` has written such a value
    BLAME = 5  # from here on, for each `Row.POSITION`: the value of SKIPS when that tensor last caused one


ALARM_STREAK = 32  # A scaler falls from its highest scale to its lowest in 24 skips, so more is a fault.


class Span(NamedTuple):
    """The chunks from `first` up to `end`, which one launch covers."""

    first: int
    end: int
    elements: int


@dataclass(frozen=True)
class Tables:
    """One device's share of a step. `rows` and `coefs` are equally wide, so one offset finds a tensor in both."""

    rows: torch.Tensor
    coefs: torch.Tensor
    owners: torch.Tensor  # int32: for each chunk, the offset of its tensor's row, in elements
    settings: torch.Tensor
    partials: torch.Tensor
    pieces: torch.Tensor
    factors: torch.Tensor  # fp32, with BLOCK spare entries at the end
    reduced: torch.Tensor  # float64: for each chunk, a column for each of its rule's reductions
    sums: torch.Tensor  # the same for whole tensors
    verdict: torch.Tensor
    status: torch.Tensor
    norm: torch.Tensor  # fp32, 0-dim
