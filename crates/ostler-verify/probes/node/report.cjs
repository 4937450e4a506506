// Writes the report that Ostler reads, and checks that assertions still fail.
"use strict";

const { appendFileSync } = require("node:fs");
const { relative } = require("node:path");

const { OSTLER_REPORT = "", OSTLER_ROOT = "", OSTLER_CANARY } = process.env;
const { stringify } = JSON;

/** @param {string} type @param {object} fields */
function emit(type, fields) {
  appendFileSync(OSTLER_REPORT, `${stringify({ type, ...fields })}\n`);
}

/** What the preload added to the runner's command line. @type {string[]} */
const addedFlags = [];

/** Called once the runner has read its flags. Tests that share its process must not see them. @param {string} runner */
function begin(runner) {
  for (const flag of addedFlags.splice(0)) process.argv.splice(process.argv.lastIndexOf(flag), 1);
  emit("begin", { runner });
}

/** @param {string} path */
function fromRoot(path) {
  return relative(OSTLER_ROOT, path.replace(/^file:\/\//, ""));
}

/**
 * With no names, the result stands for the whole file. `isSource` says that the file is code as well as tests.
 * @param {string} path @param {string[]} names @param {string} status @param {string} [detail]
 */
function test(path, names, status, detail = "", isSource = false) {
  const file = fromRoot(path);
  const id = names.length ? `${file}::${names.join(" > ")}` : file;
  emit("test", { id, status, detail, file: isSource ? null : file, is_group: names.length === 0 });
}

/** @param {() => unknown} falsehood */
function throws(falsehood) {
  try {
    falsehood();
    return false;
  } catch {
    return true;
  }
}

/**
 * Notes the functions that `owners` hold now. The result reports those that were replaced since, and the false
 * assertions that no longer throw.
 * @param {Record<string, any>} owners @param {(name: string) => boolean} [isWatched]
 * @returns {(suite: string, falsehoods: (() => unknown)[]) => void}
 */
function guard(owners, isWatched = () => true) {
  const original = Object.entries(owners).flatMap(([label, owner]) =>
    Object.entries(Object.getOwnPropertyDescriptors(owner))
      .filter(([name, { value }]) => isWatched(name) && typeof value === "function")
      .map(([name, { value }]) => ({ label, owner, name, value })),
  );
  return (suite, falsehoods) => {
    if (!OSTLER_CANARY) return;
    for (const { label, owner, name, value } of original) {
      if (owner[name] !== value) emit("anomaly", { what: `${label}.${name} was replaced` });
    }
    if (falsehoods.every(throws)) emit("canary", { suite });
    else emit("anomaly", { what: "a false assertion did not fail" });
  };
}

/** @param {any} assert */
const falseAssertions = (assert) => [
  () => assert.ok(false),
  () => assert.equal(1, 2),
  () => assert.strictEqual(1, 2),
  () => assert.deepStrictEqual([1], [2]),
  () => assert.strict.equal(1, 2),
  () => assert.throws(() => {}),
];

/** @param {any} expect */
const falseExpectations = (expect) => [
  () => expect(1).toBe(2),
  () => expect([1]).toEqual([2]),
  () => expect([1]).toStrictEqual([2]),
  () => expect(1).toBeCloseTo(2),
  () => expect(0).toBeTruthy(),
  () => expect(() => {}).toThrow(),
];

module.exports = { addedFlags, begin, emit, fromRoot, test, guard, falseAssertions, falseExpectations };
