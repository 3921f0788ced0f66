"""Tells apart the compilations of a script's kernels by what they were compiled for, never by a line or a hash."""

import fnmatch
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mpt.audit.readings import ScriptKernel

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack")


def is_chosen(name: str, patterns: Sequence[str]) -> bool:
    """By `--kernel`, which matches a function's name, without the details in brackets."""
    return not patterns or any(fnmatch.fnmatchcase(name.partition("[")[0], pattern) for pattern in patterns)


def variant(binary: Any) -> dict[str, str]:
    """The module, each argument's value or type, and the options. ":16" marks a multiple of 16, or such an address."""
    source, facts = binary.src, {"module": binary.src.fn.__module__}

    def describe(kind: Any, path: tuple[int, ...]) -> str:
        if isinstance(kind, tuple):
            return f"({', '.join(describe(each, (*path, k)) for k, each in enumerate(kind))})"
        if path in source.constants:
            return re.sub(r" at 0x[0-9a-f]+", "", str(source.constants[path]))
        return kind + "".join(f":{n}" for name, n in source.attrs.get(path, ()) if name == "tt.divisibility")

    for position, name in enumerate(source.fn.arg_names):
        facts[name] = describe(source.signature.get(name, "constexpr"), (position,))
    return facts | {name: str(getattr(binary.metadata, name)) for name in _OPTIONS if hasattr(binary.metadata, name)}


def named(kernels: Sequence[ScriptKernel]) -> dict[str, ScriptKernel]:
    """Names each kernel by its function, and by as much of its variant as makes the name unique."""
    result, seen = {}, Counter[str]()
    for function in sorted({kernel.function for kernel in kernels}):
        family = [kernel for kernel in kernels if kernel.function == function]
        facts = _distinguishing_facts(family)
        for kernel in family:
            details = ", ".join(f"{fact}={kernel.variant[fact]}" for fact in facts if fact in kernel.variant)
            name = f"{function}[{details}]" if details else function
            seen[name] += 1
            result[name if seen[name] == 1 else f"{name} #{seen[name]}"] = kernel
    return result


def differing(kernels: Sequence[ScriptKernel]) -> dict[str, tuple[str, ...]]:
    """The facts in which the kernels' variants differ, with each kernel's value."""
    facts = (fact for kernel in kernels for fact in kernel.variant)
    columns = {fact: tuple(kernel.variant.get(fact, "") for kernel in kernels) for fact in facts}
    return {fact: values for fact, values in columns.items() if len(set(values)) > 1}


def _distinguishing_facts(kernels: Sequence[ScriptKernel]) -> list[str]:
    """Of pointers that change type together, only the first is listed."""
    columns: dict[object, str] = {}
    for fact, values in differing(kernels).items():
        columns.setdefault(values if values[0].startswith("*") else fact, fact)
    return list(columns.values())
