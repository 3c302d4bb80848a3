// The entry module in workerd: the Worker itself, with its billed storage operations counted.
import { RateLimitObject as Uncounted } from "./index.js";

export * from "./index.js";
export { default } from "./index.js";

globalThis.storageCalls = { put: 0, setAlarm: 0, deleteAll: 0 };

export const RateLimitObject = new Proxy(Uncounted, {
  construct(target, [state, env]) {
    const { storage } = state;
    for (const name of Object.keys(globalThis.storageCalls)) {
      const original = storage[name].bind(storage);
      storage[name] = (...args) => {
        globalThis.storageCalls[name]++;
        return original(...args);
      };
    }
    return new target(state, env);
  },
});

// An object in the trouble that the variable TROUBLE names: "queue", "hang", a status, or an error's message.
export class TroubledObject {
  constructor(state, env) {
    this.object = new Uncounted(state, env);
    this.trouble = env.TROUBLE;
    this.queue = Promise.resolve();
  }

  async fetch(request) {
    if (this.trouble === "queue") await (this.queue = this.queue.then(() => scheduler.wait(100)));
    else if (this.trouble === "hang") await scheduler.wait(10_000);
    else if (Number(this.trouble)) return new Response("no", { status: Number(this.trouble) });
    else throw new Error(this.trouble);
    return this.object.fetch(request);
  }
}
