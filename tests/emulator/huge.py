"""Steps on tensors of more than 2^31 elements, of which only the last chunks are ever touched."""

import mmap

import torch

from mpt.optim.state import allocation

_CHUNKS = 4  # run of each pass


def untouched(size, dtype):
    """Zeros that take no memory until they are written. Private, so that reading them takes none either."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    return torch.frombuffer(mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE | no_reserve), dtype=dtype)


def run_only_last_programs(emulator, monkeypatch):
    """Each pass gets a program for every chunk, and the last few run. The gradients before must be zero."""
    empty_strided, fill = torch.empty_strided, allocation._fill

    def allocate_lazily(shape, strides, **options):
        if (size := torch.Size(shape).numel()) < 2**31:
            return empty_strided(shape, strides, **options)
        return untouched(size, options["dtype"]).as_strided(shape, strides)

    def fill_if_small(tensor, *arguments):
        if tensor.numel() < 2**31:  # the others start as zeros, and writing them would take their memory
            fill(tensor, *arguments)

    def run(launch):
        named = dict(zip(launch.kernel.src.signature, launch.arguments, strict=True))
        if "first" not in named:
            return emulator.execute(launch)
        if "partials" in named:
            named["partials"][named["first"] : named["end"]][:-_CHUNKS] = 0.0
        named["programs"] = grid = named["end"] - named["first"]
        emulator.execute(launch._replace(programs=grid, arguments=tuple(named.values())), range(grid)[-_CHUNKS:])

    monkeypatch.setattr(torch, "empty_strided", allocate_lazily)
    monkeypatch.setattr(allocation, "_fill", fill_if_small)
    monkeypatch.setattr(emulator, "run", run)
