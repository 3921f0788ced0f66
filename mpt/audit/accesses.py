"""Groups a kernel's accesses to global memory by the statement that they come from."""

import ast
import functools
import linecache
import os
from collections import Counter

from mpt.audit.machine import Listing
from mpt.audit.readings import AccessReading


def read(code: Listing) -> list[AccessReading]:
    counts = Counter((each.file, each.line, each.access, each.bits) for each in code.instructions if each.access)
    return [
        AccessReading(os.path.basename(file), line, kind, bits or None, count, _statement(file, line))
        for (file, line, kind, bits), count in sorted(counts.items())
    ]


def _statement(file: str, line: int) -> str:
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
