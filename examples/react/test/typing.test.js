// A visitor who types on, whatever the link and the server do.
import assert from "node:assert/strict";
import { test } from "node:test";
import { gate, onPost, open, photograph, stored } from "./browser.js";

const OFFLINE = "The server could not be reached. Your draft is kept";

test("a server that restarts while the visitor types is noticed, and no outcome stays untrue", async (context) => {
  const { server, page, box, shows, send } = await open(context);
  await send("Before");
  await shows("3 of 3 left");
  await box.pressSequentially("Half a ");
  await server.stop();
  await shows(OFFLINE);
  await page.keyboard.type("thought");
  await photograph(page, "9-offline");

  await server.start();
  await shows("The server no longer has “Before”");
  await shows("3 of 3 left");
  assert.deepEqual([await page.getByText(OFFLINE).count(), await page.getByText("Sent:").count()], [0, 0]);
  await photograph(page, "10-restarted");
  await page.keyboard.press("Enter");
  await shows("Sent: “Half a thought”");
  assert.deepEqual(await stored(server), ["Half a thought"]);
});

test("after a long outage, the quota is back as soon as the list is", async (context) => {
  const { server, page, seen, shows } = await open(context);
  await shows("3 of 3 left");
  await server.stop();
  await shows(OFFLINE);
  // Each failed question doubles the pause, so after eight the next is 30 s away or more.
  while (seen.questions < 9) await page.evaluate(() => dispatchEvent(new Event("focus")));
  await server.start();
  await page.getByText("3 of 3 left").waitFor({ timeout: 15_000 });
});

test("a rule that closes while the visitor types keeps the draft until it opens", async (context) => {
  const { server, page, seen, box, button, shows, send } = await open(context);
  await shows("3 of 3 left");
  // The list is held back, so that the page learns of the closing from its send.
  await page.route("**/api/messages", (route) => route.request().method() === "POST" && route.continue());
  await server.stop();
  await server.start("--closed");
  await send("Too late", "Not sent: the guestbook was closed");
  await shows("The guestbook is closed");
  await box.press("Enter");
  assert.deepEqual([await button.isDisabled(), await page.getByRole("timer").count(), seen.posts], [true, 0, 1]);
  await photograph(page, "11-closed-draft");

  await page.unroute("**/api/messages");
  await page.reload();
  await shows("The guestbook is closed");
  await server.stop();
  await server.start();
  await button.click();
  await shows("Sent: “Too late”");
  assert.deepEqual(await stored(server), ["Too late"]);
});

test("a paste that is too long is kept whole and not sent, and the limit shows", async (context) => {
  const { server, page, seen, box, button, shows, send } = await open(context);
  await shows("3 of 3 left");
  const long = "Too much. ".repeat(31) + "Ten more!!";
  await box.focus();
  await page.keyboard.insertText(long);
  await box.press("Enter");
  await shows("Too long: 320 / 280 characters");
  assert.deepEqual([await box.inputValue(), await button.isDisabled(), seen.posts], [long, true, 0]);
  await photograph(page, "12-too-long");

  // Each of these is two UTF-16 units, and one character to the server.
  const longest = "🌊".repeat(280);
  await send(longest);
  assert.deepEqual(await stored(server), [longest]);
});

test("messages that are typed on a slow link arrive as typed, and in order", async (context) => {
  const { server, page, box, shows } = await open(context);
  await shows("3 of 3 left");
  const [link, deliver] = gate();
  await onPost(page, (route) => link.then(() => route.continue()));
  await box.pressSequentially("Hello\nSecond note\nThi");
  await shows("Sending “Second note”");
  await photograph(page, "13-two-sending");
  deliver();
  await shows("Sent: “Second note”");
  await page.keyboard.type("rd\n");
  await shows("Sent: “Third”");
  assert.deepEqual([await box.inputValue(), await stored(server)], ["", ["Third", "Second note", "Hello"]]);
});

test("messages that fail after the visitor has typed on are kept apart from the draft", async (context) => {
  const { server, page, box, shows } = await open(context);
  await shows("3 of 3 left");
  const [link, cut] = gate();
  await onPost(page, (route) => link.then(() => route.abort()));
  await box.pressSequentially("One\nTwo\nThree");
  cut();
  await shows("Not sent: “Two” has not arrived");
  await page.unroute("**/api/messages");
  await page.reload();
  await shows("3 of 3 left");
  await photograph(page, "14-stranded");
  await box.press("Enter");
  await shows("Sent: “Three”");

  await page.getByRole("button", { name: "Discard" }).last().click();
  await page.getByRole("button", { name: "Try again" }).click();
  await shows("Sent: “One”");
  assert.deepEqual([await page.getByText("Not sent").count(), await stored(server)], [0, ["One", "Three"]]);
});

test("on a phone, a long draft that is refused shows the reason and the wait first", async (context) => {
  const { server, page, box, shows, send } = await open(context);
  await shows("3 of 3 left");
  await page.setViewportSize({ width: 320, height: 520 });
  for (const id of ["1", "2", "3"]) await page.request.post(`${server.url}/api/messages`, { data: { id, text: id } });
  const long = "A long story. ".repeat(20).trim();
  await send(long, "was over the limit");
  assert.match(await page.getByRole("timer").textContent(), /reached the limit.*again in \d+ s/);
  const [wait, outcome] = [await page.getByRole("timer").boundingBox(), await page.getByRole("status").boundingBox()];
  assert.ok(wait.y < outcome.y && outcome.y + outcome.height < 520, "both are on the first screen");
  assert.ok(outcome.height <= 3 * 24, `${outcome.height} px is over three lines`);
  assert.equal(await box.inputValue(), long);
  await photograph(page, "15-long-refused");
});
