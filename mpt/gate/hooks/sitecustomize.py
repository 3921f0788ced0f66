"""Python runs this as it starts. It makes a side import its own code, take turns, and list the libraries it loads."""

from __future__ import annotations

import atexit
import ctypes
import importlib
import importlib.util
import json
import os
import re
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_HERE = os.path.dirname(__file__)
_PACKAGE_ROOTS = ("src", "python", "lib", "")


class SideFinder:
    """An import finder. What the others find in the working tree, it takes from this side's tree instead.

    An editable install names the working tree by its absolute path, in a .pth file or in a finder of its own.
    """

    def __init__(self, working_tree: str, tree: str, ignored_folders: list[str]) -> None:
        self.working_tree, self.tree = Path(working_tree), Path(tree)
        self.ignored_folders = tuple(ignored_folders)

    def counterpart(self, path: str) -> str:
        """The same place in this side's tree. These hooks and any environment within the working tree are shared."""
        if _HERE in (path, os.path.dirname(path)):
            return path
        real = os.path.realpath(path)
        if self.tree == self.working_tree or not f"{real}/".startswith(f"{self.working_tree}/"):
            return path
        relative = Path(real).relative_to(self.working_tree)
        is_shared = f"{relative}/".startswith(self.ignored_folders) or "site-packages" in relative.parts
        return path if is_shared or Path(real).is_relative_to(self.tree) else str(self.tree / relative)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.has_location and spec.origin and (file := self.counterpart(spec.origin)) != spec.origin:
            if not os.path.exists(file):
                raise ModuleNotFoundError(f"{name} is in the working tree, but not in the revision", name=name)
            spec = importlib.util.spec_from_file_location(name, file)
        if spec and name == "mpt.bench.timing":
            _take_turns_once_loaded(spec.loader)
        return spec


def _take_turns_once_loaded(loader: Any) -> None:
    execute = loader.exec_module

    def exec_module(module: Any) -> None:
        execute(module)
        module.interleave = importlib.import_module("mpt_gate_turns").in_turn(module.interleave)

    loader.exec_module = exec_module


def _log_libraries(log: Path) -> None:
    """Appends the path of each shared library that this process loads. An audit hook would slow the benchmark."""

    def note(*paths: Any) -> None:
        with log.open("ab") as file:
            file.write(b"".join(os.fsencode(os.path.realpath(path)) + b"\n" for path in paths if path))

    def create_module(self: Any, spec: ModuleSpec, original: Any = ExtensionFileLoader.create_module) -> Any:
        note(spec.origin)
        return original(self, spec)

    def open_library(self: Any, name: Any, *more: Any, original: Any = ctypes.CDLL.__init__, **options: Any) -> None:
        note(name)
        original(self, name, *more, **options)

    # These note a load at once, since a forked worker runs no exit handler. torch.ops.load_library uses the second.
    ExtensionFileLoader.create_module, ctypes.CDLL.__init__ = create_module, open_library  # type: ignore
    if (maps := Path("/proc/self/maps")).exists():  # Linux also lists what the libraries themselves have loaded.
        atexit.register(lambda: note(*set(re.findall(rb" (/.*\.so.*)", maps.read_bytes()))))
    note()  # The file also tells the gate that this hook has run.


def _install(side: Path) -> None:
    finder = SideFinder(**json.loads((side / "trees.json").read_text(encoding="utf-8")))
    sys.path[:] = map(finder.counterpart, sys.path)
    sys.meta_path.insert(0, finder)
    # After the standard library, but before an installed copy of the project, which both sides would import.
    installed = (k for k, entry in enumerate(sys.path) if entry.endswith(("site-packages", "dist-packages")))
    roots = [root for name in _PACKAGE_ROOTS if not ((root := finder.tree / name) / "__init__.py").exists()]
    position = next(installed, len(sys.path))
    sys.path[position:position] = map(str, roots)
    # Set only here, where it can be imported: a command that replaces PYTHONPATH must not fail for it.
    plugins = [*filter(None, os.environ.get("PYTEST_PLUGINS", "").split(",")), "mpt_gate_turns"]
    os.environ["PYTEST_PLUGINS"] = ",".join(dict.fromkeys(plugins))
    _log_libraries(side / "libraries")
    # This file hides the installation's own sitecustomize, which is still to run.
    hidden = PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != _HERE])
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    _install(Path(os.environ["MPT_GATE_SIDE"]))
