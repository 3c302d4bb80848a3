// The page in headless Chromium, against the real server. Screenshots go to target/screenshots.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { after, test } from "node:test";
import { chromium } from "playwright-core";

const run = (program, ...args) => execFileSync(program, args, { encoding: "utf8" }).trim();
const target = JSON.parse(run("cargo", "metadata", "--no-deps", "--format-version=1")).target_directory;
const executablePath = process.env.CHROMIUM ?? run("sh", "-c", "command -v chromium");
const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
after(() => browser.close());

/** A page on a server of its own, and the number of times that it has asked for the status. */
async function open(context, prepare = async () => {}) {
  const server = spawn(`${target}/debug/examples/react`, ["127.0.0.1:0"]);
  context.after(() => server.kill());
  const url = String(await once(server.stdout, "data")).trim();
  const page = await browser.newPage({ viewport: { width: 640, height: 460 } });
  const asked = { times: 0 };
  page.on("request", (request) => (asked.times += request.url().includes("/api/rate-limit")));
  page.on("pageerror", assert.fail);
  await prepare(page);
  await page.goto(url);
  return { page, asked, button: page.getByRole("button") };
}

const photograph = (page, name) => page.screenshot({ path: `${target}/screenshots/${name}.png` });

test("the page counts down, waits and recovers, with the browser's date ten years off", async (context) => {
  const { page, asked, button } = await open(context, (page) =>
    page.addInitScript(() => {
      const now = Date.now;
      Date.now = () => now() - 315e9;
    }),
  );
  await page.getByText("3 of 3 left").waitFor();
  assert.equal(asked.times, 1, "three components share one request");
  await photograph(page, "1-fresh");

  for (const [message, left] of [["Hello", 2], ["<b>Grüße</b>", 1], ["One more", 0]]) {
    await page.getByRole("textbox").fill(message);
    await button.click();
    await page.getByText(`${left} of 3 left`).waitFor();
  }
  assert.ok(await button.isDisabled());
  const seconds = Number((await page.getByRole("timer").textContent()).match(/in (\d+) s/)[1]);
  assert.ok(seconds >= 3 && seconds <= 10, `${seconds} s`);
  await photograph(page, "2-waiting");
  await page.getByText(`again in ${seconds - 2} s`).waitFor();
  assert.equal(asked.times, 4, "counting down asks nothing");

  await page.getByText(/[1-3] of 3 left/).waitFor();
  assert.ok(await button.isEnabled());
  assert.equal(await page.getByRole("timer").count(), 0);
  await photograph(page, "3-recovered");
  await page.getByRole("textbox").fill("Back again");
  await button.click();
  await page.getByRole("listitem").getByText("Back again").waitFor();
});

test("a status route that fails, or is something else, gives an error and a usable form", async (context) => {
  for (const [reply, message] of [[{ status: 503 }, "answered 503"], [{ body: "<html>" }, "check the provider's endpoint"]]) {
    const { page, button } = await open(context, (page) => page.route("**/api/rate-limit*", (route) => route.fulfill(reply)));
    await page.getByText(message).waitFor();
    assert.ok(await button.isEnabled());
  }
});

test("a 429 from the status route is a wait, which ends even if the route then fails", async (context) => {
  const replies = [{ status: 429, headers: { "retry-after": "2" } }];
  const { page, button } = await open(context, (page) =>
    page.route("**/api/rate-limit*", (route) => route.fulfill(replies.pop() ?? { status: 500 })),
  );
  await page.getByRole("timer").waitFor();
  assert.ok(await button.isDisabled());
  await page.getByText("answered 500").waitFor();
  assert.ok(await button.isEnabled());
});
