"""Computes each tensor's norm from the sums of a plan's measuring pass. Results are on the plan's first device."""

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.device_table import DeviceTable
from mpt.engine.distributed.ranks import all_gathered, memberships
from mpt.engine.plan import Plan
from mpt.kernels.tables import Partial, Verdict


def each_norm(plan: Plan, order: float) -> torch.Tensor:
    """Each entry's norm over all its shards, in float64."""
    home, by_part = plan.devices[0], [_row_norms(part, order) for part in plan.parts]
    norms = by_part[0]
    if len(by_part) > 1:
        places = transfer.to_device(np.argsort(np.concatenate(plan.members)), home)
        norms = torch.cat([values.to(home) for values in by_part])[places]
    if plan.spans_ranks:
        shards = (entry.replication.shard for entry in plan.entries)
        for group, entries in memberships([shard.cutting() if shard else () for shard in shards], home):
            norms.index_copy_(0, entries, joint_norm(all_gathered(norms[entries], group), order))
    return norms


def any_unit_clipped(plan: Plan) -> torch.Tensor:
    lowest = [part.tables.factors.min().to(plan.devices[0]) for part in plan.parts]
    return plan.on_any_rank((lowest[0] if len(lowest) == 1 else torch.stack(lowest).min()) < 1)


def _root(peak: torch.Tensor, total: torch.Tensor, order: float) -> torch.Tensor:
    return torch.where(peak.isfinite() & (peak > 0), peak * total ** (1 / order), peak)


def _row_norms(part: DeviceTable, order: float) -> torch.Tensor:
    if order == 2:
        return part.reduce_rows(part.tables.partials[:, Partial.RAW], "sum").sqrt()
    # Powers are taken relative to the peak, so that none overflows, whatever the order.
    peaks, sums = part.tables.partials.unbind(1)
    top = part.reduce_rows(peaks, "max")
    shares = torch.where(peaks > 0, sums * (peaks / top[part.tables.owners // part.width]) ** order, 0.0)
    return _root(top, part.reduce_rows(shares, "sum"), order)


def joint_norm(norms: torch.Tensor, order: float) -> torch.Tensor:
    """The norm of everything, from the norms of its parts along dimension 0."""
    top = norms.amax(0) if len(norms) else norms.sum(0)
    return _root(top, ((norms / top) ** order).sum(0), order)


def by_position(plan: Plan) -> tuple[torch.Tensor, torch.Tensor]:
    """Each parameter's position and unscaled gradient norm, from the last measuring pass. Needs no collective."""
    if plan.totals:
        positions, squares = list(plan.totals.slots), plan.totals.sums[:-1, Partial.RAW]
    else:
        positions = [entry.position for entry in plan.entries]
        squares = plan.parts[0].reduce_rows(plan.parts[0].tables.partials[:, Partial.RAW], "sum")
    norms = squares.sqrt() * plan.parts[0].tables.verdict[Verdict.UNSCALE]
    return transfer.to_device(np.array(positions, np.int64), plan.devices[0]), norms.float()
