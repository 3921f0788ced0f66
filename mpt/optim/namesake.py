"""Lets an optimizer be an instance of its namesake in `torch.optim`, without running any of that class's code."""

from typing import Any

import torch
from torch import optim

_NAMESAKES = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adafactor, optim.Muon)


class SkipNamesake(torch.optim.Optimizer):
    """Stands between `Optimizer` and the namesake in a class's bases, and passes `super()` calls over the latter.

    The namesake's constructor takes other arguments, and its `__setstate__` would edit the groups and the step counts.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _beyond_namesakes(self).__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _beyond_namesakes(self).__setstate__(state)


def _beyond_namesakes(optimizer: SkipNamesake) -> Any:
    return super(next(base for base in reversed(type(optimizer).__mro__) if base in _NAMESAKES), optimizer)
