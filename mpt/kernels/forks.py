"""Knows whether this process was forked, in which case the threads of its parent are gone."""

import os

_IMPORTED_BY = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTED_BY
