// Keys, rule names and messages come from strangers. They enter the page only as text nodes and
// attribute values, through `el`.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 8000;
const BARS = 60;
const TOP_ROWS = 10;
const SVG_TAGS = new Set(["svg", "g", "rect", "title"]);
const UNITS = [["d", 86_400_000], ["h", 3_600_000], ["min", 60_000], ["s", 1000], ["ms", 1]];
const ORIGINS = { rule: "the rule", plan: "the plan", code: "the app's code", override: "an override" };

const byId = (id) => document.getElementById(id);

/** The last answer of `api/rules`, and when it came. */
let overview;
let updatedAt;
/** The rule to show until one is picked: that with the most refusals when the page was opened. */
let firstRule;
/** The key that is open: its `label`, and the `body` that names it to the routes. */
let subject;
/** The correction that the dialog asks about. */
let correction;

// Building and updating elements

function el(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Changes only what differs, so that a refresh loses no click, selection or tooltip. */
function patch(old, fresh) {
  const children = [...fresh.childNodes];
  children.forEach((child, index) => {
    const present = old.childNodes[index];
    if (!present) return old.append(child);
    if (present.isEqualNode(child)) return;
    if (present.nodeName !== child.nodeName || child.nodeType === Node.TEXT_NODE) return present.replaceWith(child);
    for (const name of present.getAttributeNames()) {
      if (!child.hasAttribute(name)) present.removeAttribute(name);
    }
    for (const { name, value } of child.attributes) present.setAttribute(name, value);
    patch(present, child);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

/** Fills an element. The keyboard's focus follows its row when the rows change places. */
function show(id, ...children) {
  const focused = document.activeElement?.dataset.focus;
  patch(byId(id), el("div", {}, ...children));
  if (focused && document.activeElement?.dataset.focus !== focused) {
    byId(id).querySelector(`[data-focus="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
}

const badge = (tone, text) => el("span", { class: `badge ${tone}` }, text);
const muted = (text) => el("span", { class: "muted" }, text);
const banner = (headline, detail) => el("p", { class: "banner" }, el("strong", {}, headline), " ", detail);

function bar(kind, part, whole) {
  const width = `${Math.min(100, (100 * part) / (whole || 1))}%`;
  return el("svg", { class: "bar", "aria-hidden": true }, el("rect", { class: kind, width, height: "100%" }));
}

// Words

const number = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (part, whole) => `${number(Number(((100 * part) / (whole || 1)).toFixed(1)))}%`;
const keyText = (key) => (typeof key === "string" ? key || '""' : key.length ? JSON.stringify(key) : "everyone");
const refusals = (counts) => counts.refused + counts.shadowRefused;

function clock(time) {
  const isNear = Math.abs(time - (overview?.now ?? time)) < 43_200_000;
  return new Date(time).toLocaleString(undefined, isNear ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" });
}

/** A span in its largest units. */
function span(ms, units = 2) {
  const parts = [];
  for (const [unit, size] of UNITS) {
    if (ms >= size) parts.push(`${Math.floor(ms / size)} ${unit}`);
    ms %= size;
  }
  return parts.slice(0, units).join(" ") || "0 s";
}

const roughly = (ms) => span(Math.ceil(Math.max(ms, 0) / 1000) * 1000);

function quotaText(quota, isUnlimited) {
  if (!quota) return isUnlimited ? "unlimited" : "closed (limit 0)";
  if (quota.inFlight) return `${number(quota.limit)} at a time`;
  const burst = quota.capacity === quota.limit ? "" : `, ${number(quota.capacity)} at once`;
  return `${number(quota.limit)} per ${quota.period ?? span(quota.window, UNITS.length)}${burst}`;
}

// The server

/** Gets `path`, or posts `body` to it. The error says whether the server answered. */
async function call(path, body) {
  const post = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const url = `${location.origin}${location.pathname.replace(/\/$/, "")}/api/${path}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS), ...post }).catch(() => {
    throw new Error("the server did not answer");
  });
  const answer = await response.json().catch(() => undefined);
  if (response.ok && answer) return answer;
  const error = new Error(answer?.error ?? `the server answered ${response.status} with no data`);
  throw Object.assign(error, { status: response.status });
}

const rulePath = (name, rest) => `rules/${encodeURIComponent(name)}/${rest}`;

/** Wraps a loader, which is given a check of whether a later call has overtaken it. */
function latestOnly(load) {
  let calls = 0;
  return () => {
    const own = ++calls;
    return load(() => own === calls);
  };
}

// The store and the last reload

function showHealth({ store, lastReload, started, now }) {
  show(
    "health",
    !store ? badge("", "Counters in memory") : store.outage ? badge("bad", "Store down") : badge("good", "Store up"),
    store?.backlog > 0 && badge("warn", `${counted(store.backlog, "counter")} waiting for the store`),
    store?.unanswered > 0 && badge("warn", `${counted(store.unanswered, "call")} never answered`),
    store?.givenUp > 0 && badge("bad", `${counted(store.givenUp, "correction")} given up`),
    !lastReload && badge("", "No reload yet"),
    lastReload?.error && badge("bad", `Reload failed at ${clock(lastReload.at)}`),
    lastReload?.changes && badge("", `Reloaded at ${clock(lastReload.at)}: ${lastReload.changes}`),
  );
  show(
    "troubles",
    store?.outage && banner("The store is down, so each rule's on_store_error decides.", store.outage),
    lastReload?.error && banner("The last reload failed, so the earlier rules still apply.", lastReload.error),
  );
  show("since", now - started < 3_600_000 && ` (it began counting at ${clock(started)})`);
}

// Rules

const ruleLink = (rule) => `#${new URLSearchParams({ rule: rule.name })}`;
const ruleBadges = (rule) => [!rule.enabled && badge("", "off"), rule.shadow && badge("warn", "shadow")];
const refusedWord = (rule) => (rule.shadow ? "would refuse" : "refused");

function chosenRule() {
  const name = new URLSearchParams(location.hash.slice(1)).get("rule") ?? firstRule;
  return overview?.rules.find((rule) => rule.name === name) ?? overview?.rules[0];
}

function showRules() {
  const chosen = chosenRule();
  const link = (rule) => {
    const { allowed } = rule.counts;
    const refused = refusals(rule.counts);
    return el(
      "a",
      { href: ruleLink(rule), "aria-current": rule === chosen, "data-focus": ruleLink(rule) },
      el("span", { class: "title" }, el("strong", {}, rule.name), ruleBadges(rule)),
      muted(quotaText(rule.quota)),
      bar("refused", refused, allowed + refused),
      el(
        "span",
        { class: "heading" },
        muted(`${number(allowed)} allowed`),
        el("span", { class: refused ? "bad" : "muted" }, `${number(refused)} ${refusedWord(rule)}`),
      ),
    );
  };
  show("rules", chosen ? overview.rules.map(link) : muted("There are no rules."));

  const plans = [...new Set(overview.rules.flatMap((rule) => rule.plans.map((plan) => plan.name)))];
  const picked = byId("plan").value;
  show("plan", el("option", { value: "" }, "Default plan"), plans.map((name) => el("option", { value: name }, name)));
  byId("plan").value = plans.includes(picked) ? picked : "";
  byId("plan").hidden = plans.length === 0;
}

function showTerms(rule) {
  const term = (name, value) => value && el("div", {}, el("dt", {}, name), el("dd", {}, value));
  const plans = rule.plans.map((plan) => `${plan.name}: ${quotaText(plan.quota, plan.unlimited)}`);
  show(
    "terms",
    el("div", { class: "title" }, el("h2", { id: "rule-name" }, rule.name), ruleBadges(rule)),
    el(
      "dl",
      {},
      term("Limit", quotaText(rule.quota)),
      term("Algorithm", rule.quota?.algorithm),
      term("Key", rule.keyedBy && (rule.keyedBy.join(" and ") || "one for everyone")),
      term("Applies to", rule.routes.join(", ") || (rule.manual ? "calls that name it" : "every request")),
      term("Penalty", rule.blockFor && span(rule.blockFor)),
      term("Overrides", rule.overrides && number(rule.overrides)),
      term("Plans", plans.join(" · ")),
    ),
  );
}

function showChart(rule, chart) {
  const stepsABar = Number(byId("range").value);
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const [allowed, refused] = [chart.allowed, chart.refused].map((steps) => {
    const shown = steps.slice(-BARS * stepsABar);
    return Array.from({ length: BARS }, (_, at) => sum(shown.slice(at * stepsABar, (at + 1) * stepsABar)));
  });
  const peak = Math.max(...allowed.map((count, at) => count + refused[at]));
  const barMs = chart.step * stepsABar;
  const start = (at) => clock(chart.end - (BARS - at) * barMs);
  // A few refusals beside a flood must still be seen.
  const height = (count) => count && Math.max(1, (98 * count) / peak);
  const column = (_, at) => {
    const [low, high] = [height(allowed[at]), height(refused[at])];
    return el(
      "g",
      {},
      el("title", {}, `${start(at)}: ${number(allowed[at])} allowed, ${number(refused[at])} ${refusedWord(rule)}`),
      el("rect", { class: "column", x: at, width: 1, height: 100 }),
      el("rect", { class: "allowed", x: at + 0.1, width: 0.8, y: 100 - low, height: low }),
      el("rect", { class: "refused", x: at + 0.1, width: 0.8, y: 100 - low - high, height: high }),
    );
  };
  const total = (kind, count, words) => {
    const swatch = el("svg", { "aria-hidden": true }, el("rect", { class: kind, width: 10, height: 10 }));
    return el("span", {}, swatch, el("strong", {}, number(count)), " ", muted(words));
  };
  const share = percent(sum(refused), sum(allowed) + sum(refused));
  show("totals", total("allowed", sum(allowed), "allowed"), total("refused", sum(refused), `${refusedWord(rule)} (${share})`));
  const label = `Requests over time: ${sum(allowed)} allowed, ${sum(refused)} ${refusedWord(rule)}`;
  show(
    "chart",
    el("figcaption", {}, peak ? `Peak: ${counted(peak, "request")} in ${span(barMs)}` : "No requests in this span"),
    el("svg", { viewBox: `0 0 ${BARS} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label }, allowed.map(column)),
    el("div", { class: "heading muted" }, [start(0), start(BARS / 2), "now"].map((text) => el("span", {}, text))),
  );
}

function topTable(caption, rows, measure) {
  const row = (entry) => {
    const label = keyText(entry.key);
    const name = entry.id
      ? el("button", { class: "key", title: label, "data-id": entry.id, "data-focus": measure + entry.id }, label)
      : el("span", { class: "key", title: "Too long to keep. Paste the whole key above." }, label);
    const share = bar(measure === "used" ? "allowed" : "refused", entry[measure], rows[0][measure]);
    return el("tr", {}, el("td", {}, name, share), el("td", {}, number(entry.used)), el("td", {}, number(entry.refused)));
  };
  const nobody = el("tr", {}, el("td", { class: "muted" }, "Nobody"));
  return el(
    "table",
    {},
    el("caption", {}, caption, el("small", { class: "muted" }, " in the last hour")),
    el("thead", {}, el("tr", {}, ["Key", "Used", "Refused"].map((name) => el("th", { scope: "col" }, name)))),
    el("tbody", {}, rows.length ? rows.slice(0, TOP_ROWS).map(row) : nobody),
  );
}

function showWhatIf(rule, answer) {
  const { limit, requests, refused, wouldRefuse, peak } = answer;
  const input = byId("limit");
  if (!input.validity.valid) return show("what-if", el("span", { class: "bad" }, "A limit is a whole number, 0 or more."));
  if (!requests) return show("what-if", muted("There are no requests to go by yet."));
  if (!input.value) return show("what-if", muted(`The most that any key had in use in the last hour was ${number(peak)}.`));
  const isHigher = refused > 0 && limit > (rule.quota?.capacity ?? 0);
  const hasFixedEdges = ["fixed-window", "calendar"].includes(rule.quota?.algorithm);
  const hasOtherTerms = rule.plans.length > 0 || rule.overrides > 0 || rule.quotaFromCode;
  show(
    "what-if",
    `A limit of ${number(limit)}${hasOtherTerms ? " for every key" : ""} would have refused `,
    el("strong", {}, `${wouldRefuse ? "up to " : ""}${number(wouldRefuse)} of ${counted(requests, "request")}`),
    ` (${percent(wouldRefuse, requests)}), against ${number(refused)} now.`,
    wouldRefuse > refused && !hasFixedEdges && muted(" Each refusal would leave room, so expect fewer."),
    wouldRefuse > refused && rule.blockFor && muted(" Penalties are not counted."),
    isHigher && muted(" Nothing says how far refused keys would have gone; a shadow rule at this limit can."),
  );
}

async function loadRule(isLatest) {
  const rule = chosenRule();
  if (!rule) return void (byId("rule").hidden = true);
  const limit = byId("limit").validity.valid ? Number(byId("limit").value) : 0;
  const paths = ["chart", "top?by=refused", "top?by=used", `what-if?limit=${limit}`];
  const [chart, refused, used, whatIf] = await Promise.all(paths.map((path) => call(rulePath(rule.name, path))));
  if (!isLatest()) return;
  showTerms(rule);
  showChart(rule, chart);
  show("tops", topTable("Most refused", refused, "refused"), topTable("Heaviest", used, "used"));
  showWhatIf(rule, whatIf);
  byId("limit").placeholder = rule.quota?.capacity ?? "";
  byId("rule").hidden = false;
}

// One key

/** A badge for where the key stands, and the reason. */
function verdict(standing, rule, now) {
  const { blockedUntil, wait, limit, used, reset, quota } = standing;
  if (rule && !rule.enabled) return [badge("", "Off"), "The rule is turned off."];
  if (limit === null) return [badge("good", "Unlimited"), "The rule does not count this key."];
  if (limit === 0) return [badge("bad", "Suspended"), "Its limit is 0, which a reset does not change."];
  if (blockedUntil) {
    return [badge("bad", "Blocked"), `It went over the limit. The penalty ends in ${roughly(blockedUntil - now)}, at ${clock(blockedUntil)}.`];
  }
  if (standing.shadowRefused) return [badge("warn", "Would refuse"), "It is at the limit of a shadow rule."];
  if (!standing.allowed) {
    const retry = wait && !quota.inFlight ? ` Its next request passes in ${roughly(wait)}.` : "";
    return [badge("bad", "Refused"), `It has no room left.${retry}`];
  }
  const resets = used && !quota.inFlight ? `; resets in ${roughly(reset - now)}` : "";
  return [badge("good", "Allowed"), `${number(standing.remaining)} left${resets}.`];
}

function standingRow(standing, now) {
  const rule = overview?.rules.find(({ name }) => name === standing.rule);
  const title = (...badges) => el("span", { class: "title" }, el("strong", {}, standing.rule), badges);
  if (standing.error) return el("li", {}, title(badge("bad", "Unknown")), el("span", { class: "wide bad" }, standing.error));
  const [state, reason] = verdict(standing, rule, now);
  const { used, limit, quota } = standing;
  const action = (name, text) => {
    const names = { "data-action": name, "data-rule": standing.rule, "data-global": standing.global };
    return el("button", { ...names, "aria-label": `${text} under ${standing.rule}`, "data-focus": name + standing.rule }, text);
  };
  const isRefused = !standing.allowed || standing.shadowRefused;
  return el(
    "li",
    {},
    title(state),
    el(
      "div",
      {},
      `${number(used)}${limit ? ` of ${number(limit)}` : ""} used${standing.global ? " by everyone" : ""}`,
      bar(isRefused ? "refused" : "allowed", used, limit ?? Infinity),
    ),
    el(
      "div",
      {},
      el("p", {}, reason),
      el("p", { class: "muted" }, `Limit: ${quotaText(quota, limit === null)}, set by ${ORIGINS[standing.origin]}.`),
      rule?.quotaFromCode && el("p", { class: "muted" }, "The app's code may give its requests another limit, which this cannot see."),
      !standing.allowed && standing.message && el("p", { class: "muted" }, `It is told: “${standing.message}”`),
      standing.degraded && el("p", { class: "bad" }, "The store did not answer, so this is only what this process knows."),
    ),
    el("div", { class: "actions" }, !quota?.inFlight && [action("credit", "Credit"), action("reset", "Reset")]),
  );
}

const subjectBody = () => ({ ...subject.body, plan: byId("plan").value || undefined });

const loadSubject = latestOnly(async (isLatest) => {
  if (!subject) return;
  const usage = await call("usage", subjectBody()).catch((error) => ({ error }));
  if (!isLatest() || !subject) return;
  show("subject-error", usage.error && `The look-up failed: ${usage.error.message}.`);
  byId("standings").classList.toggle("is-stale", Boolean(usage.error));
  if (usage.error) return;
  show("subject-name", el("code", {}, subject.label), usage.plan && muted(` on plan ${usage.plan}`));
  const skipped = usage.rules.filter((standing) => standing.skipped).map((standing) => standing.rule);
  show("standings", usage.rules.map((standing) => !standing.skipped && standingRow(standing, usage.now)));
  show("skipped", skipped.length > 0 && `Keyed in another way: ${skipped.join(", ")}`);
});

function openSubject(label, body) {
  subject = { label, body, opener: document.activeElement };
  ["outcome", "subject-error", "standings", "skipped"].forEach((id) => show(id));
  show("subject-name", el("code", {}, label));
  byId("subject").hidden = false;
  byId("subject-name").focus();
  loadSubject();
}

function closeSubject() {
  byId("subject").hidden = true;
  (subject.opener.isConnected ? subject.opener : byId("key")).focus();
  subject = undefined;
}

/** A JSON list is a key of several parts, and anything else is text. */
function typedKey(text) {
  try {
    const parts = JSON.parse(text);
    return Array.isArray(parts) ? parts : text;
  } catch {
    return text;
  }
}

function askToCorrect({ action, rule, global }) {
  const label = global ? "everyone" : subject.label;
  correction = { action, rule, label, body: global ? { key: [] } : subjectBody() };
  const isCredit = action === "credit";
  const verb = isCredit ? "Credit" : "Reset";
  show("confirm-title", `${verb} `, el("code", {}, label), ` under ${rule}?`);
  show("confirm-text", isCredit ? "The amount comes off what is in use now. A penalty stays." : "All that it has used is forgotten, and its penalty is lifted.");
  show("confirm-error");
  show("apply", verb);
  byId("amount-label").hidden = byId("amount").disabled = !isCredit;
  byId("amount").value = "";
  byId("confirm").showModal();
}

async function correct() {
  const { action, rule, label, body } = correction;
  const amount = action === "credit" ? Number(byId("amount").value) : undefined;
  // A second press would credit twice. A disabled button would lose the keyboard's focus.
  if (byId("apply").ariaDisabled) return;
  byId("apply").ariaDisabled = "true";
  try {
    const { found } = await call(rulePath(rule, action), { ...body, amount });
    const done = amount ? `Credited ${number(amount)} to` : found ? "Reset" : "There was nothing to reset for";
    show("outcome", `${done} ${label} under ${rule}.`);
    byId("confirm").close();
  } catch (error) {
    const doubt = error.status < 500 ? "Nothing changed." : "It may still have been made, so check before you try again.";
    show("outcome");
    show("confirm-error", `The ${action} failed: ${error.message}. ${doubt}`);
    if (!byId("confirm").open) byId("confirm").showModal();
  }
  byId("apply").ariaDisabled = null;
  loadSubject();
}

// Keeping current

function showFreshness(error) {
  if (!error) updatedAt = overview.now;
  document.body.classList.toggle("is-stale", Boolean(error));
  document.title = error ? "Stale · Tidegate" : "Tidegate";
  const headline = updatedAt ? `Stale since ${clock(updatedAt)}:` : "Nothing has loaded:";
  show("stale", error && [el("strong", {}, headline), ` ${error.message}. Trying again…`]);
  show("freshness", error ? "Not current" : `Updated ${clock(updatedAt)}`);
}

const refresh = latestOnly(async (isLatest) => {
  try {
    const answer = await call("rules");
    if (!isLatest()) return;
    overview = answer;
    firstRule ??= answer.rules.toSorted((a, b) => refusals(b.counts) - refusals(a.counts))[0]?.name;
    showHealth(overview);
    showRules();
    await loadRule(isLatest);
    if (isLatest()) showFreshness();
  } catch (error) {
    if (isLatest()) showFreshness(error);
  }
});

/** Each loader has a loop of its own, so that a slow store does not hold the charts up. */
async function repeat(load) {
  if (!document.hidden) await load();
  setTimeout(repeat, REFRESH_MS, load);
}

function onSubmit(id, handle) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}

onSubmit("lookup-form", () => {
  const text = byId("key").value.trim();
  openSubject(text, { key: typedKey(text) });
});
onSubmit("confirm-form", correct);
onSubmit("what-if-form", refresh);
byId("limit").addEventListener("input", refresh);
byId("range").addEventListener("change", refresh);
byId("plan").addEventListener("change", loadSubject);
byId("cancel").addEventListener("click", () => byId("confirm").close());
byId("close-subject").addEventListener("click", closeSubject);
byId("tops").addEventListener("click", ({ target }) => {
  if (!target.dataset.id) return;
  // A plan that was picked for another key would give this one the wrong terms.
  byId("plan").value = "";
  openSubject(target.textContent, { id: target.dataset.id });
});
byId("standings").addEventListener("click", ({ target }) => target.dataset.action && askToCorrect(target.dataset));
document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.addEventListener("keydown", (event) => {
  if (byId("confirm").open) return;
  if (event.key === "Escape" && subject) closeSubject();
  if (event.key === "/" && event.target !== byId("key")) {
    event.preventDefault();
    byId("key").focus();
  }
});
window.addEventListener("hashchange", () => {
  byId("limit").value = "";
  refresh();
});

repeat(refresh);
repeat(loadSubject);
