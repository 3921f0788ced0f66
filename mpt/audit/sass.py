"""Reads NVIDIA's machine code, with the tools that come with Triton."""

import re
import subprocess
import tempfile
from pathlib import Path, PurePath
from typing import Any

import triton

from mpt.audit.machine import Instruction, Listing, Resources

_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(@\S+\s+)?([\w.]+)(.*);")
_SOURCE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_LABEL = re.compile(r"(\S+):")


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
    return parse(_run(triton.knobs.nvidia.nvdisasm, ["--print-code", "--print-line-info"], kernel))


def parse(text: str) -> Listing:
    code, source = Listing([], {}), ("", 0)
    for line in text.splitlines():
        if found := _INSTRUCTION.match(line):
            guard, opcode, operands = found.groups()
            if opcode != "NOP":
                code.instructions.append(
                    _decode(bool(guard), opcode, operands)._replace(file=source[0], line=source[1])
                )
        elif found := _SOURCE.match(line):
            source = PurePath(found[1]).name, int(found[2])
        elif found := _LABEL.match(line):
            code.labels[found[1]] = len(code.instructions)
    return code


def _decode(guarded: bool, opcode: str, operands: str) -> Instruction:
    name, *modifiers = opcode.split(".")
    registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
    plain = Instruction(frozenset(registers))
    if name in ("LDG", "STG"):
        bits = next((int(m.lstrip("US")) for m in modifiers if re.fullmatch(r"[US]?\d+", m)), 32)
        if name == "STG":
            return plain._replace(store_bits=bits)
        return plain._replace(load_bits=bits, loaded=frozenset(range(registers[0], registers[0] + max(1, bits // 32))))
    if name == "BRA" and "DIV" not in modifiers:  # BRA.DIV is taken only by a warp that has diverged
        condition, _, label = operands.partition("`(")
        return plain._replace(jump=label.partition(")")[0], falls_through=guarded or bool(condition.strip()))
    if name in ("EXIT", "RET"):
        return plain._replace(jump="", falls_through=guarded)
    return plain._replace(calls=name == "CALL", multiplies=name == "FMUL")
