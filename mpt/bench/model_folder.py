"""Chooses the files of a model's folder that hold each weight once."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from mpt.reporting.errors import UsageError

_SHARD = re.compile(r"-([0-9]+)-of-([0-9]+)(?=\.)")  # model-00001-of-00004.safetensors
_VARIANT = re.compile(r"\.(?:(?:fp|bf|int)[0-9]+\w*|(?:non?_)?ema)(?=\.)")  # model.fp16.safetensors


def weight_files(folder: Path) -> list[Path]:
    """The files that the index lists, or without one all but duplicates. Raises if a shard is missing."""
    files = _visible(folder, "*.safetensors")
    lists = {index: _listed(folder / index) for index in _visible(folder, "*.safetensors*.index*.json")}
    # A download of one variant often brings the indexes of all.
    in_use = [index for index, listed in lists.items() if not files or any((folder / n).exists() for n in listed)]
    if in_use:
        names = [name for index in _without_copies(in_use) for name in lists[index]]
    else:
        names = [name for file in _without_copies(files) for name in _shards(folder, file)]
    if not names:
        raise UsageError(f"--workload {folder}: the directory holds no .safetensors file")
    for name in names:
        if not (folder / name).is_file():
            raise UsageError(f"--workload {folder}: the shard {name} is missing; download it, or name a single file")
    return [folder / name for name in dict.fromkeys(names)]


def _visible(folder: Path, pattern: str) -> list[str]:
    """The matching names without hidden files, such as the `._model.safetensors` that macOS leaves."""
    return sorted(path.name for path in folder.glob(pattern) if not path.name.startswith("."))


def _without_copies(names: Iterable[str]) -> list[str]:
    """One name for each model: a whole file before a shard, and the plain weights before a variant."""
    chosen: dict[str, str] = {}
    for name in sorted(names, key=len):
        chosen.setdefault(_VARIANT.sub("", _SHARD.sub("", name)), name)
    # Mistral's folders hold all the weights a second time, under other tensor names.
    return sorted([name for name in chosen.values() if not name.startswith("consolidated")] or chosen.values())


def _listed(index: Path) -> list[str]:
    try:
        document = json.loads(index.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {index}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{index} is not JSON ({error}); download it again") from error
    match document:
        case {"weight_map": dict(files)} if files and all(isinstance(name, str) for name in files.values()):
            return sorted(set(files.values()))
    raise UsageError(f"{index} has no weight_map from tensors to files; download it again")


def _shards(folder: Path, name: str) -> list[str]:
    """The names of all the shards that this one belongs with, or just its own."""
    if not (match := _SHARD.search(name)):
        return [name]
    first = 1 if int(match[1]) else 0
    # If more are announced than the folder has files, one of these is already missing.
    count = min(int(match[2]), len(list(folder.iterdir())) + 1)
    before, after = name[: match.start(1)], name[match.end(1) :]
    names = [f"{before}{number:0{len(match[1])}}{after}" for number in range(first, first + count + 1)]
    # Some models count from 0 up to and including the number after "of".
    return names if (folder / names[-1]).is_file() else names[:-1]
