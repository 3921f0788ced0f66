"""Machine code, in the few terms that the audit needs of either vendor's."""

from typing import NamedTuple


class Instruction(NamedTuple):
    registers: frozenset[int]  # the per-thread ones that it names
    jump: str | None = None  # a label at which it may go on; "" is the end of the program
    falls_through: bool = True
    calls: bool = False
    multiplies: bool = False  # in fp32
    load_bits: int = 0  # from global memory, for each thread
    store_bits: int = 0
    loaded: frozenset[int] = frozenset()  # the registers that such a load fills
    file: str = ""  # of its source, without the folder
    line: int = 0


class Listing(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]


class Resources(NamedTuple):
    registers: int  # for each thread
    spill_bytes: int  # for each thread
