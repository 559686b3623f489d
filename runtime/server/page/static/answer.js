// Show a text as Markdown while it grows. This is the page's only use of HTML, and the server has sanitized it.

import { renderMarkdown } from "./api.js";

const MIN_PAUSE_MS = 80;
const PAUSE_RATIO = 4; // to the time of a rendering, so that it takes little from the model

const policy = { createHTML: (html) => html };
const trusted = window.trustedTypes?.createPolicy("markdown", policy) ?? policy;

/** Make a button copy a text, or hide it where the browser allows no copying. */
export function copies(button, text) {
  const label = button.querySelector("span") ?? button;
  button.hidden = !navigator.clipboard;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(text());
    label.textContent = "Copied";
    setTimeout(() => (label.textContent = "Copy"), 1500);
  });
}

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function blocksOf(html) {
  const { content } = element("template", { innerHTML: trusted.createHTML(html) });
  for (const wide of content.querySelectorAll("pre, table")) wide.tabIndex = 0; // it may need scrolling
  for (const code of content.querySelectorAll("pre")) {
    const frame = element("div", { className: "code" });
    code.replaceWith(frame);
    frame.append(code, element("button", { textContent: "Copy" }));
  }
  return [...content.children];
}

export class Answer {
  #root;
  #wanted = { text: "", whole: false };
  #shown = this.#wanted;
  #busy = false;
  #settledLines = 0;
  #settledBlocks = 0;

  constructor(root) {
    this.#root = root;
  }

  /** `text` only ever grows. With `whole`, all of it is rendered again, since a late line may define an early link. */
  async show(text, whole) {
    if (text !== this.#wanted.text || whole !== this.#wanted.whole) this.#wanted = { text, whole };
    if (this.#busy) return;
    this.#busy = true;
    while (this.#shown !== this.#wanted) {
      const began = performance.now();
      this.#shown = this.#wanted;
      await this.#render(this.#shown);
      const pause = Math.max(MIN_PAUSE_MS, PAUSE_RATIO * (performance.now() - began));
      if (!this.#wanted.whole) await new Promise((resume) => setTimeout(resume, Math.min(pause, 1000)));
    }
    this.#busy = false;
  }

  async #render({ text, whole }) {
    if (whole) this.#settledLines = this.#settledBlocks = 0;
    const unsettled = text.split(/\r\n?|\n/).slice(this.#settledLines).join("\n");
    const first = this.#settledBlocks;
    try {
      const { settled, rest, lines } = await renderMarkdown(unsettled);
      const blocks = blocksOf(settled);
      this.#place(first, [...blocks, ...blocksOf(rest)]);
      this.#settledLines += lines;
      this.#settledBlocks += blocks.length;
    } catch {
      this.#place(first, [element("p", { className: "plain", textContent: unsettled })]);
    }
  }

  // A block that has not changed stays, with whatever is selected in it.
  #place(first, blocks) {
    const old = [...this.#root.children].slice(first);
    blocks.forEach((block, i) => {
      if (old[i]?.isEqualNode(block)) return;
      for (const button of block.querySelectorAll("button")) copies(button, () => button.previousSibling.textContent);
      if (old[i]) old[i].replaceWith(block);
      else this.#root.append(block);
    });
    for (const extra of old.slice(blocks.length)) extra.remove();
  }
}
