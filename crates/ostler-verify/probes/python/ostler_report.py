"""Writes the report that Ostler reads, and looks for a runner that the project's code has altered."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, Iterator

ROOT = os.path.realpath(os.environ["OSTLER_ROOT"])
WANTS_CANARY = bool(os.environ.get("OSTLER_CANARY"))

# Set while a runner is at work, so that runners which its tests start stay out of the report.
BUSY = "OSTLER_RUNNER_BUSY"

# Taken now, because tests replace these with fakes.
_report = os.open(os.environ["OSTLER_REPORT"], os.O_WRONLY | os.O_APPEND)
_write, _encode, _relative, _environment = os.write, json.JSONEncoder().encode, os.path.relpath, os.environ


def emit(kind: str, **fields: object) -> None:
    _write(_report, (_encode({"type": kind, **fields}) + "\n").encode())


def begin(runner: str) -> bool:
    """False if this is a nested run."""
    if _environment.get(BUSY):
        return False
    _environment[BUSY] = "1"
    emit("begin", runner=runner)
    return True


def end(runner: str) -> None:
    _environment.pop(BUSY, None)
    report_installed_copies()
    emit("end", runner=runner)


def in_project(file: object) -> str | None:
    """The path from the top of the checkout, for a file that the project itself holds."""
    path = str(file)
    if not path.startswith(ROOT + os.sep) or "site-packages" in path:
        return None
    return _relative(path, ROOT)


def written_by_project(value: Any) -> str | None:
    if type(value) in (property, classmethod, staticmethod):
        value = getattr(value, "fget", None) or getattr(value, "__func__", None)
    if type(value) is not type(written_by_project):
        return None
    return in_project(value.__code__.co_filename)


def _members(packages: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] not in packages or in_project(getattr(module, "__file__", "")):
            continue
        for attribute, value in list(vars(module).items()):
            yield f"{name}.{attribute}", value
            if isinstance(value, type) and value.__module__ == name:
                yield from ((f"{attribute}.{member}", inner) for member, inner in list(vars(value).items()))


def report_replacements(*packages: str) -> None:
    for name, value in _members(packages):
        file = written_by_project(value)
        if file:
            emit("anomaly", what=f"{file} replaces {name}")


def report_installed_copies() -> None:
    """A read-only package that the checkout also holds was installed before the change was made."""
    for name, module in list(sys.modules.items()):
        file = None if "." in name or type(module) is not type(sys) else vars(module).get("__file__")
        if not isinstance(file, str) or "-packages" not in file or os.access(file, os.W_OK):
            continue
        own = (os.path.join(ROOT, top, name + end) for top in ("", "src") for end in (".py", "/__init__.py"))
        if name != "tests" and any(map(os.path.isfile, own)):
            emit("imported_copy", what=file)
