"""The names in the pickles of earlier releases. Today's pickles hold public classes and plain data only.

A public class that has moved answers to its old module too. A private one has a stand-in, with its data and no
behaviour, which `__setstate__` of the public class that held it takes over. `mpt.engine.scale.Counters` and `Schedule`
still exist, and must keep their place and fields.
"""

import sys
from types import ModuleType
from typing import Any


class _Fields:
    """Was an object with attributes."""


class _Items(tuple[Any, ...]):
    """Was a named tuple."""

    def __new__(cls, *items: Any) -> "_Items":
        return super().__new__(cls, items)


_STAND_INS: dict[str, dict[str, type]] = {
    "mpt.engine.ledger": {"Ledger": _Fields},
    "mpt.optim.sharding": {"ShardGroup": _Items},
    "mpt.optim.wrapping": {"Widen": _Fields},
    "mpt.context": {"_Buffers": _Items, "_Weights": _Fields},
}
_MOVED = {
    "mpt.config": ["MixedPrecisionConfig"],
    "mpt.context": ["MixedPrecisionContext"],
    "mpt.flat": ["FlatBuffer"],
    "mpt.optim.adam": ["Adam", "AdamW"],
    **{f"mpt.optim.{name.lower()}": [name] for name in ("Lamb", "Lion", "Muon", "RMSprop", "SGD")},
}


def register(public: dict[str, Any]) -> None:
    """Call it once the package's modules are imported."""
    moved = {module: {name: public[name] for name in names} for module, names in _MOVED.items()}
    for module, names in (*_STAND_INS.items(), *moved.items()):
        vars(sys.modules.setdefault(module, ModuleType(module))).update(names)
