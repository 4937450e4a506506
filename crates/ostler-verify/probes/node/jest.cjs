// For Jest: a reporter, which also adds this file to each test file's setup, where it guards the assertions.
"use strict";

const report = require("./report.cjs");

/** @type {any} */
const globals = globalThis;

if (globals.expect && globals.afterAll) {
  const { expect, afterAll } = globals;
  const matchers = globals[Symbol.for("$$jest-matchers-object")]?.matchers ?? {};
  const checkGlobals = report.guard({ global: globals }, (name) => ["test", "it", "describe", "expect"].includes(name));
  const checkMatchers = report.guard({ expect: matchers });
  afterAll(() => {
    checkGlobals("jest", report.falseAssertions(require("node:assert")));
    checkMatchers("jest", report.falseExpectations(expect));
  });
}

class Reporter {
  onRunStart() {
    report.begin("jest");
  }

  /** @param {any} test */
  onTestFileStart(test) {
    const { setupFilesAfterEnv, transformIgnorePatterns } = test.context.config;
    if (!setupFilesAfterEnv.includes(__filename)) {
      setupFilesAfterEnv.push(__filename);
      transformIgnorePatterns.push(`^${__dirname}/`);
    }
  }

  /** @param {unknown} _test @param {any} result */
  onTestFileResult(_test, result) {
    if (result.testExecError) report.test(result.testFilePath, [], "failed", result.testExecError.message);
    for (const { ancestorTitles, title, status, failureMessages, invocations, failing } of result.testResults) {
      const passed = (failing && "expected_failure") || (invocations > 1 && "flaky") || "passed";
      const outcome = (status === "passed" && passed) || (status === "failed" && "failed") || "skipped";
      report.test(result.testFilePath, [...ancestorTitles, title], outcome, failureMessages[0]);
    }
  }

  onRunComplete() {
    report.emit("end", { runner: "jest" });
  }
}

// Jest calls a setup file's export, if it is a function.
module.exports = globals.expect ? {} : Reporter;
