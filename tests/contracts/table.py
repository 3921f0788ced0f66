"""The configurations that every contract holds for. A new feature is one more row, and `test_table.py` says which
others it has yet to meet.

Most rows compile a kernel, so there are no more than it takes for every two features to meet.
"""

from typing import NamedTuple

import pytest
import torch

import mpt
from tests.helpers import BF16, FORMATS, FP32
from tests.rules import Centered

# With a tiny epsilon, Adam's step is the sign of a gradient near zero, and a wrong clip or scale would not show.
RULES = {
    "SGD": (mpt.SGD, dict(lr=0.1, momentum=0.5, dampening=0.25, weight_decay=0.1)),
    "Adam": (mpt.Adam, dict(lr=0.1, betas=(0.8, 0.3), eps=0.01, weight_decay=0.1, amsgrad=True)),
    "AdamW": (mpt.AdamW, dict(lr=0.1, betas=(0.8, 0.9), eps=0.01)),
    "Lamb": (mpt.Lamb, dict(lr=0.1, betas=(0.8, 0.9), eps=0.01)),
    "Lion": (mpt.Lion, dict(lr=0.1, betas=(0.83, 0.9), weight_decay=0.1)),
    "RMSprop": (mpt.RMSprop, dict(lr=0.1, alpha=0.9, eps=0.01, momentum=0.5)),
    "Muon": (mpt.Muon, dict(lr=0.1, momentum=0.8)),  # with an AdamW group for what is not a matrix
    "Adafactor": (mpt.Adafactor, dict(lr=0.1, eps=(1.0, 1e-3), weight_decay=0.1)),
    "ScheduleFree": (mpt.AdamWScheduleFree, dict(lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.1, warmup_steps=2)),
    # The coupled decay makes successive gradients agree, so that d grows.
    "Prodigy": (
        mpt.Prodigy,
        dict(lr=0.5, betas=(0.8, 0.9), eps=0.01, weight_decay=1.0, decouple=False, d0=0.1, d_coef=4.0),
    ),
    "Centered": (Centered, dict(lr=0.3, beta=0.8)),  # a user's rule, with reductions
}
WEIGHTS = {**FORMATS, "bf16-none": (BF16, "none")}
STATES = {"fp32": FP32, "bf16": BF16, "int8": torch.int8}
ENTRIES = ("step", "in_backward", "LossScaler", "Context", "MasterOptimizer")
EMA_DECAY = 0.75


class Row(NamedTuple):
    rule: str
    entry: str
    weights: str
    state: str
    average: bool

    def __str__(self):
        return "-".join([*self[:3], f"{self.state}_state", *["average"][: self.average]])

    @property
    def dtype(self):
        return WEIGHTS[self.weights][0]

    @property
    def master(self):
        return WEIGHTS[self.weights][1]

    @property
    def is_possible(self):
        """The context and `MasterOptimizer` always keep full masters, and the latter leaves all state to torch."""
        if self.entry in ("Context", "MasterOptimizer") and self.master in ("split", "none"):
            return False
        if self.entry == "MasterOptimizer":
            # It runs none of mpt's rules, so those with `slots` would only repeat the other rows.
            return self.state == "fp32" and not self.average and not RULES[self.rule][0].slots
        return (self.rule, self.entry) not in (("Muon", "Context"), ("Prodigy", "in_backward"))


FEATURES = Row(tuple(RULES), ENTRIES, tuple(WEIGHTS), tuple(STATES), (False, True))

# Every feature once, mostly with kernels that other tests compile anyway. Where a row is expensive (with Triton,
# on two ranks) these always run, and the others are marked `thorough`.
SAMPLE = [
    Row("SGD", "step", "bf16-split", "fp32", False),
    Row("Adam", "step", "fp16-full", "fp32", True),
    Row("Adam", "MasterOptimizer", "bf16-full", "fp32", False),
    Row("AdamW", "in_backward", "bf16-none", "int8", False),
    Row("AdamW", "Context", "bf16-full", "fp32", False),
    Row("Lamb", "MasterOptimizer", "fp16-full", "fp32", False),
    Row("Lion", "step", "bf16-none", "bf16", False),
    Row("RMSprop", "in_backward", "fp32", "fp32", False),
    Row("Muon", "step", "bf16-split", "fp32", False),
    Row("Centered", "LossScaler", "fp32", "fp32", False),
    Row("Adafactor", "step", "bf16-split", "fp32", False),
    Row("ScheduleFree", "step", "bf16-split", "fp32", False),
    Row("Prodigy", "step", "bf16-split", "fp32", False),
]
# These compile several kernels each, so they are always `thorough`.
COSTLY = [
    Row("Adafactor", "in_backward", "bf16-none", "int8", True),
    Row("Adafactor", "LossScaler", "fp16-full", "bf16", False),
    Row("Adafactor", "Context", "bf16-full", "fp32", False),
    Row("Adafactor", "in_backward", "fp32", "fp32", False),
    Row("ScheduleFree", "in_backward", "bf16-none", "bf16", False),
    Row("ScheduleFree", "LossScaler", "fp16-full", "int8", True),
    Row("ScheduleFree", "Context", "bf16-full", "fp32", False),
    Row("ScheduleFree", "LossScaler", "fp32", "fp32", False),
    Row("Prodigy", "step", "bf16-none", "bf16", True),
    Row("Prodigy", "LossScaler", "fp16-full", "int8", False),
    Row("Prodigy", "Context", "bf16-full", "fp32", False),
    Row("Prodigy", "LossScaler", "fp32", "fp32", False),
]
TABLE = [
    *SAMPLE,
    Row("SGD", "in_backward", "bf16-full", "bf16", True),
    Row("SGD", "LossScaler", "bf16-none", "int8", False),
    Row("SGD", "Context", "fp16-full", "fp32", False),
    Row("SGD", "MasterOptimizer", "fp32", "fp32", False),
    Row("Adam", "in_backward", "bf16-split", "int8", False),
    Row("Adam", "LossScaler", "bf16-none", "bf16", True),
    Row("Adam", "Context", "fp32", "int8", True),
    Row("AdamW", "step", "bf16-split", "fp32", False),
    Row("AdamW", "LossScaler", "fp16-full", "bf16", True),
    Row("AdamW", "MasterOptimizer", "fp32", "fp32", False),
    Row("Lamb", "step", "bf16-full", "int8", True),
    Row("Lamb", "in_backward", "bf16-none", "fp32", True),
    Row("Lamb", "LossScaler", "bf16-split", "bf16", False),
    Row("Lamb", "Context", "fp32", "bf16", False),
    Row("Lion", "in_backward", "bf16-split", "fp32", True),
    Row("Lion", "LossScaler", "bf16-full", "fp32", False),
    Row("Lion", "Context", "fp16-full", "int8", True),
    Row("Lion", "MasterOptimizer", "fp32", "fp32", False),
    Row("RMSprop", "step", "bf16-none", "int8", False),
    Row("RMSprop", "LossScaler", "bf16-split", "bf16", True),
    Row("RMSprop", "Context", "bf16-full", "bf16", True),
    Row("RMSprop", "MasterOptimizer", "fp16-full", "fp32", False),
    Row("Muon", "step", "fp32", "fp32", False),
    Row("Muon", "in_backward", "fp16-full", "bf16", True),
    Row("Muon", "LossScaler", "bf16-none", "int8", False),
    Row("Muon", "MasterOptimizer", "bf16-full", "fp32", False),
    Row("Centered", "step", "bf16-split", "bf16", True),
    Row("Centered", "in_backward", "bf16-none", "int8", False),
    Row("Centered", "Context", "bf16-full", "fp32", False),
    Row("Centered", "MasterOptimizer", "fp16-full", "fp32", False),
    *COSTLY,
]


def find(rule, entry):
    return next(row for row in TABLE if (row.rule, row.entry) == (rule, entry))


def each_of(rows, *, thorough_unless_in=TABLE):
    """Parametrizes a test over `row`."""
    marks = {row: () if row in thorough_unless_in and row not in COSTLY else pytest.mark.thorough for row in rows}
    return pytest.mark.parametrize("row", [pytest.param(row, id=str(row), marks=marks[row]) for row in rows])


each_row = each_of(TABLE)
