// The page's controls: the list of chats, the model, the settings and the composer.

import { explain, listModels } from "./api.js";
import { apiKey, chats, settings } from "./storage.js";
import { TurnView, generate, messagesOf, newTurn } from "./turn.js";

const NEAR_END_PX = 40;

const $ = (id) => document.getElementById(id);
const fields = $("settings").querySelector("form").elements;
const sampling = [...$("settings").querySelectorAll("fieldset input")];

let chat; // the one on show
let running = null; // the controller that stops the reply that is being written
let followsEnd = true;

function say(id, problem) {
  $(id).textContent = problem;
  $(id).hidden = !problem;
}

// Chats

function openChat(id) {
  stop();
  chat = chats.get(id) ?? chats.create();
  const views = chat.turns.map((turn) => new TurnView(turn, retry));
  $("turns").replaceChildren(...views.map((view) => view.root));
  views.reverse().reduce((shown, view) => shown.then(() => view.update(false)), Promise.resolve());
  followsEnd = true;
  chooseModel(chat.turns.at(-1)?.model);
  listChats();
}

function listChats() {
  const rows = chats.all().map(({ id, turns }) => {
    const row = $("chat-row").content.firstElementChild.cloneNode(true);
    const [link, remove] = row.children;
    const title = turns[0].prompt.trim().slice(0, 80);
    Object.assign(link, { href: `#${id}`, textContent: title, ariaCurrent: id === chat.id ? "page" : null });
    link.addEventListener("click", leaveSidebar);
    Object.assign(remove, { ariaLabel: `Delete “${title}”`, title: "Delete" });
    remove.addEventListener("click", () => confirm(`Delete “${title}”?`) && deleteChat(id));
    return row;
  });
  $("chats").replaceChildren(...rows);
}

function deleteChat(id) {
  if (id === chat.id) startChat();
  chats.remove(id);
  listChats();
  $("new-chat").focus();
}

function startChat() {
  if (location.hash) history.pushState(null, "", location.pathname);
  openChat("");
}

function leaveSidebar() {
  if ($("sidebar").matches(":popover-open")) $("sidebar").hidePopover();
  $("message").focus();
}

function save() {
  say("notice", chats.save(chat) ? "" : "This chat cannot be kept: the browser's storage is full or turned off.");
  listChats();
}

// Replies

async function reply(prompt) {
  const turn = newTurn(prompt, $("model").value);
  const view = new TurnView(turn, retry);
  const controller = new AbortController();
  chat.turns.push(turn);
  $("turns").append(view.root);
  history.replaceState(null, "", `#${chat.id}`);
  followsEnd = true;
  setRunning(controller);
  view.update(true);

  const given = sampling.filter((input) => input.value).map((input) => [input.name, Number(input.value)]);
  const request = { ...Object.fromEntries(given), messages: messagesOf(chat.turns, fields.system.value.trim()) };
  const error = await generate(turn, request, controller.signal, () => view.update(true));
  view.update(false);
  if (running === controller) setRunning(null);
  $("status").textContent = turn.ending === "stopped" ? "Stopped." : turn.text;
  if (error?.status === 401) askForKey(error);
}

function setRunning(controller) {
  const hadFocus = document.activeElement.matches("#send, #stop, .retry, body");
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  if (hadFocus && matchMedia("(pointer: fine)").matches) $("message").focus();
  save();
}

function stop() {
  running?.abort();
  if (running) setRunning(null);
}

async function retry() {
  if (!(await hasModel()) || running) return;
  $("turns").lastElementChild.remove();
  reply(chat.turns.pop().prompt);
}

async function send(event) {
  event.preventDefault();
  if (!(await hasModel()) || running || !$("message").value.trim()) return;
  reply($("message").value.trimEnd());
  $("message").value = "";
  fitMessage();
}

function fitMessage() {
  $("message").style.height = "auto";
  $("message").style.height = `${$("message").scrollHeight}px`;
}

// Models and settings

async function hasModel() {
  if (!$("model").value) await loadModels();
  return Boolean($("model").value);
}

async function loadModels() {
  try {
    const names = await listModels();
    const chosen = $("model").value;
    $("model").replaceChildren(...names.map((name) => new Option(label(name, names), name)));
    [settings.get().model, chat.turns.at(-1)?.model, chosen].forEach(chooseModel);
    say("notice", names.length ? "" : "None of this server's models can chat. Serve a language model too.");
    say("key-problem", "");
  } catch (error) {
    if (error.status === 401) askForKey(error);
    else say("notice", explain(error));
  }
}

/** Leave out the owner or folder, which is all that a phone has room for, unless it tells two models apart. */
function label(name, names) {
  const end = (other) => other.split("/").at(-1);
  return names.filter((other) => end(other) === end(name)).length === 1 ? end(name) : name;
}

function chooseModel(name) {
  if ([...$("model").options].some((option) => option.value === name)) $("model").value = name;
}

function askForKey(error) {
  say("notice", `${explain(error)} Enter it in the settings.`);
  say("key-problem", explain(error));
  $("settings").showModal();
  fields.key.focus();
}

function applySettings() {
  const kept = [fields.system, ...sampling];
  settings.update(Object.fromEntries(kept.map((input) => [input.name, input.value])));
  if (fields.key.value.trim() === apiKey.get()) return;
  apiKey.set(fields.key.value.trim());
  loadModels().then(() => running || openChat(chat.id));
}

for (const input of [fields.system, ...sampling]) input.value = settings.get()[input.name] ?? "";
fields.key.value = apiKey.get();

$("composer").addEventListener("submit", send);
$("stop").addEventListener("click", stop);
$("new-chat").addEventListener("click", () => (startChat(), leaveSidebar()));
$("model").addEventListener("change", () => settings.update({ model: $("model").value }));
$("open-settings").addEventListener("click", () => $("settings").showModal());
$("settings").addEventListener("close", applySettings);
$("message").addEventListener("input", fitMessage);
$("message").addEventListener("keydown", (event) => {
  const hasShift = matchMedia("(pointer: fine)").matches; // on a phone, Enter is the only way to start a line
  if (event.key === "Enter" && hasShift && !event.shiftKey && !event.isComposing) send(event);
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open], :popover-open")) stop();
});
addEventListener("hashchange", () => openChat(location.hash.slice(1)));
addEventListener("pagehide", stop);
document.addEventListener("visibilitychange", () => running && chats.save(chat)); // a phone may end a hidden tab
addEventListener("storage", ({ key }) => (!running && key?.endsWith(chat.id) ? openChat(chat.id) : listChats()));

// The view follows a growing reply, until the reader scrolls up or unfolds something.
let lastTop = 0;
$("scroller").addEventListener("scroll", ({ target }) => {
  const atEnd = target.scrollHeight - target.scrollTop - target.clientHeight < NEAR_END_PX;
  followsEnd = atEnd || (followsEnd && target.scrollTop >= lastTop);
  lastTop = target.scrollTop;
});
$("turns").addEventListener("click", ({ target }) => (followsEnd &&= !target.matches("summary")));
const follower = new ResizeObserver(() => followsEnd && $("scroller").scrollTo(0, $("scroller").scrollHeight));
follower.observe($("turns"));
follower.observe($("scroller"));

openChat(location.hash.slice(1));
loadModels();
