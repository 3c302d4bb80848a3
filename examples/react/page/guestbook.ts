// Joins the form to the server and to the tab's storage.
import { useEffect, useRef, useState } from "react";
import { cleared, hasFailed, reconciled, reloaded, settled, without, withSend } from "./form.js";
import type { Form, Message, Outcome } from "./form.js";

const MESSAGES = "/api/messages";
const TIME_OUT_MS = 10_000;
const REFRESH_MS = 3_000;

interface Guestbook extends Form {
  messages: Message[];
  /** Whether the last request for the list failed. */
  isOffline: boolean;
  edit: (draft: string) => void;
  sendDraft: () => void;
  /** Sends a message after those that are on their way. */
  send: (message: Message) => void;
  discard: (id: string) => void;
}

/** The form as it was before a reload. Without storage, it starts empty. */
function restore(): Form {
  try {
    return reloaded(JSON.parse(sessionStorage.getItem("form") ?? "") as Form);
  } catch {
    return { draft: "", sends: [] };
  }
}

function outcomeOf(response: Response | undefined): Outcome {
  // A gateway's 502 or 504 can follow a message that was stored.
  if (!response || response.status >= 500) return "unanswered";
  if (response.status === 429) return response.headers.has("retry-after") ? "limited" : "closed";
  return response.ok ? "sent" : "rejected";
}

/** `checkQuota` is called after each send, and when the server is back. */
export function useGuestbook(checkQuota: (response?: Response) => unknown): Guestbook {
  const [form, setForm] = useState(restore);
  const [messages, setMessages] = useState<Message[]>([]);
  const [isOffline, setIsOffline] = useState(false);
  const lastPost = useRef(Promise.resolve());
  const { draft, sends } = form;

  useEffect(() => {
    try {
      sessionStorage.setItem("form", JSON.stringify(form));
    } catch {
      // Storage is turned off, so the draft lasts until a reload.
    }
  }, [form]);

  useEffect(() => {
    if (sends.some(({ outcome }) => outcome === "sending")) return;
    const stop = new AbortController();
    let timer: number | undefined;
    async function refresh(): Promise<void> {
      const signal = AbortSignal.any([stop.signal, AbortSignal.timeout(TIME_OUT_MS)]);
      const list = await fetch(MESSAGES, { signal, cache: "no-store" })
        .then((response) => (response.ok ? (response.json() as Promise<Message[]>) : undefined))
        .catch(() => undefined);
      if (stop.signal.aborted) return;
      timer = setTimeout(() => void refresh(), REFRESH_MS);
      setIsOffline(!list);
      if (!list) return;
      setMessages(list);
      setForm((form) => reconciled(form, list));
    }
    void refresh();
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [sends]);

  // By the end of an outage, the quota's own next question can be a minute away.
  useEffect(() => {
    if (isOffline) return () => void checkQuota();
  }, [isOffline, checkQuota]);

  function send({ id, text }: Message): void {
    setForm((form) => withSend(form, { id, text }));
    lastPost.current = lastPost.current.then(async () => {
      const response = await fetch(MESSAGES, {
        method: "POST",
        headers: { "content-type": "application/json" },
        body: JSON.stringify({ id, text }),
        signal: AbortSignal.timeout(TIME_OUT_MS),
      }).catch(() => undefined);
      checkQuota(response);
      setForm((form) => settled(form, id, outcomeOf(response)));
    });
  }

  function sendDraft(): void {
    const text = draft.trim();
    // Another try keeps the id, so the server stores the message once even if both arrive.
    const failed = sends.find((send) => send.text === text && hasFailed(send));
    setForm(cleared);
    send(failed ?? { id: crypto.getRandomValues(new Uint32Array(4)).join("-"), text });
  }

  function edit(draft: string): void {
    setForm((form) => ({ ...form, draft }));
  }

  function discard(id: string): void {
    setForm((form) => without(form, id));
  }

  return { ...form, messages, isOffline, edit, sendDraft, send, discard };
}
