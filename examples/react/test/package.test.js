import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { test } from "node:test";

test("the packed package installs, and renders on a server", (context) => {
  const project = mkdtempSync(join(tmpdir(), "tidegate-react-"));
  context.after(() => rmSync(project, { recursive: true }));
  const run = (cwd, program, ...args) => execFileSync(program, args, { cwd, encoding: "utf8" }).trim();

  const packed = run(".", "npm", "pack", "--silent", "--pack-destination", project);
  writeFileSync(join(project, "package.json"), "{}");
  run(project, "npm", "install", "--offline", "--legacy-peer-deps", `./${packed}`);
  for (const peer of ["react", "react-dom"]) symlinkSync(resolve("node_modules", peer), join(project, "node_modules", peer));

  const program = `
    import { RateLimited } from "@tidegate/react";
    import { createElement } from "react";
    import { renderToString } from "react-dom/server";
    console.log(renderToString(createElement(RateLimited, { rule: "api", fallback: "wait" }, "form")));`;
  assert.equal(run(project, "node", "--input-type=module", "-e", program), "form");
});
