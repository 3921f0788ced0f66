"""Options as they come from a command line or a configuration file, where much is text."""

import ast
import contextlib
from typing import Any

import torch

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse(text: str) -> Any:
    """A bool, None, a number or a sequence, as Python or YAML writes it. Other text is a string."""
    words = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None, "inf": torch.inf}
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return words.get(text.lower(), text)


def as_dtype(value: Any) -> Any:
    """The dtype that a name such as "bf16" or "torch.int8" stands for. Anything else comes back as it is."""
    return _DTYPES.get(value.lower().removeprefix("torch."), value) if isinstance(value, str) else value


def as_flag(value: Any, name: str) -> bool:
    """As in torch, any value counts as true or false; but the text "False" would count as true."""
    if isinstance(value, str) and value.strip().lower() in ("false", "no", "off", "0", "none", "null"):
        raise TypeError(f"Invalid {name}: {value!r} is text, which would count as true; pass True or False")
    return bool(value)


def check_not_number_text(value: Any, name: str) -> None:
    if isinstance(value, str):
        try:
            float(value)
        except ValueError:
            return
        raise TypeError(
            f"Invalid {name}: {value!r} is text; pass a number. YAML needs a point and a signed exponent, as in "
            "1.0e-4, and argparse needs type=float"
        )
