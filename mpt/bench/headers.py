"""Reads tensor shapes from the header of a safetensors file. The data is never read, and need not be there."""

import json
from pathlib import Path
from typing import Any

from mpt.bench import model_folder
from mpt.reporting.errors import UsageError

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 64  # torch's operators refuse more


def read_shapes(path: Path) -> list[tuple[int, ...]]:
    """The shapes of the floating-point tensors that have elements, in one file or in a model's folder."""
    shapes = []
    for file in model_folder.weight_files(path) if path.is_dir() else [path]:
        try:
            shapes += _trainable(_header(file))
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from error
        except ValueError as error:
            raise UsageError(f"{file} is not a safetensors file: {error}") from error
    if not shapes:
        raise UsageError(f"--workload {path} holds no floating-point tensor with elements")
    if (most := max(map(len, shapes))) > _MAX_DIMENSIONS:
        raise UsageError(
            f"--workload {path} has a tensor of {most} dimensions, and torch computes with at most "
            f"{_MAX_DIMENSIONS}; reshape it"
        )
    return shapes


def _header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(_LENGTH_BYTES)
        if len(start) < _LENGTH_BYTES:
            raise ValueError(f"it has only {len(start)} bytes")
        if start == b"version ":
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        length = int.from_bytes(start, "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError("it does not start with the length of a header")
        text = file.read(length)
    if len(text) < length:
        raise ValueError(f"its header is cut off after {len(text)} of {length} bytes")
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its header is not JSON ({error})") from error
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    return header


def _trainable(header: dict[str, Any]) -> list[tuple[int, ...]]:
    shapes = []
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        match entry:
            case {"dtype": str(dtype), "shape": list(shape)} if all(type(n) is int and n >= 0 for n in shape):
                if dtype.startswith(("F", "BF")) and all(shape):
                    shapes.append(tuple(shape))
            case _:
                raise ValueError(f"tensor {name!r} lacks a valid dtype or shape")
    return shapes
