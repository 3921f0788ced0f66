"""The Newton-Schulz iteration, which orthogonalises Muon's updates: a `MatrixFunction`."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

_GAINS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


class NewtonSchulz(NamedTuple):
    """A group's options for it."""

    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    matrices: str | None = None

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "NewtonSchulz":
        coefficients, eps, steps, adjust, matrices = (group.get(key, cls._field_defaults[key]) for key in cls._fields)
        try:
            a, b, c = map(float, coefficients)
        except (TypeError, ValueError):
            a = b = c = math.nan
        if not math.isfinite(a + b + c):
            raise ValueError(f"Invalid ns_coefficients: {coefficients!r}; pass exactly 3 finite numbers")
        if not isinstance(eps, numbers.Real) or not 0 <= float(eps) < math.inf:
            raise ValueError(f"Invalid eps: {eps!r}; use a finite number of at least 0")
        if not isinstance(steps, numbers.Integral) or not 0 <= int(steps) < 100:
            raise ValueError(f"Invalid ns_steps: {steps!r}; use a whole number less than 100")
        if adjust not in tuple(_GAINS):
            raise ValueError(f"Invalid adjust_lr_fn: {adjust!r} is not supported; use one of {list(_GAINS)}")
        if matrices not in (None, "batch", "flatten"):
            raise ValueError(f"Invalid matrices: {matrices!r}; use 'batch' or 'flatten'")
        return cls((a, b, c), float(eps), int(steps), adjust, matrices)

    def matrix_shape(self, shape: torch.Size, name: str = "a parameter") -> tuple[int, int]:
        if len(shape) < 2:
            raise ValueError(
                f"{name} has shape {tuple(shape)}, and Muon needs matrices; put it in a group with use_muon=False"
            )
        if len(shape) > 2 and self.matrices is None:
            raise ValueError(
                f"{name} has shape {tuple(shape)}; say in its group which matrices it holds, with matrices='batch' "
                "(the last two dimensions) or matrices='flatten' (all but the first are joined), or use_muon=False"
            )
        return (shape[0], shape[1:].numel()) if self.matrices == "flatten" else (shape[-2], shape[-1])

    def matrix_dims(self, shape: torch.Size) -> int:
        return 2 if self.matrices == "batch" else len(shape)

    def gain(self, shape: torch.Size) -> float:
        """What the learning rate is multiplied by."""
        return _GAINS[self.adjust_lr_fn](*self.matrix_shape(shape)) if shape.numel() else 1.0

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        result = x.detach().to(torch.bfloat16, copy=True)
        if x.numel():
            self.apply_(result, self.matrix_shape(x.shape), self.workspace(x.numel(), x.device))
        return result.to(x.dtype)

    def workspace(self, elements: int, device: torch.device) -> list[torch.Tensor]:
        """One buffer in bf16, and four in the dtype of the products."""
        dtypes = (torch.bfloat16, *[_product_dtype(device)] * 4)
        return [torch.empty(elements, dtype=dtype, device=device) for dtype in dtypes]

    def apply_(self, matrices: torch.Tensor, shape: tuple[int, int], workspace: list[torch.Tensor]) -> None:
        (a, b, c), (short, long) = self.ns_coefficients, sorted(shape)
        count, (in_bf16, *buffers) = matrices.numel() // (short * long), workspace

        def view(buffer: torch.Tensor, *sizes: int) -> torch.Tensor:
            return buffer[: math.prod(sizes)].view(sizes)

        def as_wide(buffer: torch.Tensor) -> torch.Tensor:
            """With no more rows than columns."""
            return view(buffer, count, *shape).mT if shape[0] > shape[1] else view(buffer, count, *shape)

        def rounded(x: torch.Tensor) -> torch.Tensor:
            return x if x.dtype == torch.bfloat16 else x.copy_(view(in_bf16, *x.shape).copy_(x))

        view(in_bf16, *matrices.shape).copy_(matrices)
        x, gram, polynomial = as_wide(in_bf16), *(view(buffer, count, short, short) for buffer in buffers[2:])
        with torch.autocast(matrices.device.type, enabled=False):
            x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=self.eps))
            x = as_wide(buffers[1]).copy_(x)
            for step in range(self.ns_steps):
                rounded(torch.bmm(x, x.mT, out=gram))
                rounded(torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial))
                x = rounded(torch.baddbmm(x, polynomial, x, beta=a, out=view(buffers[step % 2], count, short, long)))
        as_wide(in_bf16).copy_(x)
        matrices.copy_(view(in_bf16, *matrices.shape))


def _product_dtype(device: torch.device) -> torch.dtype:
    """Where oneDNN has no bf16 products, fp32 ones are tens of times faster. Each result is still rounded to bf16."""
    if device.type != "cpu" or (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return torch.bfloat16
    return torch.float32
