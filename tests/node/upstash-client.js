// Drives the REST front with Upstash's own clients. Arguments: the URL and the two tokens.
import assert from "node:assert/strict";
import { Ratelimit } from "@upstash/ratelimit";
import { Redis } from "@upstash/redis";

const [url, token, readOnlyToken] = process.argv.slice(2);
const connect = (token, options) => new Redis({ url, token, retry: false, ...options });

for (const enableAutoPipelining of [false, true]) {
  const redis = connect(token, { enableAutoPipelining });
  const key = `key-${enableAutoPipelining}`;
  assert.equal(await redis.set(key, "größe"), "OK");
  assert.deepEqual(await redis.mget(key, "absent"), ["größe", null]);
  await assert.rejects(redis.incr(key), /not an integer/);
  await assert.rejects(redis.evalsha("0".repeat(40), [], []), /NOSCRIPT/);

  const script = redis.createScript(
    "#!lua flags=allow-key-locking\nreturn {redis.call('GET', KEYS[1]), ARGV[1] + 1}",
  );
  assert.deepEqual(await script.exec([key], ["41"]), ["größe", 42]);
  assert.deepEqual(await script.evalsha([key], ["1"]), ["größe", 2]);

  const limiter = new Ratelimit({ redis, limiter: Ratelimit.tokenBucket(2, "1 d", 2), prefix: key });
  const passed = [];
  for (let i = 0; i < 3; i++) passed.push((await limiter.limit("client")).success);
  assert.deepEqual(passed, [true, true, false]);
}

assert.deepEqual(await connect(token).pipeline().incr("count").incr("count").exec(), [1, 2]);
await assert.rejects(connect("wrong").get("count"), /WRONGPASS/);
assert.equal(await connect(readOnlyToken).get("count"), 2);
await assert.rejects(connect(readOnlyToken).incr("count"), /NOPERM/);
