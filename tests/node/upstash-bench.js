// One round of @upstash/ratelimit with its defaults, after a warm-up. It prints "warm", waits for a
// line, and then prints the decisions made and the seconds taken.
import { once } from "node:events";
import { Ratelimit } from "@upstash/ratelimit";
import { Redis } from "@upstash/redis";

const [url, token, algorithm, callers, keys, seconds] = process.argv.slice(2);
const limiter =
  algorithm === "token-bucket"
    ? Ratelimit.tokenBucket(1, "2 s", 100_000_000)
    : Ratelimit.slidingWindow(100_000_000, "1 h");
const ratelimit = new Ratelimit({ redis: new Redis({ url, token }), limiter });

async function round(seconds) {
  const started = performance.now();
  let decisions = 0;
  const caller = async () => {
    while (performance.now() - started < seconds * 1000) {
      const { success, reason } = await ratelimit.limit(`user-${Math.floor(Math.random() * keys)}`);
      if (!success || reason) throw new Error(`not a plain admission: ${reason}`);
      decisions++;
    }
  };
  await Promise.all(Array.from({ length: Number(callers) }, caller));
  return `${decisions} ${(performance.now() - started) / 1000}`;
}

await round(1);
console.log("warm");
await once(process.stdin, "data");
console.log(await round(Number(seconds)));
process.exit();
