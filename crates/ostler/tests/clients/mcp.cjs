const assert = require("node:assert/strict");
const { execSync } = require("node:child_process");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");

(async () => {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(new StdioClientTransport({ command: process.env.OSTLER, args: ["mcp"], env: process.env }));
  const call = async (name, input, fails = false) => {
    const result = await client.callTool({ name, arguments: input });
    assert.equal(Boolean(result.isError), fails, JSON.stringify(result));
    return result.structuredContent;
  };
  const names = (await client.listTools()).tools.map((tool) => tool.name);
  assert(names.includes("land") && !names.includes("approve"));
  assert.equal(names.includes("server_merge_pull"), process.argv[2] === "--server");
  if (process.argv[2] === "--server") {
    assert(!names.includes("server_accept_findings"));
    await call("server_open_issue", { title: "Fix the discount" });
    const { number } = await call("server_open_pull", { title: "Fix it", head: "fix", base: "main", body: "Closes #1" });
    assert.match((await call("server_review_pull", { number, event: "APPROVE" }, true)).message, /only a person/);
    const { sha } = await call("server_merge_pull", { number });
    assert.equal((await call("server_show_evidence", { ref: sha })).statement.intent.id, "#1");
    assert.equal((await call("server_list_issues", { state: "closed", repository: "dev/shop" })).result.length, 2);
    return client.close();
  }

  const { id: run } = await call("start_run", { task: "Fix the discount", agent_command: process.argv[2], quick: true });
  assert.equal((await call("wait_for_run", { run })).verdict.outcome, "verified");
  assert.match((await call("approve", { run }, true)).message, /only a person/);
  assert.match((await call("read_diff", { run })).result, /\/ 100/);
  const { landed } = await call("land", { run });
  assert.equal((await call("read_evidence", { revision: landed })).run, run);
  assert.equal((await call("verify_record", { target: run })).ok, true);
  assert.equal((await call("read_intent", { run })).result, "Fix the discount");
  assert.equal((await call("read_history", { verb: "landed" })).result[0].run, run);

  const { path, branch } = await call("open_workspace", {});
  execSync("echo 'Own work' >own.txt && git add . && git commit -qm 'Add own work'", { cwd: path });
  const proposal = { run: (await call("open_proposal", { revision: branch })).id };
  await call("wait_for_run", proposal);
  await call("review_proposal", { ...proposal, approves: true, note: "Mine is fine" }, true);
  assert((await call("land", proposal)).landed);

  const bakeoff = { task: "Add a file", agent_commands: ["touch new", "exit 1"], quick: true };
  const group = (await call("start_bakeoff", bakeoff)).id;
  const { winner, runs } = await call("wait_for_group", { group });
  assert.deepEqual([winner, runs[1].phase], [runs[0].id, "failed"]);
  assert.match((await call("pick_winner", { run: winner }, true)).message, /only a person/);
  assert.equal((await call("show_group", { group })).state, "done");
  await client.close();
})();
