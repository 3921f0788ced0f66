"""Groups a kernel's accesses to global memory by the statement that they come from, and counts its atomics."""

import ast
import functools
import linecache
import math
import os
import re
from collections import Counter

from mpt.audit.machine import Listing
from mpt.audit.readings import AccessReading, Atomics


def read(code: Listing) -> list[AccessReading]:
    counts = Counter((each.file, each.line, each.access, each.bits) for each in code.instructions if each.access)
    return [
        AccessReading(os.path.basename(file), line, kind, bits or None, count, statement(file, line))
        for (file, line, kind, bits), count in sorted(counts.items())
    ]


def atomics(ir: str) -> Atomics:
    """From Triton's IR, in which a statement is still one operation, and a loop's body is indented."""
    calls = elements = in_loops = 0
    loop_indent = math.inf  # of the outermost loop around a line
    for line in ir.splitlines():
        indent = len(line) - len(line.lstrip())
        if indent <= loop_indent and not line.lstrip().startswith(("} do {", "^bb")):
            loop_indent = indent if re.search(r"\bscf\.(for|while)\b", line) else math.inf
        if re.search(r"\btt\.(atomic_rmw|atomic_cas|descriptor_reduce)\b", line):
            shape = re.search(r"tensor<([\dx]+)x", line)
            calls, in_loops = calls + 1, in_loops + (indent > loop_indent)
            elements += math.prod(map(int, shape[1].split("x"))) if shape else 1
    return Atomics(calls, elements, in_loops)


def statement(file: str, line: int) -> str:
    found = _simple_statements(file).get(line)
    return ast.unparse(found) if found else linecache.getline(file, line).strip()


@functools.cache
def _simple_statements(file: str) -> dict[int, ast.stmt]:
    """The file's statements that have no body, indexed by each line that they span."""
    return {
        line: node
        for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
        if isinstance(node, ast.stmt) and not hasattr(node, "body")
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }
