"""Random rules from the operations that change a value's shape: sums over dimensions, slots of every kind, and totals.

All their values stay between a half and two, so that nothing cancels and a relative bound means something.
"""

import random

from tests.rules import optimizer_class

SLOTS = {"row": "row", "column": "column", "start": "weight", "number": "tensor", "joint": "global"}
# Each with the extent that it takes away, as in `Extent`. Sums and norms are divided by what they would be for ones.
REDUCTIONS = {
    "{x}.mean(-1, keepdim=True)": 1,
    "torch.mean({x}, dim=w.ndim - 2, keepdim=True)": 2,
    "{x}.sum(-2, True) / {x}.shape[-2]": 2,
    "{x}.norm(dim=-1, keepdim=True) / {x}.size(-1) ** 0.5": 1,
    "{x}.mean((-2, -1), keepdim=True)": 3,
    "{x}.sum() / {x}.numel()": 7,
    "{x}.square().mean().sqrt()": 7,
}
PAIRS = ("({x} * {y}).sqrt()", "({x} / {y}).sqrt()", "{x}.lerp({y}, hp.a)", "0.5 + torch.minimum({x}, {y}) / 2")


def random_wide_rule(seed, length=8):
    """An optimizer's class, for parameters of two dimensions or more. `source` is its rule's text."""
    draw, lines = random.Random(seed), []
    values = {}  # by name, the extent

    def add(text, extent):
        lines.append(f"v{len(values)} = {text}")
        values[f"v{len(values)}"] = extent
        return f"v{len(values) - 1}"

    def mixed(*extents):
        """A new value, from one of the latest and one that has such an extent."""
        x, y = draw.choice(list(values)[-3:]), draw.choice([name for name in values if values[name] in extents])
        return add(draw.choice(PAIRS).format(x=x, y=y), values[x] & values[y])

    def reduced(form, x):
        return add(form.format(x=x), values[x] | REDUCTIONS[form])

    given = {"w": 0, "g": 0, "state.moment": 0, "state.start": 0, "state.row": 1, "state.column": 2}
    for text, extent in (given | {"state.number": 7, "state.joint": 7}).items():
        add(f"0.5 + 1.5 / (1 + {text}.square())", extent)
    for _ in range(length):
        reduced(draw.choice([*REDUCTIONS][: None if draw.random() < 0.4 else -2]), mixed(0, 1, 2, 3))
    rows, columns, *_, whole = REDUCTIONS
    element = add(f"({mixed(0)} * v0 * v1) ** (1 / 3)", 0)
    lines += [f"state.row = {reduced(rows, element)}", f"state.column = {reduced(columns, element)}"]
    lines += [f"state.number = {reduced(whole, element)}", "share = mpt.total(state.number) / mpt.total(1)"]
    lines += ["state.joint = state.joint.lerp(share, hp.a)", f"state.moment = {mixed(0)} * {element} * state.joint"]
    result = " * ".join(list(values)[8:])
    lines.append(f"return w - hp.lr * g * state.moment * ({result}) ** {1 / len(values)}")
    source = "\n    ".join(["import torch, mpt\ndef rule(w, g, state, hp, step):", *lines])
    exec(source, scope := {})
    cls = optimizer_class(scope["rule"], ["moment"], lr=0.1, a=0.3)
    return type("Wide", (cls,), {"slots": SLOTS, "source": source})
