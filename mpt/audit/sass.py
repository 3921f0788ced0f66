"""Reads NVIDIA's machine code, with the tools that come with Triton."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import triton

from mpt.audit.machine import Instruction, Listing, Resources, source_files

_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(@\S+\s+)?([\w.]+)(.*);")
_PTX_LINE = re.compile(r'\s*//## File "\.nv_debug_ptx_txt", line (\d+)')
_LABEL = re.compile(r"(\S+):")
# A modifier that gives an access's width: 128, U16, or for an atomic F32, F16x2 or BF16x8.
_WIDTH = re.compile(r"(?:[USF]|BF)?(\d+)(?:x(\d+))?")
_ACCESSES = {
    **dict.fromkeys(("LDG", "LDGSTS"), "load"),  # LDGSTS is cp.async, which loads into shared memory
    "STG": "store",
    **dict.fromkeys(("ATOMG", "RED", "REDG"), "atomic"),
}
_BULK_ACCESSES = {"UTMALDG": "bulk load", "UTMASTG": "bulk store", "UTMAREDG": "bulk store"}

_MULTIPLY_ADDS = ("FFMA", "FFMA2", "UFFMA", "DFMA")
# The PTX that may become those. Division and square root are correctly rounded, however they are computed. LLVM makes
# no float64 `fma` by itself, and the kernels write one only where the product is exact.
_MAY_FUSE = re.compile(r"(div|rcp|sqrt)\.rn\.|fma\.rn\.f64")
_SUBROUTINE = "$__internal"  # how the labels of those operations' slow paths begin, which follow the kernel's own code


class Source(NamedTuple):
    """Where a line of PTX comes from, and what it says."""

    file: str = ""
    line: int = 0
    ptx: str = ""


def _run(tool: Any, options: list[str], kernel: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        return subprocess.run([tool.path, *options, cubin], capture_output=True, text=True, check=True).stdout


def assembler(kernel: Any) -> str:
    return f"ptxas {triton.backends.nvidia.compiler.get_ptxas(kernel.metadata.target.arch).version}"


def resources(kernel: Any) -> Resources:
    usage = dict(re.findall(r"(\w+):(\d+)", _run(triton.knobs.nvidia.cuobjdump, ["-res-usage"], kernel)))
    return Resources(int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"]))


def listing(kernel: Any) -> Listing:
    text = _run(triton.knobs.nvidia.nvdisasm, ["--print-code", "--print-line-info-ptx"], kernel)
    return parse(text, _sources(kernel.asm["ptx"]))


def _sources(ptx: str) -> list[Source]:
    """One for each line of PTX.

    LLVM numbers the lines of inline assembly as if they were lines of the source, so the cubin's own table places a
    masked load several lines too low. Hence the way through PTX, and the `.loc` in inline assembly is ignored.
    """
    files, sources = source_files(ptx), []
    source, is_inline = ("", 0), False
    for line in ptx.split("\n"):
        words = line.split()
        if words[2:] == ["inline", "asm"]:
            is_inline = words[1] == "begin"
        elif words[:1] == [".loc"] and not is_inline:
            source = files[words[1]], int(words[2])
        sources.append(Source(*source, line))
    return sources


def parse(text: str, sources: Sequence[Source]) -> Listing:
    code, source, in_subroutine = Listing([], {}), Source(), False
    for line in text.splitlines():
        if found := _INSTRUCTION.match(line):
            guard, opcode, operands = found.groups()
            if opcode != "NOP":
                may_fuse = in_subroutine or _MAY_FUSE.search(source.ptx)
                contracted = opcode.partition(".")[0] in _MULTIPLY_ADDS and not may_fuse
                decoded = _decode(bool(guard), opcode, operands)
                code.instructions.append(decoded._replace(file=source.file, line=source.line, is_contracted=contracted))
        elif found := _PTX_LINE.match(line):
            source = sources[int(found[1]) - 1]
        elif found := _LABEL.match(line):
            code.labels[found[1]] = len(code.instructions)
            in_subroutine |= found[1].startswith(_SUBROUTINE)
    return code


def _decode(guarded: bool, opcode: str, operands: str) -> Instruction:
    name, *modifiers = opcode.split(".")
    registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
    plain = Instruction(frozenset(registers))
    if name in _ACCESSES:
        bits = next((int(width[1]) * int(width[2] or 1) for m in modifiers if (width := _WIDTH.fullmatch(m))), 32)
        loaded = range(registers[0], registers[0] + max(1, bits // 32)) if name == "LDG" and registers else ()
        return plain._replace(access=_ACCESSES[name], bits=bits, loaded=frozenset(loaded))
    if name in _BULK_ACCESSES:
        return plain._replace(access=_BULK_ACCESSES[name])
    if name == "BRA" and "DIV" not in modifiers:  # BRA.DIV is taken only by a warp that has diverged
        condition, _, label = operands.partition("`(")
        return plain._replace(jump=label.partition(")")[0], falls_through=guarded or bool(condition.strip()))
    if name in ("EXIT", "RET"):
        return plain._replace(jump="", falls_through=guarded)
    return plain._replace(calls=name == "CALL", multiplies=name == "FMUL")
