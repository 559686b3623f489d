// One turn of a chat: a prompt and its reply, as data that can be stored, and as it is shown.

import { Answer, copies } from "./answer.js";
import { explain, streamChat } from "./api.js";

const ENDINGS = { stopped: "Stopped", length: "Cut off at the token limit" };

/** A turn counts as stopped until its reply ends, since the tab may be closed before then. */
export function newTurn(prompt, model) {
  return { prompt, model, text: "", reasoning: "", tokens: 0, ending: "stopped" };
}

/** Return the messages for the last turn's reply. A turn that got no answer is left out, as it may be what failed. */
export function messagesOf(turns, system) {
  const answered = turns.slice(0, -1).filter((turn) => turn.text);
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...answered.flatMap((turn) => [
      { role: "user", content: turn.prompt },
      { role: "assistant", content: turn.text },
    ]),
    { role: "user", content: turns.at(-1).prompt },
  ];
}

/** Fill in a turn as its reply arrives. Return the error that ended it, if one did. */
export async function generate(turn, request, signal, onChange) {
  const began = performance.now();
  let first;
  try {
    for await (const { choices, usage } of streamChat({ ...request, model: turn.model }, signal)) {
      if (!choices.length) continue;
      const [{ delta, finish_reason }] = choices;
      const now = performance.now();
      turn.text += delta.content ?? "";
      turn.reasoning += delta.reasoning_content ?? "";
      turn.ending = finish_reason ?? turn.ending;
      turn.tokens = usage.completion_tokens;
      first ??= { at: now, tokens: turn.tokens };
      turn.firstTokenSeconds = (first.at - began) / 1000;
      if (now > first.at) turn.rate = (1000 * (turn.tokens - first.tokens)) / (now - first.at);
      onChange();
    }
  } catch (error) {
    if (signal.aborted) return null;
    Object.assign(turn, { ending: "error", error: explain(error) });
    return error;
  }
  return null;
}

function describe(turn, live) {
  const facts = [
    !live && ENDINGS[turn.ending],
    turn.rate && `${turn.rate.toFixed(1)} tokens/s`,
    turn.tokens && `${turn.tokens.toLocaleString("en")} ${turn.tokens === 1 ? "token" : "tokens"}`,
    turn.firstTokenSeconds && `first in ${turn.firstTokenSeconds.toFixed(2)} s`,
  ];
  return facts.filter(Boolean).map((fact) => fact.replaceAll(" ", "\u00a0")).join(" · ");
}

export class TurnView {
  #turn;
  #answer;

  constructor(turn, onRetry) {
    this.#turn = turn;
    this.root = document.getElementById("turn").content.firstElementChild.cloneNode(true);
    this.#answer = new Answer(this.#part(".answer"));
    this.#part(".prompt").textContent = turn.prompt;
    this.#part(".model").textContent = turn.model;
    this.#part(".retry").addEventListener("click", onRetry);
    copies(this.#part(".copy"), () => turn.text);
  }

  /** Show the turn as it now is. `live` says that more of it is coming. */
  async update(live) {
    const turn = this.#turn;
    this.root.ariaBusy = live;
    this.#part(".reasoning").hidden = !turn.reasoning;
    this.#part(".reasoning summary").textContent = live && !turn.text ? "Thinking…" : "Reasoning";
    const thought = this.#part(".reasoning p");
    if (thought.textContent !== turn.reasoning) thought.textContent = turn.reasoning;
    this.#part(".error").hidden = !turn.error;
    this.#part(".error").textContent = turn.error ?? "";
    this.#part(".copy").disabled = !turn.text;
    this.#part(".stats").textContent = describe(turn, live);
    if (turn.text) await this.#answer.show(turn.text, !live);
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }
}
