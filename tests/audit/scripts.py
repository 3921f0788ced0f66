"""Audits scripts, for the tests of this folder."""

import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from mpt import cli

triton = pytest.importorskip("triton")

HERE = Path(__file__).parent
SLOW = pytest.mark.slow
AUDITS_SCRIPTS = [
    pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing"),
    pytest.mark.usefixtures("shared_server"),
]


def audit(script, folder, *options):
    """The options begin with the targets."""
    path = folder / "audit.json"
    assert cli.main(["audit", str(script), "--json", str(path), "--target", *options]) == 0
    return json.loads(path.read_text())


def audit_suite(suite, folder, target, *arguments):
    """By pytest, without this project's settings and plugins."""
    alone = ["-q", "-c", os.devnull, "--rootdir", str(suite.parent), "--noconftest", "-p", "no:cacheprovider"]
    return audit("-mpytest", folder, target, "--", str(suite), "--disable-plugin-autoload", *alone, *arguments)


def kernels_of(document):
    (target,) = document["targets"].values()
    return target["kernels"]


def work_of(document):
    """By the test's name, without its file."""
    (target,) = document["targets"].values()
    return {name.rpartition("::")[2]: work for name, work in target["work"].items()}


def launches_in(work):
    return {name: each["count"] for name, each in work["kernels"].items()}


def misplaced(kernels):
    accesses = [each for kernel in kernels.values() for each in kernel["accesses"]]
    return [each for each in accesses if f"tl.{each['kind']}(" not in each["statement"]]


def audit_beside_cuobjdump(script, folder, target):
    """The kernels, once their registers and widths have been found equal to what cuobjdump prints for the cubins."""
    (folder / "keep.py").write_text(
        f"import os, runpy\nos.environ['TRITON_CACHE_DIR'] = {str(folder)!r}\n"
        f"runpy.run_path({str(script)!r}, run_name='__main__')"
    )
    kernels = kernels_of(audit(folder / "keep.py", folder, target))
    tools, theirs, ours = triton.knobs.nvidia, [], []
    environment = {**os.environ, "NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
    for cubin in folder.glob("*/*.cubin"):
        text = subprocess.check_output([tools.cuobjdump.path, "-res-usage", "-sass", cubin], env=environment, text=True)
        widths = Counter()
        for name, modifiers in re.findall(r"\b(LDG|LDGSTS|STG)(\.\S+)", text):
            bits = re.search(r"\.[US]?(8|16|64|128|256)\b", modifiers)
            widths["store" if name == "STG" else "load", int(bits[1]) if bits else 32] += 1
        theirs.append((cubin.stem, int(re.search(r"REG:(\d+)", text)[1]), sorted(widths.items())))
    for kernel in kernels.values():
        widths = Counter()
        for each in kernel["accesses"]:
            widths[each["kind"], each["bits"]] += each["count"]
        ours.append((kernel["function"], kernel["registers"], sorted(widths.items())))
    assert sorted(ours) == sorted(theirs)
    return kernels
