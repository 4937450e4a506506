// With SCREENSHOTS set to a folder, this also saves each page at two widths.

const assert = require("node:assert/strict");
const { execSync } = require("node:child_process");
const { chromium } = require("playwright-core");

const [url, story, agent] = process.argv.slice(2);

(async () => {
  const browser = await chromium.launch({ executablePath: execSync("command -v chromium").toString().trim() });
  const page = await browser.newPage({ ignoreHTTPSErrors: true });
  const complaints = [];
  page.setDefaultTimeout(45_000);
  page.on("pageerror", (error) => complaints.push(error.message));
  page.on("console", (message) => message.type() === "error" && complaints.push(message.text()));
  page.on("request", (request) => assert.equal(new URL(request.url()).origin, new URL(url).origin));
  page.on("dialog", (dialog) => (dialog.type() === "confirm" ? dialog.accept() : complaints.push(dialog.message())));

  const press = (name) => page.getByRole("button", { name, exact: true }).click();
  const see = (text) =>
    page.getByText(text).first().waitFor().catch(async () => assert.fail(`no "${text}" in: ${await page.innerText("body")}\n${complaints}`));
  const look = async (name, text) => {
    await see(text);
    for (const [width, colorScheme] of [[375, "dark"], [1440, "light"]]) {
      await page.setViewportSize({ width, height: 800 });
      await page.emulateMedia({ colorScheme });
      assert.equal(await page.evaluate("document.documentElement.scrollWidth"), width, `${name} is too wide`);
      if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}-${width}.png`, fullPage: true });
    }
  };
  const visit = async (link, text) => {
    await page.getByRole("navigation").getByRole("link", { name: link }).click();
    await look(link.toLowerCase().replace(" ", "-"), text);
  };

  await page.goto(url);
  if (story === "run") {
    await look("empty", "No agent is at work yet");
    await visit("New run", "Land it once");
    await page.getByLabel("Task").fill("Fix the discount, which is ten times too large");
    await page.getByLabel("Ask me").selectOption("tests");
    await page.getByText("More").click();
    await page.getByLabel("A command as the agent").fill(agent);
    await press("Start");
    await look("tests", "The tests that will judge");
    const tests = page.getByLabel("tests/run.sh");
    await tests.fill(`${await tests.inputValue()}# Edited by a person\n`);
    await press("Approve the tests");
    await see("Verified, and not landed");
    await see("+# Edited by a person");
    await page.locator(".file", { hasText: "/ 100" }).locator(".added button").first().click();
    await page.keyboard.type("Say why");
    await look("run", "Verdict: verified");
    await press("Send to the agent");
    await see("+# Percent means of a hundred");
    await see("Verified, and not landed");
    await press("Land");
    await see("Landed as");
    await visit("trajectory", "Only failures");
    await page.getByLabel("Text").fill("no such words");
    await press("Filter");
    await see("No event matches");
    await visit("lineage", "revises");
    await visit("evidence", "What was signed");
    assert.deepEqual(await page.locator(".figure").allTextContents(), ["Yes", "Yes", "Yes"]);
    await visit("Spend", "By day");
    await visit("Log", "Undo");
    await press("Undo");
    await see("rolled back");
  } else if (story === "team") {
    const follow = (name) => page.getByRole("link", { name }).first().click();
    await look("sign-in", "The server's operator makes one");
    await page.getByLabel("Token").fill(agent);
    complaints.length = 0; // The page that asks for a token has status 401.
    await press("Sign in");
    await look("proposals", "tampered");
    await follow("bend-the-test");
    await look("refused", "Accept the findings");
    await page.getByLabel("Comment").fill("Leave the test as it is");
    await press("Request changes");
    await see("changes requested");
    await follow("shop");
    await visit("Issues", "Ten percent off takes");
    await follow("Ten percent off takes");
    await look("issue", "<img src=x onerror=alert(1)>");
    await press("Close it");
    await see("Reopen");
    await follow("shop");
    await follow("divide-by-100");
    await see("0 of 1 approval");
    await press("Approve");
    await look("proposal", "· approved");
    await press("Merge");
    await page.getByText("Merged by reviewer").getByRole("link").click();
    await look("commit", "change, by reviewer");
    await follow("dev");
    await page.getByLabel("The reason for a stop").fill("An agent is looping");
    await press("Stop everything");
    await look("org", "dev is stopped");
    await follow("Ostler");
    await look("home", "There is no repository yet");
    await press("Sign out");
    await see("The server's operator makes one");
  } else if (story === "governed") {
    await page.getByRole("link", { name: "Look and decide" }).click();
    await look("plan", "Revert it");
    await press("Authorise this plan");
    await press("Ship");
    await look("accepted", "Accepted by test@example.com");
  } else if (story === "bakeoff") {
    await page.locator("li", { hasText: "Which verified candidate" }).getByRole("link").click();
    await look("bakeoff", "tampered");
    await page.getByRole("row", { name: "+2 -1 in 2 files" }).getByRole("button", { name: "Pick" }).click();
    await see("and has landed");
  } else if (story === "swarm") {
    await page.locator("li", { hasText: "Start these 4 lanes?" }).getByRole("link").click();
    await look("lanes", "<img src=x onerror=alert(1)>");
    await press("Start the lanes");
    await look("swarm", "Failed: parser; held: a-name");
    assert.equal(await page.locator(".graph > path").count(), 3);
  } else {
    await visit("Board", "Upgrade the build scripts");
    await visit("Queue", "Verified, and not landed");
    await visit("Inbox", "<img src=x onerror=alert(1)>");
    await press("Allow");
    await see("Nothing needs you");
  }
  assert.deepEqual(complaints, []);
  await browser.close();
})();
