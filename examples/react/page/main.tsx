import { RateLimited, RateLimitProvider, useRateLimit } from "@tidegate/react";
import { StrictMode, useState, type ReactNode } from "react";
import { createRoot } from "react-dom/client";

const RULE = "messages";

function Quota(): ReactNode {
  const { limit, remaining, error } = useRateLimit(RULE);
  if (error) return <p className="quota">The quota is unknown: {error.message}</p>;
  if (limit === null || remaining === null) return <p className="quota">Looking up your quota…</p>;
  return (
    <p className="quota">
      <meter aria-label="Messages left" max={limit} value={remaining} />
      {remaining} of {limit} left
    </p>
  );
}

function Guestbook(): ReactNode {
  const { allowed, check } = useRateLimit(RULE);
  const [draft, setDraft] = useState("");
  const [sent, setSent] = useState<string[]>([]);
  const [failed, setFailed] = useState(false);

  async function send(): Promise<void> {
    const response = await fetch("/api/messages", { method: "POST", body: draft }).catch(() => null);
    setFailed(!response?.ok);
    if (response?.ok) {
      setSent((earlier) => [...earlier, draft]);
      setDraft("");
    }
    await check();
  }

  return (
    <main>
      <h1>Guestbook</h1>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          void send();
        }}
      >
        <input
          aria-label="Message"
          placeholder="Leave a message"
          required
          value={draft}
          onChange={(event) => {
            setDraft(event.target.value);
          }}
        />
        <button disabled={!allowed}>Send</button>
      </form>
      <Quota />
      <RateLimited
        rule={RULE}
        fallback={({ retryAfter }) => (
          <p className="notice waiting" role="timer">
            That was quick. You can send again in {retryAfter} s.
          </p>
        )}
      >
        <p className="notice">{failed ? "That message was not sent." : "Three messages in any ten seconds."}</p>
      </RateLimited>
      <ul>
        {sent.map((message, place) => (
          <li key={place}>{message}</li>
        ))}
      </ul>
    </main>
  );
}

createRoot(document.body.appendChild(document.createElement("div"))).render(
  <StrictMode>
    <RateLimitProvider endpoint="/api/rate-limit">
      <Guestbook />
    </RateLimitProvider>
  </StrictMode>,
);
