"""Three optimizers with state for each row, column or tensor, each written as a rule; see docs/rules.md.

Copy one, and use it as any of mpt's: `CAME(model.parameters(), lr=2e-4, max_grad_norm=1.0)`.
"""

from typing import Any, ClassVar

import mpt


def factored_rsqrt(rows: Any, columns: Any) -> Any:
    """1 / sqrt of the matrix of rank one whose rows and columns have these means."""
    return (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()


class CAME(mpt.Optimizer):
    """Luo et al., 2023: Adafactor with momentum, whose steps shrink where the update strays from that momentum."""

    hyperparameters: ClassVar = {
        "lr": 2e-4,
        "eps": (1e-30, 1e-16),
        "clip_threshold": 1.0,
        "betas": (0.9, 0.999, 0.9999),
        "weight_decay": 0.0,
    }
    moments, squares = ("exp_avg",), ("exp_avg_sq",)
    slots: ClassVar = {"sq_row": "row", "sq_col": "column", "res_row": "row", "res_col": "column"}

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        b1, b2, b3 = hp.betas
        square = g * g + hp.eps[0]
        if w.ndim >= 2:
            state.sq_row = state.sq_row.lerp(square.mean(-1, keepdim=True), 1 - b2)
            state.sq_col = state.sq_col.lerp(square.mean(-2, keepdim=True), 1 - b2)
            u = g * factored_rsqrt(state.sq_row, state.sq_col)
        else:
            state.exp_avg_sq = state.exp_avg_sq.lerp(square, 1 - b2)
            u = g * state.exp_avg_sq.rsqrt()
        u = u / (u.square().mean().sqrt() / hp.clip_threshold).clamp(min=1.0)
        update = state.exp_avg = state.exp_avg.lerp(u, 1 - b1)
        if w.ndim >= 2:
            residual = (u - state.exp_avg).square() + hp.eps[1]
            state.res_row = state.res_row.lerp(residual.mean(-1, keepdim=True), 1 - b3)
            state.res_col = state.res_col.lerp(residual.mean(-2, keepdim=True), 1 - b3)
            update = update * factored_rsqrt(state.res_row, state.res_col)
        return w * (1 - hp.lr * hp.weight_decay) - hp.lr * update


class AdamMini(mpt.Optimizer):
    """Zhang et al., 2024: AdamW with one second moment for each block of a parameter.

    By default a block is a row of a matrix, or the whole of any other parameter. A group may set `block` to "row",
    "tensor" or "element"; the authors give biases the last. Their blocks of one head, for queries and keys, are rows
    here, since a rule cannot reshape.
    """

    hyperparameters: ClassVar = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "block": None}
    moments, squares = ("exp_avg",), ("exp_avg_sq",)
    slots: ClassVar = {"row_sq": "row", "tensor_sq": "tensor"}

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        b1, b2 = hp.betas
        block = hp.block or ("row" if w.ndim == 2 else "tensor")
        if block == "row":
            v = state.row_sq = state.row_sq.lerp(g.square().mean(-1, keepdim=True), 1 - b2)
        elif block == "tensor":
            v = state.tensor_sq = state.tensor_sq.lerp(g.square().mean(), 1 - b2)
        elif block == "element":
            v = state.exp_avg_sq = state.exp_avg_sq.lerp(g.square(), 1 - b2)
        else:
            raise ValueError(f"block is {block!r}; use 'row', 'tensor', 'element' or None")
        state.exp_avg = state.exp_avg.lerp(g, 1 - b1)
        u = state.exp_avg / (1 - b1**step) / ((v / (1 - b2**step)).sqrt() + hp.eps)
        return w * (1 - hp.lr * hp.weight_decay) - hp.lr * u


class NorMuon(mpt.Optimizer):
    """Li et al., 2025: Muon with a second moment for each row, which evens out the rows and keeps the update's norm.

    What is not a matrix takes AdamW, as does a group with `use_muon=False`; give those a smaller rate. That includes
    convolutions, which the authors flatten: a rule cannot reshape.
    """

    hyperparameters: ClassVar = {"lr": 0.02, "betas": (0.95, 0.95), "eps": 1e-10, "weight_decay": 0.0, "use_muon": True}
    moments, squares = ("exp_avg",), ("exp_avg_sq",)
    slots: ClassVar = {"row_sq": "row"}

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        b1, b2 = hp.betas
        state.exp_avg = state.exp_avg.lerp(g, 1 - b1)
        if hp.use_muon and w.ndim == 2:
            orthogonal = mpt.orthogonalize(g.lerp(state.exp_avg, b1))
            state.row_sq = state.row_sq.lerp(orthogonal.square().mean(-1, keepdim=True), 1 - b2)
            u = orthogonal / (state.row_sq.sqrt() + hp.eps)
            norm = orthogonal.norm()
            wanted = norm.maximum(norm * (w.shape[0] / w.shape[1]) ** 0.5)  # Muon's factor for tall matrices
            u = u * (wanted / (u.norm() + hp.eps))
        else:
            state.exp_avg_sq = state.exp_avg_sq.lerp(g.square(), 1 - b2)
            u = state.exp_avg / (1 - b1**step) / ((state.exp_avg_sq / (1 - b2**step)).sqrt() + hp.eps)
        return w * (1 - hp.lr * hp.weight_decay) - hp.lr * u
