"""The `mpt` command. Exit status: 0 fine, 1 a check failed, 2 a wrong call or an unreadable file."""

import argparse
import io
import sys
from collections.abc import Sequence

import mpt
from mpt.cli import audit, bench, gate, info, tune
from mpt.reporting.errors import CheckFailed, UsageError

_INTERRUPTED = 130  # What a shell reports for Ctrl-C.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mpt", description="Tools around mpt's fused optimizer step.")
    parser.add_argument("--version", action="version", version=f"mpt {mpt.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, module, summary in (
        ("info", info, "show versions, devices and the back end of each"),
        ("bench", bench, "time mpt beside the stock PyTorch recipe"),
        ("audit", audit, "read the GPU kernels' machine code, without a GPU"),
        ("gate", gate, "compare benchmarks or audits, and fail on a regression"),
        ("tune", tune, "fill the GPU autotuning cache ahead of time"),
    ):
        command = commands.add_parser(name, help=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    # What follows `--` is for the gated or audited command. It is set aside, since argparse would drop a further `--`.
    split = words.index("--") if words[:1] in (["gate"], ["audit"]) and "--" in words else len(words)
    return _parser().parse_args(words[:split], argparse.Namespace(after_dashes=words[split + 1 :]))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names are the user's, and the terminal may be ASCII.
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:  # argparse has printed the help, the version or the error.
        return int(stop.code or 0)
    try:
        arguments.run(arguments)
    except CheckFailed as error:
        print(f"mpt {arguments.command}: check failed: {error}", file=sys.stderr)
        return 1
    except UsageError as error:
        print(f"mpt {arguments.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
