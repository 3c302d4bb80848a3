// Headless Chromium and the real server. Screenshots go to target/screenshots.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { after } from "node:test";
import { chromium } from "playwright-core";

const run = (program, ...args) => execFileSync(program, args, { encoding: "utf8" }).trim();
const target = JSON.parse(run("cargo", "metadata", "--no-deps", "--format-version=1")).target_directory;
const executablePath = process.env.CHROMIUM ?? run("sh", "-c", "command -v chromium");
const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
after(() => browser.close());

export const STATUS = "**/api/rate-limit*";

/** A server of the test's own, which can be stopped and started again on the same port. */
export async function serve(context) {
  const server = {
    async start(...flags) {
      const address = server.url ? new URL(server.url).host : "127.0.0.1:0";
      server.process = spawn(`${target}/debug/examples/react`, [address, ...flags]);
      server.url = String(await once(server.process.stdout, "data")).trim();
    },
    stop: () => server.process.kill("SIGKILL") && once(server.process, "exit"),
  };
  context.after(() => server.stop());
  await server.start();
  return server;
}

/** The page in a new tab, with counts of its status questions and its posts. */
export async function open(context, prepare = async () => {}, server = undefined) {
  server ??= await serve(context);
  const page = await browser.newPage({ viewport: { width: 640, height: 520 } });
  context.after(() => page.close());
  const seen = { questions: 0, posts: 0 };
  page.on("request", (request) => {
    seen.questions += request.url().includes("/api/rate-limit");
    seen.posts += request.method() === "POST";
  });
  page.on("pageerror", assert.fail);
  await prepare(page);
  await page.goto(server.url);
  const [box, button] = [page.getByRole("textbox"), page.getByRole("button", { name: "Send" })];
  const shows = (text) => page.getByText(text).waitFor();
  async function send(text, outcome = `Sent: “${text}”`) {
    await box.fill(text);
    await button.click();
    await page.getByRole("status").getByText(outcome).waitFor();
  }
  return { server, page, seen, box, button, shows, send };
}

/** The texts that the server has, the newest first. */
export const stored = async (server) => (await (await fetch(`${server.url}/api/messages`)).json()).map(({ text }) => text);

/** Answers the page's posts with `handle`, and leaves its reads of the list alone. */
export const onPost = (page, handle) =>
  page.route("**/api/messages", (route) => (route.request().method() === "POST" ? handle(route) : route.fallback()));

/** Takes a picture at a desktop's width and a phone's, where nothing may stick out. */
export async function photograph(page, name) {
  for (const [width, suffix] of [[320, "-phone"], [640, ""]]) {
    await page.setViewportSize({ width, height: 520 });
    await page.screenshot({ path: `${target}/screenshots/${name}${suffix}.png` });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), width);
  }
}

/** A promise, and the function that fulfils it. */
export function gate() {
  let release;
  return [new Promise((resolve) => (release = resolve)), release];
}
