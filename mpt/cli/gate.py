"""The arguments of `mpt gate`, and the comparison that they describe."""

import argparse
import math
import signal
from contextlib import ExitStack
from pathlib import Path

from mpt.cli.outputs import check_writable, writing
from mpt.gate import against, audits, report
from mpt.gate.comparison import allow_missing, compare
from mpt.gate.findings import FAILING, Comparison, Outcome
from mpt.reporting.errors import CheckFailed, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] BASE NEW\n       %(prog)s [options] --against REV -- COMMAND ..."
    parser.description = (
        "Compares two JSON files of `mpt.benchmark`, `mpt bench`, `mpt audit` or pytest-benchmark, or runs a command "
        "that writes one in a git revision and in the working tree. The exit status is 1 if a case got worse or has "
        "vanished, and 2 if a file cannot be read, the command fails or no case can be judged."
    )
    # Not nargs="?", with which an option could not stand between the two.
    parser.add_argument("base", metavar="BASE", help="the results before the change").required = False
    parser.add_argument("new", metavar="NEW", help="the results after it").required = False
    parser.add_argument(
        "--against",
        metavar="REV",
        help=f"run COMMAND in turn in an export of REV and in the working tree; {against.PLACEHOLDER} in it stands "
        "for the file to write",
    )
    parser.add_argument(
        "--runs", type=int, metavar="N", help=f"runs of a benchmark on each side (default: {against.DEFAULT_RUNS})"
    )
    parser.add_argument(
        "--allow-missing",
        action="append",
        default=[],
        metavar="PATTERN",
        help="accept that the cases of this name have vanished; * and ? are wildcards; may be repeated",
    )
    parser.add_argument(
        "--threshold",
        type=_percentage,
        metavar="PERCENT",
        help="the slowdown that is allowed (default: 10%%); in audits, the growth in registers and instructions "
        "(default: 0%%)",
    )
    parser.add_argument(
        "--fail-on",
        nargs="+",
        action="extend",
        metavar="KIND",
        help=f"the readings of an audit that may fail: {', '.join(audits.KINDS)}, or clear for the first six; others "
        "are reported (default: all, and a kernel that has vanished)",
    )
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write the report for a pull request")


def _percentage(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more, such as 10%")
    if 0 < value < 1 and not text.endswith("%"):
        raise argparse.ArgumentTypeError(f"{text} is ambiguous; write {value * 100:g}% or {text}%")
    return value / 100


def run(arguments: argparse.Namespace) -> None:
    kinds = _kinds(arguments)
    if arguments.against is None:
        comparison, failure = _compare_files(arguments)
    else:
        comparison, failure = _compare_trees(arguments), f"the working tree is worse than {arguments.against}"
    comparison = allow_missing(comparison, arguments.allow_missing)
    if kinds and not comparison.is_of_audits:
        raise UsageError("--fail-on chooses among the readings of an audit; leave it out for benchmarks")
    if kinds:
        comparison = audits.failing_only_on(comparison, kinds)
    print(report.terminal(comparison), flush=True)
    if target := arguments.markdown:
        with writing(target):
            target.write_text(report.markdown(comparison), encoding="utf-8", errors="backslashreplace")
    if comparison.count(Outcome.VANISHED):
        raise CheckFailed(f"{failure}; --allow-missing accepts cases that vanished on purpose")
    if comparison.count(*FAILING):
        raise CheckFailed(failure)
    if not comparison.is_judged:
        raise UsageError("no case could be judged; the report above says why")


def _kinds(arguments: argparse.Namespace) -> set[str]:
    """--fail-on takes every word after it, so the two files may be among them."""
    words, known = list(arguments.fail_on or ()), ("clear", *audits.KINDS)
    if arguments.against is None and not arguments.after_dashes:
        missing = [arguments.base, arguments.new].count(None)
        if 0 < missing < len(words):
            words, arguments.after_dashes = words[:-missing], words[-missing:]
    if unknown := [word for word in words if word not in known]:
        raise UsageError(f"--fail-on {unknown[0]} is unknown; choose from {', '.join(known)}")
    return {kind for word in words for kind in (audits.CLEAR if word == "clear" else [word])}


def _compare_files(arguments: argparse.Namespace) -> tuple[Comparison, str]:
    """The comparison, and what to say if it fails."""
    paths = [Path(each) for each in (arguments.base, arguments.new, *arguments.after_dashes) if each is not None]
    if len(paths) != 2:
        raise UsageError("two files are required, BASE and NEW; or give --against REV -- COMMAND ...")
    if arguments.runs is not None:
        raise UsageError("--runs counts the runs of a command; it needs --against")
    base, new = paths
    if arguments.markdown and arguments.markdown.resolve() in (base.resolve(), new.resolve()):
        raise UsageError(f"--markdown {arguments.markdown} would overwrite an input; name another file")
    return compare(base, new, arguments.threshold), f"{new} is worse than {base}"


def _compare_trees(arguments: argparse.Namespace) -> Comparison:
    if arguments.base is not None or not arguments.after_dashes:
        raise UsageError("--against takes a command after --, and no files: --against main -- python bench.py {json}")
    runs = against.DEFAULT_RUNS if arguments.runs is None else arguments.runs
    if runs < 1:
        raise UsageError(f"--runs must be at least 1, got {runs}")
    if arguments.markdown:
        check_writable(arguments.markdown, "--markdown")
    with ExitStack() as stack:
        # A cancelled job and a closed terminal are cleaned up after as Ctrl-C is.
        for number in signal.Signals:
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        return against.compare(arguments.against, arguments.after_dashes, Path.cwd(), runs, arguments.threshold)
