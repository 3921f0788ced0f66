"""Picks the back end for a device, and imports its compiler on first use."""

import importlib
import importlib.util
import os
from collections.abc import Iterable
from typing import Protocol, cast

import torch

from mpt.kernels import forks  # noqa: F401  (it must be loaded before a fork, and the CPU back end loads late)
from mpt.kernels.launches import Launch
from mpt.kernels.specs import AxisSpec, NormSpec, PassSpec, ReduceSpec, Rule, UpdateSpec
from mpt.kernels.tables import Span, Tables


class Backend(Protocol):
    """What `mpt.kernels.cpu` and `mpt.kernels.gpu` both offer.

    Each function compiles its kernel if need be, and gives a launch that keeps its arguments alive and runs nothing
    yet. A launch may be used again for as long as `launch_context` gives an equal value.
    """

    BAND_SHAPE: tuple[int, int]  # the most lines of a `Band`, and their greatest width

    def launch_context(self, device: torch.device) -> object:
        """The threads or the stream that a launch would use now."""

    def tune(self, tables: Tables, passes: Iterable[tuple[PassSpec, Span]], capturing: bool) -> None:
        """Chooses the launch settings of the passes that are about to be asked for."""

    def measure(self, tables: Tables, spec: NormSpec, span: Span) -> Launch:
        """Writes `tables.partials` and, for units, `tables.factors` or `tables.pieces`."""

    def sum_segments(
        self, values: torch.Tensor, segments: torch.Tensor, sums: torch.Tensor, faults: torch.Tensor
    ) -> Launch:
        """Adds up each segment's rows of `values` in a fixed order; see `decisions.counted_and_fault`."""

    def decide(
        self, tables: Tables, rule: Rule, number: int, totals: torch.Tensor | None, counts: bool, by_row: torch.Tensor
    ) -> Launch:
        """Writes the coefficients of the rows whose `Row.RULE` is `number`, by `tables.verdict` and `tables.sums`.

        Given `totals`, which is laid out like the partials, it first sums them and writes verdict, norm and status.
        The last launch before the update `counts` the step. `by_row` is empty, or has such totals for each
        `Row.POSITION`; then a row is also skipped if its own norm is not finite.
        """

    def reduce(self, tables: Tables, spec: ReduceSpec, span: Span) -> Launch:
        """Writes one level's columns of `tables.reduced`."""

    def sum_bands(self, tables: Tables, spec: AxisSpec, bands: torch.Tensor, elements: int) -> Launch:
        """Writes the partial sums of each `Band`. Together they have so many elements."""

    def add_parts(self, scratch: torch.Tensor, parts: torch.Tensor) -> Launch:
        """Adds up the partial sums of each `Parts`, in their order and in place of the first."""

    def update(self, tables: Tables, spec: UpdateSpec, span: Span) -> Launch:
        """Applies the rule to every active tensor, or stores what one of its passes works out."""

    def update_scale(
        self, scale: torch.Tensor, overflow: torch.Tensor, counters: torch.Tensor, settings: torch.Tensor
    ) -> Launch:
        """Runs `decisions.next_scale` in place."""


def choose(device: torch.device) -> tuple[str, str]:
    """The name of the back end that runs tensors on `device`, and why."""
    forced = os.environ.get("MPT_BACKEND", "")
    if forced not in ("", "triton"):
        raise ValueError(f"MPT_BACKEND is {forced!r}; unset it, or set it to 'triton'")
    if device.type == "cuda":
        return "triton", "GPU tensors run on the Triton kernels"
    if device.type != "cpu":
        raise ValueError(f"mpt has no kernels for device '{device}'; move it to the CPU or a CUDA or ROCm GPU")
    if forced:
        return "triton", "MPT_BACKEND=triton sends CPU tensors through the Triton kernels"
    return "cpu", "CPU tensors run on the Numba kernels"


def backend_for(device: torch.device) -> Backend:
    if choose(device)[0] == "cpu":
        return cast(Backend, importlib.import_module("mpt.kernels.cpu"))
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError(f"tensors on '{device}' need Triton, which is not installed: pip install triton")
    return cast(Backend, importlib.import_module("mpt.kernels.gpu"))
