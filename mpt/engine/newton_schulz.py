"""The Newton-Schulz iteration, a `MatrixFunction` behind Muon and `mpt.orthogonalize`."""

import contextlib
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from mpt.kernels.compiler.tracers import RuleError, Tracer, with_gain

Triple = tuple[float, float, float]
COEFFICIENTS, STEPS, EPS = (3.4445, -4.7750, 2.0315), 5, 1e-7

_GAINS: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys((None, "original"), lambda rows, columns: math.sqrt(max(1, rows / columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def _triple(value: Any) -> Triple:
    a, b, c = map(float, value.tolist() if isinstance(value, torch.Tensor) else value)
    if not math.isfinite(a + b + c):
        raise ValueError
    return a, b, c


def count_of_triples(coefficients: Any) -> int | None:
    """If they are one triple for each step."""
    with contextlib.suppress(TypeError, ValueError, LookupError):
        _triple(coefficients[0])
        return len(coefficients)
    return None


def _schedule(coefficients: Any, steps: Any, prefix: str) -> tuple[Triple, ...]:
    """One triple for each step, checked. Without `steps` there are as many as triples, or else `STEPS`."""
    count = count_of_triples(coefficients)
    steps = (count or STEPS) if steps is None else steps
    if not isinstance(steps, numbers.Integral) or not 0 <= int(steps) < 100:
        raise ValueError(f"Invalid {prefix}steps: {steps!r}; use a whole number less than 100")
    if count not in (None, steps):
        raise ValueError(
            f"Invalid {prefix}steps: {steps}, beside {count} triples in {prefix}coefficients; "
            f"pass one triple for each step, or set {prefix}steps={count}"
        )
    try:
        return tuple(map(_triple, coefficients)) if count else (_triple(coefficients),) * int(steps)
    except (TypeError, ValueError):
        raise ValueError(
            f"Invalid {prefix}coefficients: {coefficients!r}; pass exactly 3 finite numbers, or 3 for each step"
        ) from None


def _checked_eps(eps: Any) -> float:
    if not isinstance(eps, numbers.Real) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"Invalid eps: {eps!r}; use a finite number of at least 0")
    return float(eps)


def _checked_split(sizes: Any) -> tuple[int, ...]:
    with contextlib.suppress(TypeError, ValueError):
        if min(split := tuple(map(operator.index, sizes))) > 0:
            return split
    raise ValueError(
        f"Invalid split_sizes: {sizes!r}; pass a positive whole number for each part, such as (1, 1, 1) for thirds"
    )


class NewtonSchulz(NamedTuple):
    """Its options, checked."""

    schedule: tuple[Triple, ...] = (COEFFICIENTS,) * STEPS
    eps: float = EPS
    gain_of: Callable[[int, int], float] = _GAINS[None]  # of a matrix's rows and columns
    matrices: str | None = None
    split: tuple[int, ...] = (1,)  # the proportions in which a matrix's rows are cut into separate matrices

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "NewtonSchulz":
        """From a group of Muon's."""
        adjust, matrices, sizes = map(group.get, ("adjust_lr_fn", "matrices", "split_sizes"))
        if adjust not in tuple(_GAINS):
            raise ValueError(f"Invalid adjust_lr_fn: {adjust!r} is not supported; use one of {list(_GAINS)}")
        if matrices not in (None, "batch", "flatten"):
            raise ValueError(f"Invalid matrices: {matrices!r}; use 'batch' or 'flatten'")
        schedule = _schedule(group.get("ns_coefficients", COEFFICIENTS), group.get("ns_steps"), "ns_")
        split = (1,) if sizes is None else _checked_split(sizes)
        return cls(schedule, _checked_eps(group.get("eps", EPS)), _GAINS[adjust], matrices, split)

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
        rows, columns = (shape[0], shape[1:].numel()) if self.matrices == "flatten" else shape[-2:]
        if rows % sum(self.split):
            raise ValueError(
                f"{name} has {rows} rows, and split_sizes={self.split} add up to {sum(self.split)}; pass the rows of "
                "each part, or numbers whose sum divides the rows, and put unlike parameters in another group"
            )
        return rows, columns

    def matrix_dims(self, shape: torch.Size) -> int:
        return 2 if self.matrices == "batch" else len(shape)

    def gain(self, shape: torch.Size) -> float:
        """What the learning rate is multiplied by."""
        return self._largest_gain(*self.matrix_shape(shape)) if shape.numel() else 1.0

    def _part_rows(self, rows: int) -> list[int]:
        unit = rows // sum(self.split)
        return [unit * share for share in self.split]

    def _largest_gain(self, rows: int, columns: int) -> float:
        return max(self.gain_of(part, columns) for part in self._part_rows(rows))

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
        if len(self.split) == 1:
            return self._iterate_(matrices, shape, workspace)
        (rows, columns), start = shape, 0
        dim = max(dim for dim in range(matrices.ndim) if matrices.shape[dim:].numel() == rows * columns)  # of the rows
        for height, neighbours in itertools.groupby(self._part_rows(rows)):  # those of one height make one batch
            count = len(list(neighbours))
            parts = matrices.narrow(dim, start, count * height).unflatten(dim, (count, height))
            self._iterate_(parts, (height, columns), workspace)
            # The kernel applies one gain to a whole parameter, so a part with a smaller one is scaled down here.
            if (share := self.gain_of(height, columns) / self._largest_gain(rows, columns)) != 1:
                parts.mul_(share)
            start += count * height

    def _iterate_(self, matrices: torch.Tensor, shape: tuple[int, int], workspace: list[torch.Tensor]) -> None:
        short, long = sorted(shape)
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
            for step, (a, b, c) in enumerate(self.schedule):
                rounded(torch.bmm(x, x.mT, out=gram))
                rounded(torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial))
                x = rounded(torch.baddbmm(x, polynomial, x, beta=a, out=view(buffers[step % 2], count, short, long)))
        as_wide(in_bf16).copy_(x)
        matrices.copy_(view(in_bf16, *matrices.shape))


def orthogonalize(x: Any, coefficients: Any = COEFFICIENTS, steps: int | None = None, eps: float = EPS) -> Any:
    """Newton-Schulz in bf16 on the last two dimensions, with no factor for the shape; in a rule or on a plain tensor.

    `coefficients` is one triple for all steps, which are 5 by default, or one triple for each step.
    """
    for name, option in {"coefficients": coefficients, "steps": steps, "eps": eps}.items():
        if _is_live(option):
            raise RuleError(
                f"mpt.orthogonalize needs a constant for {name}, and a number from hp or step may change at any time; "
                "write the numbers in the rule, or choose among them by a hyperparameter that is a string or a bool"
            )
    if not isinstance(x, Tracer) and not (isinstance(x, torch.Tensor) and x.is_floating_point()):
        raise TypeError(f"mpt.orthogonalize takes a tensor of floats, not {getattr(x, 'dtype', type(x).__name__)}")
    if x.ndim < 2:
        problem = f"mpt.orthogonalize needs at least 2 dimensions, and is given {x.ndim}"
        if isinstance(x, Tracer):
            raise RuleError(f"{problem}; pass it a value for each element, and write `if w.ndim >= 2:` around this")
        raise ValueError(problem)
    return with_gain(NewtonSchulz(_schedule(coefficients, steps, ""), _checked_eps(eps), _no_gain, "batch"), x)


def _no_gain(rows: int, columns: int) -> float:
    return 1.0


def _is_live(option: Any) -> bool:
    return isinstance(option, Tracer) or (isinstance(option, tuple | list) and any(map(_is_live, option)))


def _product_dtype(device: torch.device) -> torch.dtype:
    """Where oneDNN has no bf16 products, fp32 ones are tens of times faster. Each result is still rounded to bf16."""
    if device.type != "cpu" or (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return torch.bfloat16
    return torch.float32
