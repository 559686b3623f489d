// The requests that the page makes. Their addresses are relative, so that it works under a proxy's prefix too.

import { apiKey } from "./storage.js";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, body, signal) {
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey.get())); // a header holds bytes
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const sent = body && {
    method: "POST",
    body: JSON.stringify(body),
    headers: { ...headers, "Content-Type": "application/json" },
  };
  const response = await fetch(path, { headers, signal, ...sent });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new ApiError(refusal?.error?.message ?? `The server answered ${response.status}.`, response.status);
  }
  return response;
}

/** Return what to tell a person about an error from any of these functions. */
export function explain(error) {
  if (error.status === 401) return apiKey.get() ? "The API key is wrong." : "This server needs an API key.";
  return error instanceof ApiError ? error.message : "The server cannot be reached. Check that it is running.";
}

/** Return the names of the models that can chat. */
export async function listModels() {
  const { data } = await (await call("v1/models")).json();
  return data.filter((model) => model.task === "generate").map((model) => model.id);
}

/** Return sanitized HTML in two parts, as markdown.py describes. */
export async function renderMarkdown(text) {
  return (await call("page/markdown", { text })).json();
}

/** Yield the chunks of a reply, and throw if it fails or breaks off. */
export async function* streamChat(request, signal) {
  const usage = { include_usage: true, continuous_usage_stats: true };
  const response = await call("v1/chat/completions", { ...request, stream: true, stream_options: usage }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("The connection closed before the reply was finished.");
}
