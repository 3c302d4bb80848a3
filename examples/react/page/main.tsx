import { RateLimited, RateLimitProvider, useRateLimit, type RateLimit } from "@tidegate/react";
import { StrictMode, type ReactNode } from "react";
import { createRoot } from "react-dom/client";
import { isStranded, type Outcome } from "./form.js";
import { useGuestbook } from "./guestbook.js";

const RULE = "messages";
/** In code points, as the server counts. */
const LONGEST_TEXT = 280;
const LONGEST_QUOTE = 20;

/** Enough of a message to tell which it is. */
function quote(text: string): string {
  const characters = Array.from(new Intl.Segmenter().segment(text), ({ segment }) => segment);
  return `“${characters.slice(0, LONGEST_QUOTE).join("")}${characters.length > LONGEST_QUOTE ? "…" : ""}”`;
}

const OUTCOMES: Record<Outcome, (text: string) => ReactNode> = {
  sending: (text) => <span>Sending {quote(text)}…</span>,
  sent: (text) => <span className="sent">Sent: “{text}”</span>,
  gone: (text) => <span className="failed">The server no longer has {quote(text)}. It may have restarted.</span>,
  limited: (text) => <span className="failed">Not sent: {quote(text)} was over the limit.</span>,
  closed: (text) => <span className="failed">Not sent: the guestbook was closed when {quote(text)} arrived.</span>,
  rejected: (text) => <span className="failed">Not sent: the server did not accept {quote(text)}.</span>,
  lost: (text) => <span className="failed">Not sent: {quote(text)} has not arrived. Please send it again.</span>,
  unanswered: (text) => (
    <span className="failed">No answer from the server, so {quote(text)} may not have been sent. It is safe to send it again.</span>
  ),
};

function Quota(): ReactNode {
  const { limit, remaining, error } = useRateLimit(RULE);
  if (error) return <p className="quota">Your quota is unknown: {error.message}. Trying again…</p>;
  if (limit === null || remaining === null) return <p className="quota">Looking up your quota…</p>;
  if (limit === 0) return null;
  return (
    <p className="quota">
      <meter aria-label="Messages left" max={limit} value={remaining} />
      {remaining} of {limit} left
    </p>
  );
}

function refusal({ reason, retryAfter }: RateLimit): ReactNode {
  if (reason === "closed") return <p className="notice waiting">The guestbook is closed for now.</p>;
  // A screen reader announces a timer when it appears, and not each second.
  return (
    <div className="notice waiting" role="timer" aria-live="off">
      You have reached the limit. You can send again in {retryAfter} s.
    </div>
  );
}

function Guestbook(): ReactNode {
  const { allowed, check } = useRateLimit(RULE);
  const { draft, sends, messages, isOffline, edit, sendDraft, send, discard } = useGuestbook(check);
  const length = Array.from(draft.trim()).length;
  const isTooLong = length > LONGEST_TEXT;
  const canSend = allowed && !isTooLong;

  return (
    <main>
      <h1>Guestbook</h1>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          sendDraft();
        }}
      >
        <input
          aria-label="Message"
          placeholder="Leave a message"
          required
          pattern=".*\S.*"
          title="Write more than spaces."
          aria-describedby="length"
          aria-invalid={isTooLong}
          value={draft}
          onChange={(event) => {
            edit(event.target.value);
          }}
        />
        {/* `disabled` would drop the keyboard's focus. Enter in the box clicks this button too. */}
        <button
          aria-disabled={!canSend}
          onClick={(event) => {
            const isDoubleClick = event.detail > 1;
            if (!canSend || isDoubleClick) event.preventDefault();
          }}
        >
          Send
        </button>
      </form>
      <p id="length" className={isTooLong ? "length failed" : "length"}>
        <span aria-live="polite">{isTooLong && "Too long: "}</span>
        {length} / {LONGEST_TEXT} characters
      </p>
      <div aria-live="polite">
        {isOffline && <p className="notice waiting">The server could not be reached. Your draft is kept. Trying again…</p>}
        <RateLimited rule={RULE} fallback={refusal}>
          {!isOffline && <p className="notice">Three messages in any ten seconds.</p>}
        </RateLimited>
      </div>
      <div className="outcomes" role="status">
        {sends.map((message) => (
          <p key={message.id}>
            {OUTCOMES[message.outcome](message.text)}
            {isStranded(message) && (
              <span className="choices">
                <button
                  aria-disabled={!allowed}
                  onClick={() => {
                    if (allowed) send(message);
                  }}
                >
                  Try again
                </button>
                <button
                  onClick={() => {
                    discard(message.id);
                  }}
                >
                  Discard
                </button>
              </span>
            )}
          </p>
        ))}
      </div>
      {!isOffline && <Quota />}
      <ul aria-label="Messages">
        {messages.map(({ id, text }) => (
          <li key={id}>{text}</li>
        ))}
      </ul>
      <small>This example keeps the last 100 messages, until its server restarts.</small>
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
