"""`quantization` on flat torch tensors, in pieces: for checkpoints, and for moments that change their format."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import torch

from mpt.kernels import eager, quantization
from mpt.kernels.quantization import NEAREST
from mpt.kernels.slots import Coding
from mpt.kernels.tables import BLOCK

_NAMES: tuple[str, ...] = ("decode", "split", "log_header", "encode_log", "decode_log")
_NAMES += ("beside_square", "inverse_root", "ratio_size", "relative_header", "inverse_step", "encode_relative")
_shared = SimpleNamespace(**{name: eager.specialize(getattr(quantization, name)) for name in _NAMES})
_SCALE_STEP = 1 << 5  # between two neighbouring headers of the relative code

FlatTensors = Sequence[torch.Tensor]


def _pieces(codes: torch.Tensor) -> Iterator[tuple[slice, slice]]:
    """For each piece, the slice of its elements and the slice of its blocks' headers."""
    size = eager.piece_size(codes)
    return ((slice(at, at + size), slice(at // BLOCK, (at + size) // BLOCK)) for at in range(0, len(codes), size))


def _by_block(flat: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def _fill(target: torch.Tensor, blocks: torch.Tensor) -> None:
    target.copy_(blocks.view(-1)[: len(target)])


def decode_moments(codes: FlatTensors, headers: FlatTensors, codings: Sequence[int], floats: FlatTensors) -> None:
    for elements, blocks in _pieces(codes[0]):
        block_codes = [_by_block(each[elements].int()) for each in codes]
        block_headers = [each[blocks, None].to(codes[0].device, torch.int32) for each in headers]
        for k, coding in enumerate(codings):
            _fill(floats[k][elements], _shared.decode(block_codes, block_headers, k, coding))


def encode_moments(
    floats: Sequence[torch.Tensor | None], codings: Sequence[int], codes: FlatTensors, headers: FlatTensors
) -> None:
    """Rounds to nearest; None is all zeros. A block that `decode_moments` gave comes back with the same values."""
    for elements, blocks in _pieces(codes[0]):
        zeros = torch.zeros_like(codes[0][elements])
        values = [
            _by_block((zeros if each is None else each[elements]).to(zeros.device, torch.float32)) for each in floats
        ]
        found = {
            k: _log(values[k], coding == Coding.SIGNED) for k, coding in enumerate(codings) if coding >= Coding.SQUARE
        }
        for k, coding in enumerate(codings):
            code, header = found.get(k) or _relative(values[k], _shared.decode_log(*found[coding], False))
            _fill(codes[k][elements], code)
            _fill(headers[k][blocks], header)


def _exact_if_possible(
    headers: FlatTensors, encode: Callable[[torch.Tensor], torch.Tensor], is_exact: Callable[..., torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first header suits any block. But rounding may have moved a block's extremes just past the limit of the
    header that it was coded with, so its neighbours are tried too."""
    header = headers[0]
    for other in headers[1:]:
        header = torch.where(is_exact(encode(other), other).all(1, keepdim=True), other, header)
    return encode(header), header


def _log(values: torch.Tensor, signed: bool) -> tuple[torch.Tensor, torch.Tensor]:
    parts = _shared.split(values, torch.ones_like(values))  # none is idle
    return _exact_if_possible(
        [_shared.log_header(parts, signed, finer) for finer in (0, 1)],
        lambda header: _shared.encode_log(parts, header, NEAREST, signed),
        lambda code, header: _shared.decode_log(code.to(torch.int8).int(), header, signed) == values,
    )


def _relative(values: torch.Tensor, squares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    ratios = _shared.beside_square(values, squares) * _shared.inverse_root(squares.view(torch.int32))
    header = _shared.relative_header(_shared.ratio_size(ratios))
    return _exact_if_possible(
        [header, header - _SCALE_STEP, header + _SCALE_STEP],
        lambda header: _shared.encode_relative(ratios, _shared.inverse_step(header), NEAREST),
        lambda code, header: code.to(torch.int8) * (header << 16).view(torch.float32) == ratios,
    )
