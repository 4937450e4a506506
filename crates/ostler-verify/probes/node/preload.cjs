// Loaded by every Node process in a check. Attaches Ostler's probes where the process is a test runner.
"use strict";

// Set while a runner is at work, so that runners which its tests start stay out of the report.
const BUSY = "OSTLER_RUNNER_BUSY";

/** @param {string} suite @param {Record<string, any>} owners */
function guardAssertions(suite, owners) {
  const report = require("./report.cjs");
  const assert = require("node:assert");
  const check = report.guard({ assert, "assert.strict": assert.strict, ...owners });
  // Required again, because a hook on `require` may hand out another module by now.
  return () => check(suite, report.falseAssertions(require("node:assert")));
}

/** A process that `node --test` started for one file. @param {string} file */
function attachToTestFile(file) {
  const report = require("./report.cjs");
  const runner = report.fromRoot(file);
  const check = guardAssertions(runner, { test: require("node:test") });
  report.emit("begin", { runner });
  // Not emitted when something calls `process.exit`.
  process.once("beforeExit", () => {
    check();
    report.emit("end", { runner });
  });
}

/** @param {string} program */
function attachToMocha(program) {
  const report = require("./report.cjs");
  const { Runner } = require("node:module").createRequire(program)("..");
  const check = guardAssertions("mocha", {});
  /** @type {Record<string, string>} */
  const statuses = { pass: "passed", fail: "failed", pending: "skipped" };
  const emit = Runner.prototype.emit;
  /** @param {string} event @param {any[]} details */
  Runner.prototype.emit = function (event, ...details) {
    const [test, error] = details;
    if (event in statuses) report.test(test.file ?? program, test.titlePath(), statuses[event], error?.message);
    if (event === "end") {
      check();
      report.emit("end", { runner: "mocha" });
    }
    return emit.call(this, event, ...details);
  };
  report.emit("begin", { runner: "mocha" });
}

/** @param {string} program */
function attach(program) {
  /** @param {string[]} flags */
  const add = (...flags) => {
    const end = process.argv.indexOf("--");
    process.argv.splice(end < 0 ? process.argv.length : end, 0, ...flags);
    require("./report.cjs").addedFlags.push(...flags);
  };
  if (process.env.NODE_TEST_CONTEXT) {
    attachToTestFile(program);
  } else if (/\/(\.bin\/jest|jest(-cli)?\/bin\/jest(\.js)?)$/.test(program)) {
    add("--reporters=default", `--reporters=${__dirname}/jest.cjs`, "--bail=0");
  } else if (/\/(\.bin\/vitest|vitest\/vitest\.mjs)$/.test(program)) {
    add("--reporter=default", `--reporter=${__dirname}/vitest-reporter.mjs`);
  } else if (/\/(\.bin|mocha\/bin)\/_?mocha(\.js)?$/.test(program) && !process.argv.some((flag) => /^--(loader|import|experimental|expose|harmony)/.test(flag))) {
    attachToMocha(require("node:fs").realpathSync(program));
  } else {
    return;
  }
  process.env[BUSY] = "1";
}

if (process.env.OSTLER_REPORT && !process.env[BUSY] && process.argv[1] && require("node:worker_threads").isMainThread) {
  try {
    attach(process.argv[1]);
  } catch {
    // A version of the runner that the probe does not fit still runs, and is judged by its exit status.
  }
}
