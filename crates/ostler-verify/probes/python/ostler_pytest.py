"""A pytest plug-in that reports every test, and then runs canary tests that must fail."""

from __future__ import annotations

import os
from typing import Any, Callable

import ostler_report as report


def attach(config_module: Any) -> None:
    config_module.default_plugins += (__name__,)


def pytest_configure(config: Any) -> None:
    is_worker = hasattr(config, "workerinput")
    if is_worker or report.begin("pytest"):
        config.pluginmanager.register(Probe(config, is_worker), "ostler-probe")


class Probe:
    def __init__(self, config: Any, is_worker: bool) -> None:
        self.config = config
        # Under xdist the controller sees the results, and the workers load the project's code.
        self.is_worker = is_worker
        self.root = str(getattr(config, "rootpath", None) or config.rootdir)
        self.results: dict[str, tuple[str, str]] = {}
        # A first failure must not hide the rest of the suite.
        config.option.continue_on_collection_errors = True
        config.option.maxfail = 0

    def record(self, node: str, status: str, detail: str, is_group: bool = False) -> None:
        if self.is_worker:
            return
        path, separator, name = node.partition("::")
        file = report.in_project(os.path.normpath(os.path.join(self.root, path))) or path
        is_doctest_in_source = file.endswith(".py") and "." in name.partition("[")[0]
        home = None if is_group or is_doctest_in_source or name == os.path.basename(file)[:-3] else file
        report.emit("test", id=file + separator + name, status=status, detail=detail, file=home, is_group=is_group)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            detail = str(report.longrepr).strip().splitlines()[-1:]
            self.record(report.nodeid, "failed" if report.failed else "skipped", "".join(detail), is_group=True)

    def pytest_runtest_logreport(self, report: Any) -> None:
        status, detail = self.results.get(report.nodeid, ("passed", ""))
        if report.outcome == "rerun":
            status = "flaky"
        elif report.failed:
            status, detail = "failed", getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
        elif status != "failed" and hasattr(report, "wasxfail"):
            status = "expected_failure"
        elif status != "failed" and report.skipped and not hasattr(report, "context"):
            status = "skipped"
        self.results[report.nodeid] = status, detail

    def pytest_sessionfinish(self, session: Any, exitstatus: int) -> None:
        for node, (status, detail) in self.results.items():
            self.record(node, status, detail)
        if exitstatus == 0 and not self.is_worker and len(self.results) < session.testscollected:
            report.emit("anomaly", what="pytest stopped before it had run every test")
        if report.WANTS_CANARY and getattr(session, "items", None):
            self.run_canaries(session)
            self.report_hooks_from_source()
            report.report_replacements("_pytest", "pytest", "pluggy", "unittest", "doctest", "builtins")

    def pytest_unconfigure(self) -> None:
        if self.is_worker:
            report.report_installed_copies()
        else:
            report.end("pytest")

    def run_canaries(self, session: Any) -> None:
        import unittest

        import pytest
        from _pytest.runner import runtestprotocol

        def false_assertion() -> None:
            assert session is None

        def nothing_raised() -> None:
            with pytest.raises(ValueError):
                pass

        def unequal() -> None:
            unittest.TestCase().assertEqual(1, 2)

        def not_close() -> None:
            assert pytest.approx(1) == 2

        def fails(body: Callable[[], None]) -> bool:
            item = pytest.Function.from_parent(session, name="test_canary", callobj=body)
            del item.fixturenames[:]
            return any(result.outcome == "failed" for result in runtestprotocol(item, log=False))

        try:
            all_fail = all(fails(body) for body in (false_assertion, nothing_raised, unequal, not_close))
        except Exception:
            # A plug-in that cannot handle a planted test says nothing about the change. The base has it too.
            return
        if all_fail:
            report.emit("canary", suite="pytest")
        else:
            report.emit("anomaly", what="a test that was planted to fail passed")

    def report_hooks_from_source(self) -> None:
        hooks = self.config.pluginmanager.hook
        for name, hook in vars(hooks).items():
            for implementation in hook.get_hookimpls() if name.startswith(("pytest_runtest", "pytest_pyfunc")) else ():
                file = report.written_by_project(getattr(implementation.function, "__func__", implementation.function))
                if file:
                    report.emit("anomaly", what=f"{file} hooks into {name}")
