// A reporter for Vitest. It also adds the setup file that guards the assertions.
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";

import report from "./report.cjs";

const setup = fileURLToPath(new URL("vitest-setup.mjs", import.meta.url));

/** @param {string} file @param {any} task @param {string[]} names @param {boolean} isSource */
function visit(file, task, names, isSource) {
  const { state, errors = [], retryCount } = task.result ?? {};
  if (task.tasks) {
    if (errors.length) report.test(file, names, "failed", errors[0].message, isSource);
    for (const child of task.tasks) visit(file, child, [...names, child.name], isSource);
    return;
  }
  const passed = (task.fails && "expected_failure") || (retryCount && "flaky") || "passed";
  const status = (state === "pass" && passed) || (state === "fail" && "failed") || "skipped";
  report.test(file, names, status, errors[0]?.message, isSource);
}

export default class Reporter {
  /** @param {any} vitest */
  onInit(vitest) {
    this.vitest = vitest;
    for (const { config, vite, server } of vitest.projects ?? [vitest]) {
      if (config.browser?.enabled) continue;
      config.setupFiles.push(setup);
      (vite ?? server).config.server.fs.allow.push(fileURLToPath(new URL(".", import.meta.url)));
    }
    report.begin("vitest");
  }

  onTestRunEnd() {
    for (const file of this.vitest?.state.getFiles() ?? []) {
      visit(file.filepath, file, [], readFileSync(file.filepath, "utf8").includes("import.meta.vitest"));
    }
    if (this.vitest) report.emit("end", { runner: "vitest" });
    this.vitest = undefined;
  }

  // The same moment, before Vitest 3.
  onFinished() {
    this.onTestRunEnd();
  }
}
