// Tells Ostler what OpenCode does. `ostler connect` wrote this, and `ostler disconnect` removes it.

import { spawn, spawnSync } from "node:child_process";

const [PROGRAM, ...ARGUMENTS] = ["ostler"];
const REPORTED = /^(session\.(created|status|idle|error|deleted|execution\.\w+)|(permission|question)\.\w+)$/;

/** @typedef {{type: string, properties?: any, data?: any}} Event */
/** @typedef {(request: any, decision: string) => Promise<unknown>} Reply */

/** @param {string} cwd @param {string[]} words @param {"pipe" | "ignore"} stdout */
function start(cwd, words, stdout) {
  const child = spawn(PROGRAM, [...ARGUMENTS, ...words], { cwd, stdio: ["pipe", stdout, "ignore"] });
  child.on("error", () => {});
  child.stdin?.on("error", () => {});
  return child;
}

/** Follows one project's events. @param {string} cwd @param {Reply} reply @returns {(event: Event) => void} */
function reporter(cwd, reply) {
  /** @type {Map<string, import("node:child_process").ChildProcess>} */
  const recorders = new Map();
  /** @type {Map<string, {tool?: string, input?: unknown}>} */
  const calls = new Map();

  /** The event as `opencode run --format json` would print it. @param {Event} event */
  function printed({ type, properties, data }) {
    const part = properties?.part;
    if (part?.type === "tool") return /completed|error/.test(part.state.status) && { type: "tool_use", part };
    if (part?.type === "text") return part.time?.end && { type: "text", part };
    if (part?.type.startsWith("step-")) return { type: part.type.replace("-", "_"), part };
    switch (type) {
      case "session.error":
      case "session.execution.failed":
        return { type: "error", error: (properties ?? data).error };
      case "session.text.ended":
        return { type: "text", part: data };
      case "session.step.ended":
        return { type: "step_finish", part: { ...data, id: data.assistantMessageID, reason: data.finish } };
      case "session.tool.input.started":
        return void calls.set(data.id, { tool: data.name });
      case "session.tool.called":
        return void calls.set(data.id, { ...calls.get(data.id), input: data.input });
      case "session.tool.success":
      case "session.tool.failed": {
        const { tool, input } = calls.get(data.id) ?? {};
        const output = data.content?.map((/** @type {{text?: string}} */ piece) => piece.text).join("\n");
        calls.delete(data.id);
        return { type: "tool_use", part: { id: data.id, tool, state: { input, output, metadata: data.metadata, error: data.error?.message } } };
      }
    }
  }

  /** @param {Event} event @param {any} body */
  function ask(event, body) {
    const hook = start(cwd, ["hook", "opencode"], "pipe");
    hook.stdin?.end(JSON.stringify(event));
    hook.stdout?.once("data", (text) => reply(body, `${text}`.includes('"allow"') ? "once" : "reject").catch(() => {}));
  }

  return (event) => {
    const body = event.properties ?? event.data ?? {};
    const { sessionID } = body;
    if (!sessionID || process.env.OSTLER_ASKS) return;
    const line = printed(event);
    if (line) {
      if (!recorders.has(sessionID)) {
        const recorder = start(cwd, ["record", "wrap", "--agent", "opencode", "--", "cat"], "ignore");
        recorder.unref();
        recorders.set(sessionID, recorder);
      }
      recorders.get(sessionID)?.stdin?.write(`${JSON.stringify({ ...line, sessionID, timestamp: Date.now() })}\n`);
    }
    if (/^session\.(idle|execution\.(?!started))/.test(event.type)) {
      recorders.get(sessionID)?.stdin?.end();
      recorders.delete(sessionID);
    }
    if (event.type === "permission.asked") return ask(event, body);
    if (REPORTED.test(event.type) || event.type === "session.inbox.enqueued" || (body.part?.type === "text" && !body.part.time && !body.part.synthetic)) {
      // In order, and before OpenCode can exit. It takes a few milliseconds.
      spawnSync(PROGRAM, [...ARGUMENTS, "hook", "opencode"], { cwd, input: JSON.stringify(event), timeout: 2000 });
    }
  };
}

export default {
  id: "ostler",

  /** OpenCode 1. @param {any} context */
  async server({ client, directory }) {
    const report = reporter(directory, ({ id, sessionID }, response) =>
      client.postSessionIdPermissionsPermissionId({ path: { id: sessionID, permissionID: id }, body: { response } }));
    return { event: async (/** @type {{event: Event}} */ { event }) => report(event) };
  },

  /** OpenCode 2. @param {any} context */
  async setup(context) {
    const report = reporter(context.location?.directory ?? process.cwd(), ({ id, sessionID }, decision) =>
      context.permission.reply({ sessionID, requestID: id, decision, ...(decision === "reject" && { message: "A person denied this." }) }));
    (async () => {
      for await (const event of context.event.subscribe()) report(event);
    })().catch(() => {});
  },
};
