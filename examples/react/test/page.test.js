// The page as a visitor meets it.
import assert from "node:assert/strict";
import { test } from "node:test";
import { gate, onPost, open, photograph, STATUS, stored } from "./browser.js";

test("the page counts down, waits and recovers, with the browser's date ten years off", async (context) => {
  const { page, seen, button } = await open(context, (page) =>
    page.addInitScript(() => {
      const now = Date.now;
      Date.now = () => now() - 315e9;
    }),
  );
  await page.getByText("3 of 3 left").waitFor();
  assert.equal(seen.questions, 1, "three components share one request");
  await photograph(page, "1-fresh");

  for (const [message, left] of [["Hello", 2], ["<b>Grüße</b>", 1], ["One more", 0]]) {
    await page.getByRole("textbox").fill(message);
    await button.click();
    await page.getByText(`${left} of 3 left`).waitFor();
  }
  assert.ok(await button.isDisabled());
  // Until the status route answers, the wait comes from headers that are rounded up.
  await page.getByText(/again in (10|\d) s/).waitFor();
  const seconds = Number((await page.getByRole("timer").textContent()).match(/in (\d+) s/)[1]);
  assert.ok(seconds >= 3 && seconds <= 10, `${seconds} s`);
  const asked = seen.questions;
  await page.getByText(`again in ${seconds - 2} s`).waitFor();
  assert.equal(seen.questions, asked, "counting down asks nothing");
  await photograph(page, "2-waiting");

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
    const { page, button } = await open(context, (page) => page.route(STATUS, (route) => route.fulfill(reply)));
    await page.getByText(message).waitFor();
    assert.ok(await button.isEnabled());
  }
});

test("a 429 from the status route is a wait, which ends even if the route then fails", async (context) => {
  const replies = [{ status: 429, headers: { "retry-after": "2" } }];
  const { page, button } = await open(context, (page) =>
    page.route(STATUS, (route) => route.fulfill(replies.pop() ?? { status: 500 })),
  );
  await page.getByRole("timer").waitFor();
  assert.ok(await button.isDisabled());
  await page.getByText("answered 500").waitFor();
  assert.ok(await button.isEnabled());
});

test("the count follows refills, though nothing was refused", async (context) => {
  const { seen, shows, send } = await open(context);
  await send("One");
  await send("Two");
  await shows("1 of 3 left");
  await shows("3 of 3 left");
  assert.ok(seen.questions <= 8, `${seen.questions} questions`);
});

test("a stopped server is told in plain words, and the page recovers when it is back", async (context) => {
  const { server, page, box, button, shows, send } = await open(context);
  await shows("3 of 3 left");
  await server.stop();
  await send("Anyone there?", "may not have been sent");
  await shows("the server could not be reached");
  await photograph(page, "4-server-down");

  await server.start();
  await shows("3 of 3 left");
  await shows("Not sent: “Anyone there?” has not arrived");
  assert.equal(await box.inputValue(), "Anyone there?");
  await button.click();
  await shows("Sent: “Anyone there?”");
  assert.deepEqual(await stored(server), ["Anyone there?"]);
});

test("a send that another tab left no room for says so at once, with the wait", async (context) => {
  const first = await open(context);
  const { page, box, button, shows, send } = await open(context, undefined, first.server);
  await shows("3 of 3 left");
  // This tab hears nothing of the other until it sends.
  await page.route(STATUS, () => {});
  for (const text of ["One", "Two", "Three"]) await first.send(text);
  await send("Four", "Not sent: “Four” was over the limit");
  assert.match(await page.getByRole("timer").textContent(), /again in \d+ s/);
  await shows("0 of 3 left");
  assert.ok(await button.isDisabled());
  assert.equal(await box.inputValue(), "Four");
  await photograph(page, "5-other-tab");
});

test("with the status route down, a 429 still starts a countdown that ends", async (context) => {
  const first = await open(context);
  const down = (page) => page.route(STATUS, (route) => route.fulfill({ status: 502 }));
  const { page, button, shows, send } = await open(context, down, first.server);
  for (const text of ["One", "Two", "Three"]) await first.send(text);
  await send("Four", "Not sent");
  await page.getByRole("timer").waitFor();
  assert.ok(await button.isDisabled());
  await button.click();
  await shows("Sent: “Four”");
});

test("after a reload on a slow link, Send is off until the quota is known", async (context) => {
  const { page, seen, box, button, shows, send } = await open(context);
  for (const text of ["One", "Two", "Three"]) await send(text);
  const [answer, arrive] = gate();
  await page.route(STATUS, async (route) => {
    const response = await route.fetch();
    await answer;
    await route.fulfill({ response });
  });
  await page.reload();
  await shows("Looking up your quota");
  assert.ok(await button.isDisabled());
  assert.equal(await page.getByRole("timer").count(), 0);
  await box.fill("Too soon");
  await box.press("Enter");
  arrive();
  await page.getByRole("timer").waitFor();
  assert.equal(seen.posts, 3);
});

test("a double click posts once, and what is typed during a send stays", async (context) => {
  const { server, page, seen, box, button, shows } = await open(context);
  const [link, deliver] = gate();
  await onPost(page, (route) => link.then(() => route.continue()));
  await box.fill("First");
  await button.dblclick();
  await shows("Sending “First”");
  await box.fill("Second");
  await photograph(page, "6-sending");
  deliver();
  await shows("Sent: “First”");
  assert.deepEqual([await box.inputValue(), seen.posts, await stored(server)], ["Second", 1, ["First"]]);
});

test("a send to a hung server times out, and is stored once however often it was tried", async (context) => {
  const { server, page, seen, button, shows, send } = await open(context);
  await shows("3 of 3 left");
  server.process.kill("SIGSTOP");
  await send("Hello?", "Sending");
  await shows("No answer from the server");
  await button.click();
  await shows("Sending “Hello?”");
  server.process.kill("SIGCONT");
  await shows("Sent: “Hello?”");
  await page.getByRole("listitem").waitFor();
  assert.deepEqual([seen.posts, await stored(server)], [2, ["Hello?"]]);
});

test("a message whose reply is lost, or cut off by a reload, turns out to be sent", async (context) => {
  const { server, page, box, shows, send } = await open(context);
  await onPost(page, (route) => route.fetch().then(() => route.abort()));
  await send("Reply lost");

  const [arrived, arrive] = gate();
  await onPost(page, (route) => route.fetch().then(arrive));
  await send("Reloaded", "Sending");
  await arrived;
  await page.reload();
  await shows("Sent: “Reloaded”");
  assert.deepEqual([await box.inputValue(), await stored(server)], ["", ["Reloaded", "Reply lost"]]);
});

test("outcomes and the wait are in live regions, and the keyboard's focus stays", async (context) => {
  const { page, box, button, shows } = await open(context);
  await shows("3 of 3 left");
  for (const text of ["One", "Two", "Three"]) {
    await box.fill(text);
    await button.press("Enter");
    await page.getByRole("status").getByText(`Sent: “${text}”`).waitFor();
  }
  await page.locator("[aria-live=polite]").getByRole("timer").waitFor();
  assert.ok(await button.isDisabled());
  assert.ok(await button.evaluate((button) => button === document.activeElement));
});

test("a blank message spends nothing, and a reload keeps the draft and the messages", async (context) => {
  const { page, seen, box, button, shows, send } = await open(context);
  for (const blank of ["", "   "]) {
    await box.fill(blank);
    await button.click();
    assert.notEqual(await box.evaluate((box) => box.validationMessage), "");
  }
  const long = "Kept".repeat(70);
  await send(long);
  await shows("2 of 3 left");
  assert.equal(seen.posts, 1);
  await photograph(page, "7-long");
  await box.fill("Half a thou");
  await page.reload();
  await page.getByRole("listitem").getByText(long).waitFor();
  assert.equal(await box.inputValue(), "Half a thou");
});

test("a closed rule has no countdown, and the page notices when it opens", async (context) => {
  const json = { allowed: false, limit: 0, remaining: 0, reset: 0, retryAfter: null };
  const { page, button, shows } = await open(context, (page) => page.route(STATUS, (route) => route.fulfill({ json })));
  await shows("The guestbook is closed");
  assert.deepEqual([await button.isDisabled(), await page.getByRole("timer").count()], [true, 0]);
  await photograph(page, "8-closed");
  await page.unroute(STATUS);
  await shows("3 of 3 left");
  assert.ok(await button.isEnabled());
});
