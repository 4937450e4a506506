// A reporter for `node --test`.
"use strict";

const { resolve } = require("node:path");
const report = require("./report.cjs");

/** @param {AsyncIterable<{type: string, data: any}>} events */
module.exports = async function* (events) {
  /** The names of the suites and tests that are open, by depth. @type {string[]} */
  const names = [];
  report.emit("begin", { runner: "node --test" });
  for await (const { type, data } of events) {
    if (type === "test:start") names.splice(data.nesting, Infinity, data.name);
    if (type !== "test:pass" && type !== "test:fail") continue;
    const passed = type === "test:pass";
    const error = data.details?.error;
    const isFile = data.nesting === 0 && resolve(data.name) === data.file;
    // A suite or a file is worth a line only when it fails for a reason of its own.
    if ((isFile || data.details?.type === "suite") && (passed || error?.failureType === "subtestsFailed")) continue;
    const marked = (data.skip !== undefined && "skipped") || (data.todo !== undefined && "expected_failure");
    const path = isFile ? [] : [...names.slice(0, data.nesting), data.name];
    report.test(data.file ?? "", path, marked || (passed ? "passed" : "failed"), error?.message);
  }
  report.emit("end", { runner: "node --test" });
  yield "";
};
