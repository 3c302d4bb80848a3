/** Where the user stands under one rule. */
export interface RateLimitState {
  /** False only while the server's last word was a refusal, and its wait is not over. */
  allowed: boolean;
  /** The rule's capacity, or null before the first answer. */
  limit: number | null;
  /** What is left of it, or null before the first answer. */
  remaining: number | null;
  /** Whole seconds until requests pass again, counting down; 0 while they do. */
  retryAfter: number;
  /** Whether an answer is on its way. */
  loading: boolean;
  /** Why the last question got no answer, or null if it did. */
  error: Error | null;
}

type Status = Pick<RateLimitState, "allowed" | "limit" | "remaining" | "retryAfter">;

export const UNKNOWN: RateLimitState = {
  allowed: true,
  limit: null,
  remaining: null,
  retryAfter: 0,
  loading: true,
  error: null,
};

const LONGEST_REQUEST_MS = 10_000;

async function fetchStatus(url: string, init: RequestInit | undefined): Promise<Status> {
  const signal = AbortSignal.timeout(LONGEST_REQUEST_MS);
  const response = await fetch(url, { signal, ...init, cache: "no-store" });
  const wait = Number(response.headers.get("retry-after"));
  // The status route may itself be behind a limit.
  if (response.status === 429 && wait > 0) return { allowed: false, limit: null, remaining: 0, retryAfter: wait };
  if (!response.ok) throw new Error(`the rate-limit status route answered ${String(response.status)}`);

  const body: unknown = await response.json().catch(() => null);
  const { allowed, limit, remaining, retryAfter } = (body ?? {}) as Record<string, unknown>;
  if (typeof allowed !== "boolean" || typeof limit !== "number" || typeof remaining !== "number") {
    throw new Error("the reply is not a rate-limit status; check the provider's endpoint");
  }
  return { allowed, limit, remaining, retryAfter: allowed ? 0 : Math.max(1, Number(retryAfter) || 0) };
}

/** One rule's state, shared by every component that uses the rule. */
export class Watch {
  #state = UNKNOWN;
  #listeners = new Set<() => void>();
  #asking: Promise<RateLimitState> | undefined;
  #askingNext: Promise<RateLimitState> | undefined;
  #timer: ReturnType<typeof setTimeout> | undefined;
  /** On the page's own stopwatch, so that the browser's date does not matter. */
  #waitEndsAt = 0;

  constructor(
    private readonly url: string,
    private readonly init: RequestInit | undefined,
  ) {}

  readonly snapshot = (): RateLimitState => this.#state;

  readonly subscribe = (listener: () => void): (() => void) => {
    if (this.#listeners.add(listener).size === 1) {
      document.addEventListener("visibilitychange", this.#onVisible);
      if (!this.#asking) void this.#ask();
    }
    return () => {
      this.#listeners.delete(listener);
      if (this.#listeners.size > 0) return;
      document.removeEventListener("visibilitychange", this.#onVisible);
      clearTimeout(this.#timer);
    };
  };

  /** An answer already on its way may be from before the caller's request, so all such callers share the next. */
  readonly check = (): Promise<RateLimitState> => {
    if (!this.#asking) return this.#ask();
    return (this.#askingNext ??= this.#asking.then(() => {
      this.#askingNext = undefined;
      return this.#asking ?? this.#ask();
    }));
  };

  /** The stopwatch may stand still while a device sleeps. */
  readonly #onVisible = (): void => {
    if (document.visibilityState === "visible") void this.check();
  };

  #ask(): Promise<RateLimitState> {
    const answered = fetchStatus(this.url, this.init).then(
      (status): Partial<RateLimitState> => {
        this.#waitEndsAt = performance.now() + status.retryAfter * 1000;
        return { ...status, limit: status.limit ?? this.#state.limit, error: null };
      },
      (cause: unknown) => ({ error: cause instanceof Error ? cause : new Error(String(cause)) }),
    );
    this.#asking = answered.then((change) => {
      this.#asking = undefined;
      this.#set({ ...change, loading: false });
      this.#countDown();
      return this.#state;
    });
    this.#set({ loading: true });
    return this.#asking;
  }

  #countDown(): void {
    clearTimeout(this.#timer);
    if (this.#state.allowed || this.#listeners.size === 0) return;
    const left = this.#waitEndsAt - performance.now();
    if (left > 0) {
      this.#set({ retryAfter: Math.ceil(left / 1000) });
      this.#timer = setTimeout(this.#countDown.bind(this), Math.ceil(left % 1000) || 1000);
    } else {
      // The wait was a promise, so this holds even if the next question fails.
      this.#set({ allowed: true, retryAfter: 0 });
      void this.check();
    }
  }

  #set(change: Partial<RateLimitState>): void {
    this.#state = { ...this.#state, ...change };
    for (const listener of this.#listeners) listener();
  }
}
