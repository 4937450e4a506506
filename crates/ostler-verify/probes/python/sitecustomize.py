"""Loaded by every Python in a check. Attaches Ostler's probes when pytest or unittest is imported."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PROBES = {"_pytest.config": "ostler_pytest", "unittest.runner": "ostler_unittest"}
HERE = os.path.dirname(__file__)


def find_elsewhere(name: str, path: list[str] | None) -> ModuleSpec | None:
    from importlib.machinery import PathFinder

    return PathFinder.find_spec(name, [entry for entry in path or sys.path if entry != HERE])


class AttachProbes:
    """An import hook that runs a probe's `attach` right after the runner's module is loaded."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = find_elsewhere(name, path) if name in PROBES else None
        if spec is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_attach(module: ModuleType) -> None:
            load(module)
            # Loaded by path, so that a file of the same name in the project cannot stand in for it.
            sys.path.insert(0, HERE)
            try:
                probe = __import__(PROBES[name])
            finally:
                sys.path.remove(HERE)
            probe.attach(module)

        loader.exec_module = load_and_attach
        return spec


def run_hidden_sitecustomize() -> None:
    spec = find_elsewhere("sitecustomize", None)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if os.environ.get("OSTLER_REPORT"):
    sys.meta_path.insert(0, AttachProbes())
run_hidden_sitecustomize()
