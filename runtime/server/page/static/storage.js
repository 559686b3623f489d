// What the browser keeps. Each chat has an entry of its own, so that two tabs do not overwrite each other's.

const CHAT = "precast.chat.";
const SETTINGS = "precast.settings";
const KEY = "precast.key";

// A browser may refuse storage altogether, and then even naming it throws.
function attempt(action, otherwise) {
  try {
    return action() ?? otherwise;
  } catch {
    return otherwise;
  }
}

const read = (name) => attempt(() => JSON.parse(localStorage.getItem(name)), null);

/** Return whether there was room. */
const write = (name, value) => attempt(() => localStorage.setItem(name, JSON.stringify(value)) ?? true, false);

export const chats = {
  create: () => ({ id: Date.now().toString(36) + Math.random().toString(36).slice(2, 8), turns: [] }),
  get: (id) => read(CHAT + id),
  save: (chat) => write(CHAT + chat.id, { ...chat, updated: Date.now() }),
  remove: (id) => attempt(() => localStorage.removeItem(CHAT + id)),
  /** Return every chat, the latest first. */
  all: () =>
    attempt(() => Object.keys(localStorage), [])
      .filter((name) => name.startsWith(CHAT))
      .map(read)
      .filter((chat) => chat?.turns?.length)
      .sort((a, b) => b.updated - a.updated),
};

export const settings = {
  get: () => read(SETTINGS) ?? {},
  update: (changes) => write(SETTINGS, { ...settings.get(), ...changes }),
};

// Only for the tab: whatever next listens on this port could read what is kept for longer.
let key = attempt(() => sessionStorage.getItem(KEY), "");
export const apiKey = {
  get: () => key,
  set(value) {
    key = value;
    attempt(() => sessionStorage.setItem(KEY, value));
  },
};
