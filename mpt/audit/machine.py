"""Machine code, in the few terms that the audit needs of either vendor's."""

import os
import re
from typing import NamedTuple


class Instruction(NamedTuple):
    registers: frozenset[int]  # the per-thread ones that it names
    jump: str | None = None  # a label at which it may go on; "" is the end of the program
    falls_through: bool = True
    calls: bool = False
    multiplies: bool = False  # in fp32
    is_contracted: bool = False  # a multiply and an add that the compiler has fused; read on NVIDIA only
    access: str = ""  # of global memory: "load", "store", "atomic", "bulk load" or "bulk store"
    bits: int = 0  # that it moves for each thread; 0 for a bulk copy, which no thread makes
    loaded: frozenset[int] = frozenset()  # the registers that a load fills
    file: str = ""  # the path of its source
    line: int = 0

    @property
    def load_bits(self) -> int:
        return self.bits if self.access == "load" else 0

    @property
    def store_bits(self) -> int:
        return self.bits if self.access == "store" else 0


class Listing(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]


class Resources(NamedTuple):
    registers: int  # for each thread
    spill_bytes: int  # for each thread


def source_files(assembly: str) -> dict[str, str]:
    """The paths that `.loc` directives refer to, by number. A `.file` gives a path, or a folder and a name."""
    found = re.findall(r'\.file\s+(\d+)\s+"(.*?)"(?:\s+"(.*?)")?', assembly)
    return {number: _unescaped(os.path.join(first, name) if name else first) for number, first, name in found}


def _unescaped(path: str) -> str:
    """LLVM writes the bytes outside ASCII as octal escapes."""
    return os.fsdecode(path.encode().decode("unicode_escape").encode("latin-1"))
