"""Turns the text of a PTX kernel into statements."""

import re
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from tests.emulator.errors import Unsupported


class Register(NamedTuple):
    name: str
    dtype: np.dtype  # unsigned, or bool
    negated: bool = False


class Address(NamedTuple):
    base: Register | int
    offset: int


class Statement(NamedTuple):
    opcode: str  # with all its modifiers
    operands: tuple  # each a Register, an Address, an int, a label's name, or a list of these
    guard: Register | None
    source: str  # file:line:column of the Python it came from
    text: str


class Listing(NamedTuple):
    parameters: list[Register]
    statements: list[Statement]
    labels: dict[str, int]


SPECIAL = ("%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "%laneid")

_ITEM = re.compile(
    r"""[\s{};]*(?:
        \.loc\s+(?P<loc>\d+\s+\d+\s+\d+)[^\n]*
      | \.pragma[^;]*;
      | \.local[^;]*;  # LLVM may leave a stack frame that nothing uses. A use is still refused.
      | \.reg\s*\.(?P<type>\w+)\s+(?P<names>[^;]+);
      | (?P<label>[$\w]+):(?!:)
      | (?P<text>(?:@(?P<guard>!?%?\w+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*));
      | (?P<unknown>[^\s{};][^\n]*)
    )""",
    re.VERBOSE,
)


def _unsigned(kind):
    if not re.fullmatch(r"pred|[bsuf](8|16|32|64)", kind):
        raise Unsupported(f"unknown type .{kind}")
    return np.dtype(bool if kind == "pred" else f"u{int(kind[1:]) // 8}")


def _operand(text, declared):
    text = text.strip()
    if text[0] == "{":
        return [_operand(part, declared) for part in text[1:-1].split(",")]
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, declared), int(offset or "0", 0))
    name = text.removeprefix("!")
    if (dtype := declared.get(name, declared.get(name.rstrip("0123456789") + "<>"))) is not None:
        return Register(name, dtype, name != text)
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", text):
        return int(text.removesuffix("U"), 0)
    return 0 if text == "global_smem" else text


def parse(ptx):
    files = {number: PurePath(path).name for number, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)}
    entry = re.search(r"\.entry\s+\w+\((.*?)\).*?^\{(.*?)^\}\s*(?:\.file|\.section|\Z)", _bare(ptx), re.S | re.M)
    parameters = [Register(name, _unsigned(kind)) for kind, name in re.findall(r"\.param \.(\w+).* (\w+)", entry[1])]
    declared = dict.fromkeys(SPECIAL, np.dtype("u4")) | {p.name: p.dtype for p in parameters}
    statements, labels, source = [], {}, "?"
    for item in _ITEM.finditer(entry[2]):
        if item["loc"]:
            file, line, column = item["loc"].split()
            source = f"{files.get(file)}:{line}:{column}"
        elif item["type"]:
            for name in item["names"].split(","):
                declared[re.sub(r"<\d+>", "<>", name.strip())] = _unsigned(item["type"])
        elif item["label"]:
            labels[item["label"]] = len(statements)
        elif item["opcode"]:
            parts = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", item["operands"])
            operands = tuple(_operand(part, declared) for part in parts)
            guard = item["guard"] and _operand(item["guard"], declared)
            statements.append(Statement(item["opcode"], operands, guard, source, " ".join(item["text"].split())))
        elif item["unknown"]:
            raise Unsupported(f"unknown directive `{item['unknown']}`")
    return Listing(parameters, statements, labels)


def _bare(ptx):
    """Without comments, and without the `.loc` lines within inline assembly, which add its own lines to Python's."""
    ptx = re.sub(r"(?s)// begin inline asm.*?// end inline asm", lambda asm: re.sub(r"\.loc\s.*", "", asm[0]), ptx)
    return re.sub(r"//.*", "", ptx)


def loads_without_other(ttir):
    """The sources of masked loads that name no `other`. PTX cannot tell: there, they start from zero as well."""
    locations = dict(re.findall(r"^(#loc\d*) = (.*)", ttir, re.M))
    sources = set()
    for location in re.findall(r"= tt\.load %[^\s,]+, %[^\s,]+ .* (loc\(.*)", ttir):
        while inner := re.search(r"#loc\d*", location):  # the callee of a call site, or what a name stands for
            location = locations[inner[0]]
        if place := re.search(r'"([^"]*)":(\d+):(\d+)', location):
            sources.add(f"{PurePath(place[1]).name}:{place[2]}:{place[3]}")
    return sources
