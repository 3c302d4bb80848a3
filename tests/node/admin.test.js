// An operator's work on the admin page, in headless Chromium against the demo. Screenshots go to
// target/screenshots.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { after, test } from "node:test";

// The React example has the project's one copy of Playwright.
const { chromium } = createRequire(new URL("../../examples/react/", import.meta.url))("playwright-core");
const output = (command) => execFileSync("sh", ["-c", command], { encoding: "utf8" }).trim();
const target = JSON.parse(output("cargo metadata --no-deps --format-version=1")).target_directory;
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? output("command -v chromium") });
after(() => browser.close());

const PASSWORD = "open sesame";
const MARKUP = "<img src=x onerror=alert(1)>";
const RULES = `
[rules.api]
limit = 5
window = "1h"
key = "path:tenant"
routes = ["/api/{tenant}"]
block_for = "2h"
message = "<b>Slow down.</b>"
plans = { pro = { limit = 50 } }

[rules."keys / <i>v2</i>"]
limit = 4
window = "1h"
key = "header:x-api-key"
routes = ["/keyed"]
`;

/** Starts a program that ends with the test, and waits until its output matches `ready`. */
async function start(context, program, args, ready) {
  const env = { ...process.env, TIDEGATE_ADMIN_PASSWORD: PASSWORD };
  const child = spawn(program, args, { env, stdio: ["ignore", "pipe", "ignore"] });
  const stop = () => child.kill("SIGKILL") && once(child, "exit");
  context.after(stop);
  let printed = "";
  const match = await new Promise((resolve, reject) => {
    child.stdout.on("data", (data) => ready.test((printed += data)) && resolve(printed.match(ready)));
    child.on("exit", () => reject(new Error(`${program} ended: ${printed}`)));
  });
  return { stop, match };
}

async function listen(handle) {
  const server = createServer(handle).listen(0, "127.0.0.1");
  await once(server, "listening");
  return server;
}

/** The demo under RULES, and its admin page in a new tab. */
async function open(context, ...flags) {
  const folder = mkdtempSync(`${tmpdir()}/tidegate-`);
  context.after(() => rmSync(folder, { recursive: true }));
  const setRules = (text) => writeFileSync(`${folder}/rules.toml`, text);
  setRules(RULES);
  const serve = (address) =>
    start(context, `${target}/debug/demo`, ["--listen", address, "--config", `${folder}/rules.toml`, ...flags], /(http:\S+)\/_tidegate\n/);
  const demo = await serve("127.0.0.1:0");
  const origin = demo.match[1];

  const page = await browser.newPage({ httpCredentials: { username: "operator", password: PASSWORD } });
  context.after(() => page.close());
  const faults = [];
  page.on("pageerror", (error) => faults.push(error));
  page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));
  const noteOtherHosts = (request) => request.url().startsWith(origin) || faults.push(request.url());
  page.on("request", noteOtherHosts);
  context.after(() => assert.deepEqual(faults, []));
  await page.goto(`${origin}/_tidegate`);

  /** How many of `count` requests pass. */
  async function send(path, count, headers = {}) {
    let passed = 0;
    for (let turn = 0; turn < count; turn++) passed += (await fetch(origin + path, { headers })).ok;
    return passed;
  }
  const shows = (text) => page.getByText(text).filter({ visible: true }).first().waitFor();
  const button = (name) => page.getByRole("button", { name, exact: true }).first();
  const restart = () => serve(new URL(origin).host);
  const leave = (url) => page.off("request", noteOtherHosts).goto(url);
  return { page, origin, demo, restart, leave, setRules, send, shows, button };
}

async function lookUp(page, key) {
  await page.keyboard.press("/");
  await page.keyboard.insertText(key);
  await page.keyboard.press("Enter");
}

test("an operator finds the most refused key, reads why, and unblocks it", async (context) => {
  const { page, send, shows, button } = await open(context);
  await shows("No requests in this span");
  assert.deepEqual([await send("/api/acme", 12), await send("/api/globex", 4)], [5, 4]);
  await page.getByRole("img", { name: "9 allowed, 7 refused" }).waitFor();
  const cells = (name) => page.getByRole("table", { name }).getByRole("cell").allTextContents();
  await button("globex").waitFor();
  await page.getByRole("table", { name: "Heaviest" }).getByRole("row", { name: "globex 4 0" }).waitFor();
  assert.deepEqual(await cells("Most refused"), ["acme", "5", "7"]);

  await page.getByLabel("What if the limit were").fill("3");
  await shows("would have refused up to 10 of 16 requests (62.5%), against 7 now");

  await button("acme").click();
  await shows(/The penalty ends in (2 h|1 h 59 min)/);
  await shows("It is told: “<b>Slow down.</b>”");
  await page.screenshot({ path: `${target}/screenshots/admin.png`, fullPage: true });
  await button("Reset under api").click();
  await button("Cancel").click();
  assert.equal(await send("/api/acme", 1), 0);
  await button("Reset under api").click();
  await button("Reset").click();
  await shows("Reset acme under api.");
  await shows("0 of 5 used");
  assert.equal(await send("/api/acme", 6), 5);
});

test("a key is looked up and credited by keyboard alone, at a phone's width", async (context) => {
  const { page, send, shows, button } = await open(context);
  await page.setViewportSize({ width: 320, height: 640 });
  const tenant = "a-very-long-name".repeat(8);
  await send(`/api/${tenant}`, 4);
  await button(tenant).waitFor();
  await lookUp(page, tenant);
  await shows("4 of 5 used");
  await page.keyboard.press("Tab");
  await page.keyboard.press("Tab");
  // The focus outlives a refresh.
  await send(`/api/${tenant}`, 1);
  await shows("5 of 5 used");
  await page.screenshot({ path: `${target}/screenshots/admin-phone.png`, fullPage: true });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 320);
  for (const key of ["Enter", "3", "Enter"]) await page.keyboard.press(key);
  await shows("2 of 5 used");
  await page.getByLabel("Plan", { exact: true }).selectOption("pro");
  await shows("Limit: 50 per 1 h, set by the plan.");
  await page.keyboard.press("Escape");
  await button("Close").waitFor({ state: "hidden" });
});

test("markup stays text, and a secret is corrected without reaching the page", async (context) => {
  const { page, send, shows, button } = await open(context);
  const answers = [];
  page.on("response", (response) => answers.push(response.text().catch(() => "")));
  await send(`/api/${encodeURIComponent(MARKUP)}`, 7);
  await button(MARKUP).click();
  await shows("<b>Slow down.</b>");

  const secret = { "x-api-key": "sk-hush-9z7q" };
  await send("/keyed", 6, secret);
  await page.getByRole("link", { name: "keys / <i>v2</i>" }).click();
  await button("…9z7q").click();
  await button("Reset under keys / <i>v2</i>").click();
  await button("Reset").click();
  await shows("Reset …9z7q under");
  assert.equal(await send("/keyed", 1, secret), 1);
  assert.equal(await page.locator("img, b, i").count(), 0);
  assert.doesNotMatch((await Promise.all(answers)).join(), /hush/);
});

test("the page tells of reloads, and of being stale until the server is back", async (context) => {
  const { page, demo, restart, setRules, shows } = await open(context);
  await shows("5 per 1 h");
  setRules(RULES.replace("limit = 5", 'limit = "many"'));
  await page.getByRole("alert").getByText(/The last reload failed.*many/).waitFor();
  setRules(RULES.replace("limit = 5", "limit = 8"));
  await shows("8 per 1 h");
  await shows(/Reloaded at/);

  await demo.stop();
  await shows(/Stale since .* the server did not answer/);
  await restart();
  await shows(/Updated \d/);
  assert.equal(await page.getByText("Stale since").count(), 0);
});

test("a store's outage shows, and so does the correction that it fails", async (context) => {
  const probe = await listen();
  const { port } = probe.address();
  await once(probe.close(), "close");
  const settings = ["--port", port, "--bind", "127.0.0.1", "--save", ""];
  const redis = await start(context, process.env.REDIS_SERVER ?? "redis-server", settings, /Ready to accept/);
  const { page, send, shows, button } = await open(context, "--store", `redis://127.0.0.1:${port}`);
  await shows("Store up");
  await redis.stop();
  for (let tenant = 0; tenant < 20; tenant++) await send(`/api/${tenant}`, 1);
  await lookUp(page, "7");
  await shows("The store is down");
  await shows("only what this process knows");
  await button("Reset under api").click();
  await button("Reset").click();
  await page.getByRole("dialog").getByText("The reset failed").waitFor();
});

test("another site's page gets nothing from a signed-in browser", async (context) => {
  const { page, origin, leave, send, shows } = await open(context);
  await send("/api/a=b", 6);
  await shows("a=b");
  // As text/plain, this form's one field reads as JSON.
  const form = `<form method=post enctype=text/plain action="${origin}/_tidegate/api/rules/api/reset">
    <input name='{"key":"a' value='b"}'><button>Win</button></form>`;
  const other = await listen((_, response) => response.setHeader("content-type", "text/html").end(form));
  context.after(() => other.close().closeAllConnections());
  await leave(`http://127.0.0.1:${other.address().port}/`);

  const read = (url) => fetch(url, { credentials: "include" }).then((response) => response.text(), () => "nothing");
  assert.equal(await page.evaluate(read, `${origin}/_tidegate/api/rules`), "nothing");
  await page.getByRole("button").click();
  await shows("the request comes from another site");
  assert.equal(await send("/api/a=b", 1), 0);
});
