// Runs before each Vitest test file, and guards its assertions.
import { createRequire } from "node:module";

// @ts-expect-error The project under test supplies it.
import { afterAll, chai, expect } from "vitest";

const require = createRequire(`${process.env.OSTLER_PROBES}/node/`);
const report = require("./report.cjs");

const isWatched = (/** @type {string} */ name) => /^(assert|toBe|toEqual|toStrictEqual|toThrow)$/.test(name);
const check = report.guard({ expect: chai.Assertion.prototype }, isWatched);

afterAll(() => check("vitest", [...report.falseExpectations(expect), ...report.falseAssertions(require("node:assert"))]));
