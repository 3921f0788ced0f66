"""The registers of the threads that run together, and closures that read and write an operand."""

import numpy as np

from tests.emulator import poison
from tests.emulator.errors import Unsupported
from tests.emulator.parser import Register

WARP = 32


class Threads(dict):
    """Maps a register's name to its value: one for each thread, or one for all."""

    def __init__(self, programs, memory, shared):
        """`programs` says for each thread whose shared memory it sees."""
        self.programs, self.memory, self.shared = programs, memory, shared
        self.count = len(programs)

    def __missing__(self, name):
        return None

    def spread(self, value):
        """With one value for each thread."""
        return value if value.shape[-1] == self.count else value.repeat(self.count, -1)


class Subset(Threads):
    """Those threads that took one side of a branch."""

    def __init__(self, whole, members):
        super().__init__(whole.programs[members], whole.memory, whole.shared)
        self._whole, self._members = whole, members

    def __missing__(self, name):
        value = self._whole[name]
        if value is not None and value.shape[-1] > 1:
            value = poison.simplified(value[..., self._members])
        self[name] = value
        return value

    def write_back(self, registers):
        for name, dtype, _ in registers:
            new, old = self[name], self._whole[name]
            old = poison.undefined(dtype) if old is None else old
            merged = np.empty((*(old.shape[:-1] or new.shape[:-1]), self._whole.count), dtype)
            merged[...] = old
            merged[..., self._members] = new
            self._whole[name] = poison.simplified(merged)


def reader(operand, dtype):
    if isinstance(operand, int):
        constant = np.array([operand % 2**64], "u8").astype(dtype)
        return lambda threads: constant
    if isinstance(operand, list):
        return _packer(operand, dtype)
    if not isinstance(operand, Register) or operand.dtype.itemsize < dtype.itemsize:
        raise Unsupported(f"unknown operand {operand}")
    name, unwritten = operand.name, poison.undefined(operand.dtype)
    if operand.negated:
        plain = reader(operand._replace(negated=False), dtype)
        return lambda threads: ~plain(threads)
    if operand.dtype == dtype:
        return lambda threads: unwritten if (value := threads[name]) is None else value
    convert = np.ndarray.view if operand.dtype.itemsize == dtype.itemsize else np.ndarray.astype
    return lambda threads: convert(unwritten if (value := threads[name]) is None else value, dtype)


def writer(operand, dtype, guard=None):
    """Threads for which `guard` is false keep what they had."""
    if operand == "_":
        return lambda threads, value: None
    if isinstance(operand, list):
        return _unpacker(operand, dtype, guard)
    if not isinstance(operand, Register) or operand.dtype.itemsize < dtype.itemsize:
        raise Unsupported(f"unknown operand {operand}")
    name, stored = operand.name, operand.dtype
    convert = np.ndarray.view if stored.itemsize == dtype.itemsize else np.ndarray.astype

    def write(threads, value):
        threads[name] = value if value.dtype is stored else convert(value, stored)

    if guard is None:
        return write
    allowed, previous = reader(guard, guard.dtype), reader(operand, stored)

    def write_some(threads, value):
        threads[name] = poison.simplified(np.where(allowed(threads), convert(value, stored), previous(threads)))

    return write_some


def _packer(operands, dtype):
    part = np.dtype(f"u{dtype.itemsize // len(operands)}")
    parts = [(reader(operand, part), 8 * part.itemsize * k) for k, operand in enumerate(operands)]
    return lambda threads: sum(read(threads).astype(dtype) << by for read, by in parts)


def _unpacker(operands, dtype, guard):
    part = np.dtype(f"u{dtype.itemsize // len(operands)}")
    parts = [(writer(operand, part, guard), 8 * part.itemsize * k) for k, operand in enumerate(operands)]

    def write(threads, value):
        for write_part, by in parts:
            write_part(threads, (value >> by).astype(part))

    return write
