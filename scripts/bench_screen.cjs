// Prints the median milliseconds from starting a hook to the frame that shows its event.

const { execFile, execSync } = require("node:child_process");
const { chromium } = require("playwright-core");

const [program, url] = process.argv.slice(2);

(async () => {
  const browser = await chromium.launch({ executablePath: execSync("command -v chromium").toString().trim() });
  const page = await browser.newPage();
  const times = [];
  await page.goto(url);
  for (let turn = 0; turn < 21; turn++) {
    const prompt = `Turn ${Math.random()}`;
    const shown = page.waitForFunction((text) => globalThis.document.body.textContent.includes(text) && Date.now(), prompt);
    await page.waitForTimeout(300);
    const started = Date.now();
    execFile(program, ["hook", "claude"]).stdin.end(JSON.stringify({ hook_event_name: "UserPromptSubmit", session_id: "s", prompt }));
    times.push((await (await shown).jsonValue()) - started);
  }
  process.stdout.write(`${times.sort((one, other) => one - other)[10]}`);
  await browser.close();
})();
