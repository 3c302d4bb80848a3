// The draft, and what became of each message that left the box. No function here changes its arguments.

export interface Message {
  id: string;
  text: string;
}

/**
 * A send is `unanswered` while nobody knows whether it arrived, and `lost` once the list shows that it did not.
 * A message is `gone` if it arrived and the server no longer has it.
 */
export type Outcome = "sending" | "sent" | "gone" | "limited" | "closed" | "rejected" | "unanswered" | "lost";

export interface Send extends Message {
  outcome: Outcome;
  /** Whether it failed, and its text went back into the box. */
  isInBox?: boolean;
}

export interface Form {
  draft: string;
  /** The oldest first. */
  sends: Send[];
}

export const hasFailed = ({ outcome }: Send): boolean => !["sending", "sent", "gone"].includes(outcome);

/** A failed send whose text is nowhere else, so that it stays until it is sent again or discarded. */
export const isStranded = (send: Send): boolean => hasFailed(send) && !send.isInBox;

export const without = (form: Form, id: string): Form => ({ ...form, sends: form.sends.filter((send) => send.id !== id) });

export const withSend = (form: Form, message: Message): Form => ({
  ...form,
  sends: [...without(form, message.id).sends, { ...message, outcome: "sending" }],
});

/** Empties the box for the next message, and clears the outcomes that need nothing more. */
export const cleared = ({ sends }: Form): Form => ({
  draft: "",
  sends: sends.filter((send) => send.outcome === "sending" || isStranded(send)),
});

/** Records what became of the message `id`. One that fails returns to the box, unless the visitor has moved on. */
export function settled(form: Form, id: string, outcome: Outcome): Form {
  const old = form.sends.find((send) => send.id === id);
  if (!old || old.outcome === outcome) return form;
  const send = { ...old, outcome };
  let { draft } = form;
  if (old.outcome === "sending" && hasFailed(send) && draft === "" && old === form.sends.at(-1)) {
    draft = send.text;
    send.isInBox = true;
  } else if (outcome === "sent" && send.isInBox && draft.trim() === send.text) {
    draft = "";
  }
  return { draft, sends: form.sends.map((other) => (other === old ? send : other)) };
}

/** Corrects the outcomes by the server's list. */
export function reconciled(form: Form, list: Message[]): Form {
  return form.sends.reduce((form, { id, outcome }) => {
    if (outcome === "sending") return form;
    if (list.some((message) => message.id === id)) return settled(form, id, "sent");
    if (outcome === "sent") return settled(form, id, "gone");
    return outcome === "unanswered" ? settled(form, id, "lost") : form;
  }, form);
}

/** The form after a reload, which cuts off the sends that were on their way. */
export function reloaded({ draft, sends }: Form): Form {
  const form = { draft, sends: sends.filter((send) => send.outcome === "sending" || hasFailed(send)) };
  return sends.reduce((form, { id, outcome }) => (outcome === "sending" ? settled(form, id, "unanswered") : form), form);
}
