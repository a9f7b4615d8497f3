"use strict";
// Text reaches the page only through textContent, so nothing that a model or a user writes is markup.

const $ = (id) => document.getElementById(id);
let messages = [];
let running = null; // the AbortController of the reply under way

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Error("This server needs its API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", read; !(read = await reader.read()).done; ) {
    const lines = (unread + read.value).split("\n\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection was lost.");
}

// Shows a reply as it comes. Its time runs from the first token, since a replay finds the prompt cached.
async function stream(request, parent) {
  const [shown, figures] = [add(parent, "p", "reply"), add(parent, "p", "figures")];
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_drafts: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
  const result = { text: "", content: "", seconds: 0 };
  let [start, tokens, drafted, accepted] = [null, 0, 0, 0];
  for await (const { choices: [{ round, delta, speculation, finish_reason }] } of events(response)) {
    start ??= performance.now();
    round.pieces.forEach((piece, index) => {
      const span = add(shown, "span", "", piece);
      if (round.drafted_by[index]) span.title = span.dataset.by = round.drafted_by[index];
    });
    result.text += round.pieces.join("");
    result.content += delta.content ?? "";
    result.seconds = speculation?.decode_seconds ?? (performance.now() - start) / 1000;
    tokens += round.pieces.length;
    drafted += round.drafted;
    accepted += round.drafted_by.filter(Boolean).length;
    figures.textContent = [
      `${tokens} tokens in ${result.seconds.toFixed(2)} s`,
      tokens > 1 && `${((tokens - 1) / result.seconds).toFixed(1)} a second`,
      drafted && `${accepted} of ${drafted} drafts accepted (${Math.round((100 * accepted) / drafted)}%)`,
      finish_reason === "length" && "cut off at the limit",
    ].filter(Boolean).join(" · ");
    figures.scrollIntoView({ block: "nearest" });
  }
  return result;
}

// One reply at a time, or they would slow each other and spoil the comparison.
async function alone(work) {
  if (running) return;
  running = new AbortController();
  showRunning();
  $("problem").textContent = "";
  try {
    await work();
  } catch (error) {
    $("problem").textContent = error.name === "AbortError" ? "Stopped." : error.message;
  }
  running = null;
  showRunning();
}

function showRunning() {
  for (const button of document.querySelectorAll("button")) button.disabled = !!running !== (button.id === "stop");
  $("stop").hidden = !running;
}

async function ask(question) {
  const turn = add($("log"), "article", "");
  add(turn, "p", "question", question);
  const request = {
    messages: [...messages, { role: "user", content: question }],
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("limit").valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31),
  };
  $("question").value = "";
  const drafted = await stream(request, turn).catch((error) => {
    turn.remove();
    $("question").value ||= question;
    throw error;
  });
  messages = [...request.messages, { role: "assistant", content: drafted.content }];
  const button = add(turn, "button", "replay", "Replay without drafts");
  button.onclick = () => alone(() => replay(request, drafted, turn));
  button.scrollIntoView({ block: "nearest" });
}

async function replay(request, drafted, turn) {
  turn.querySelector(".plain")?.remove();
  const section = add(turn, "section", "plain");
  const plain = await stream({ ...request, speculation: { policy: "off" } }, section);
  const text = plain.text === drafted.text ? "The same text." : "The text differs.";
  const speed = drafted.seconds ? ` Drafts ran at ${(plain.seconds / drafted.seconds).toFixed(2)}× this speed.` : "";
  add(section, "p", "verdict", text + speed).scrollIntoView({ block: "nearest" });
}

async function nameModel() {
  try {
    const [{ id, draft }] = (await (await call("v1/models")).json()).data;
    $("model").textContent = `${id}, drafted by ${draft ?? "n-grams"}`;
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  alone(() => ask($("question").value));
};
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  messages = [];
  $("log").replaceChildren();
};
$("key").onchange = nameModel;
nameModel();
