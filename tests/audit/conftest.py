import json

import pytest

from mpt import cli
from tests.processes import fork_server


@pytest.fixture(scope="module")
def shared_server():
    """The audit would start one without the imports that later tests need."""
    fork_server()


@pytest.fixture
def gate(tmp_path, capsys):
    def run(base, new, *options, lines_with="FAIL"):
        paths = [tmp_path / "base.json", tmp_path / "new.json"]
        for path, document in zip(paths, (base, new), strict=True):
            path.write_text(json.dumps(document))
        capsys.readouterr()
        status = cli.main(["gate", *map(str, paths), *options])
        return status, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if lines_with in line]

    return run
