"""`mpt info`: what mpt runs on here, and what Triton would lack on a GPU."""

import argparse
import os
import shutil
import sysconfig
from importlib import metadata
from pathlib import Path

import torch

from mpt.reporting.environment import environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Shows versions, devices, the back end of each, and the settings that bear on them."


def run(arguments: argparse.Namespace) -> None:
    print(describe())


def describe() -> str:
    """The text of `mpt info`."""
    facts = environment()
    rows = [(package, version or "not installed") for package, version in facts["versions"].items()]
    rows.append(("platform", facts["platform"]))
    for device in facts["devices"]:
        rows.append((device["device"], device["name"]))
        rows.append(("  back end", f"{device['backend'] or 'none'}: {device['reason']}"))
        if device["device"] == "cpu":
            rows.append(("  threads", facts["cpu_threads"]["how"]))
    if not torch.cuda.is_available():
        built = torch.backends.cuda.is_built()
        rows.append(("cuda", "torch sees no GPU" if built else "this build of torch has no GPU support"))
    if facts["versions"].get("triton"):
        rows += [("C compiler", _c_compiler()), ("Python.h", _python_header())]
    if torch.version.hip and (conflict := _triton_conflict()):
        rows.append(("warning", conflict))
    rows += facts["variables"].items()
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def _c_compiler() -> str:
    """The one that Triton builds its launcher with: `CC` if that is set, else gcc, else clang."""
    if (chosen := os.environ.get("CC")) is not None:
        return shutil.which(chosen) or f"missing: CC={chosen!r} is not a program; Triton needs one on a GPU, so fix CC"
    found = shutil.which("gcc") or shutil.which("clang")
    return found or "missing: Triton needs one on a GPU; install gcc or clang, or set CC"


def _python_header() -> str:
    scheme = sysconfig.get_default_scheme()
    # As in Triton: Debian's default scheme points to /usr/local, but its headers are under /usr.
    folder = sysconfig.get_paths("posix_prefix" if scheme == "posix_local" else scheme)["include"]
    if (header := Path(folder, "Python.h")).is_file():
        return str(header)
    return f"missing from {folder}: Triton needs it on a GPU; install Python's headers (python3-dev or python3-devel)"


def _triton_conflict() -> str | None:
    """A ROCm torch brings Triton under another name, so pip installs `triton` too, into the same folder."""
    providers = set(metadata.packages_distributions().get("triton", ()))
    if "triton" not in providers or len(providers) == 1:
        return None
    bundled = " ".join(sorted(providers - {"triton"}))
    return (
        f"triton and this torch's own {bundled} overwrite each other's files; run `pip uninstall triton {bundled}`, "
        "repeat the command that installed torch, and install mpt with --no-deps"
    )
