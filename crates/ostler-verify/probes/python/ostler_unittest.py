"""Reports every test that unittest's text runner runs, and then runs canary tests that must fail."""

from __future__ import annotations

import sys
from typing import Any, Callable

import ostler_report as report

STATUSES = {
    "addSuccess": "passed",
    "addFailure": "failed",
    "addError": "failed",
    "addUnexpectedSuccess": "failed",
    "addSubTest": "failed",
    "addSkip": "skipped",
    "addExpectedFailure": "expected_failure",
}


def attach(runner_module: Any) -> None:
    runner = runner_module.TextTestRunner
    run = runner.run

    def run_and_report(self: Any, suite: Any) -> Any:
        if not report.begin("unittest"):
            return run(self, suite)
        results: dict[str, dict[str, object]] = {}
        make_result = self._makeResult
        self._makeResult = lambda: watch(make_result(), results)
        self.failfast = False
        try:
            result = run(self, suite)
        finally:
            del self._makeResult
        for fields in results.values():
            report.emit("test", **fields)
        if report.WANTS_CANARY:
            run_canaries()
            report.report_replacements("unittest", "doctest", "builtins")
        report.end("unittest")
        return result

    runner.run = run_and_report


def watch(result: Any, results: dict[str, dict[str, object]]) -> Any:
    def recording(method: str) -> Callable[..., Any]:
        original = getattr(result, method)

        def record(test: Any, *details: Any) -> Any:
            error = details[-1] if details else None
            if method != "addSubTest" or error is not None:
                fields = describe(getattr(test, "test_case", test))
                if results.get(str(fields["id"]), {}).get("status") != "failed":
                    detail = f"{error[0].__name__}: {error[1]}" if isinstance(error, tuple) else ""
                    last_line = "".join(detail.strip().splitlines()[-1:]) if fields["is_group"] else detail
                    results[str(fields["id"])] = {**fields, "status": STATUSES[method], "detail": last_line}
            return original(test, *details)

        return record

    for method in STATUSES:
        setattr(result, method, recording(method))
    return result


def describe(test: Any) -> dict[str, object]:
    kind = type(test)
    if kind.__module__ == "unittest.loader":
        return {"id": test._testMethodName, "is_group": True}
    if kind.__name__ == "_ErrorHolder":
        # Its id reads "setUpClass (module.Class)".
        owner = test.id().partition("(")[2].rstrip(")")
        return {"id": "::".join(owner.rsplit(".", 1)) if "Class" in test.id().split()[0] else owner, "is_group": True}
    if kind.__module__ == "doctest" or not hasattr(test, "_testMethodName"):
        return {"id": test.id(), "is_group": False}
    file = report.in_project(getattr(sys.modules.get(kind.__module__), "__file__", ""))
    return {"id": f"{kind.__module__}::{kind.__qualname__}::{test._testMethodName}", "file": file, "is_group": False}


def run_canaries() -> None:
    import unittest

    class Canaries(unittest.TestCase):
        def test_equal(self) -> None:
            self.assertEqual(1, 2)

        def test_true(self) -> None:
            self.assertTrue(False)

        def test_raises(self) -> None:
            self.assertRaises(ValueError, int)

    names = ("test_equal", "test_true", "test_raises")
    result = unittest.TestResult()
    unittest.TestSuite(map(Canaries, names)).run(result)
    if len(result.failures) == len(names) and not result.wasSuccessful():
        report.emit("canary", suite="unittest")
    else:
        report.emit("anomaly", what="a test that was planted to fail passed")
