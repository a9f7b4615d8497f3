// A user's text reaches the page only as text nodes, and a model's only as the server has escaped it.
import { add, addCopyButton } from "./elements.js";
import { render } from "./markdown.js";
import { forgetChat, load, saveChat, saveFields, webStores } from "./storage.js";

const $ = (id) => document.getElementById(id);
const FIELDS = ["question", "system", "prediction", "temperature", "limit"];
const MAX_IMAGE_SIDE = 1536;
const MAX_IMAGE_CHARACTERS = 600_000; // of a data URL, so that a dozen fit in one request
const REDRAW_MILLISECONDS = 60; // the server parses each drawing, on the cores that decode

// A turn is {question, images, system, options, reply}. A reply is {content, reasoning, credits, ending} and its
// figures, where each credit is [start, end, drafter] in the content.
let turns = [];
let images = []; // data URLs, for the next question
let models = []; // that the server lists
let model = {}; // the one that is asked
let running = null; // the AbortController of the reply under way

// Storage.

function notStored(error) {
  $("problem").textContent = `The browser could not store this chat, so a reload will lose its end (${error.message}).`;
}

function saveForm() {
  const fields = Object.fromEntries(FIELDS.map((id) => [id, $(id).value]));
  try {
    saveFields({ ...fields, model: model.id }, !$("settings").hidden);
  } catch (error) {
    notStored(error);
  }
}

function save() {
  saveForm();
  return saveChat(turns, images).catch(notStored);
}

async function restore() {
  $("key").value = webStores()[0]?.getItem("foredraft key") ?? "";
  try {
    const saved = await load();
    ({ turns = [], images = [] } = saved);
    for (const id of saved.fields ? FIELDS : []) $(id).value = saved.fields[id];
    model = { id: saved.fields?.model };
    showSettings(!!saved.open);
    showImages();
    for (const turn of turns) turn.reply.ending ??= "stopped";
  } catch {
    [turns, images] = [[], []];
    $("problem").textContent = "The stored chat could not be read, so this is a new one.";
  }
}

// The server.

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const key = $("key").value.trim();
  // A header holds bytes, and the server compares the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    $("unlock").hidden = false;
    $("key").select();
    if (key) throw new Error("That API key is wrong. Enter the one that the server was started with.");
    throw new Error("This server needs its API key. Enter it below.");
  }
  throw new Error(explain(response.status, (await response.json().catch(() => ({}))).error));
}

function unreachable(error) {
  if (error.name === "AbortError") throw error;
  throw new Error("The server cannot be reached. Check that “foredraft serve” is running, then try again.");
}

function explain(status, error) {
  if (error?.code === "context_length_exceeded" || status === 413) {
    const size = model.max_model_len ? ` of ${model.max_model_len} tokens` : "";
    const limit = status === 413 ? "the server" : `the model's context${size}`;
    return `This chat is too long for ${limit}. Shorten the message, or start a new chat.`;
  }
  if (status === 429) return "The server is busy. Try again in a moment.";
  return error?.message ?? `The server answered with error ${status}. Check that it is running, then try again.`;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", read; !(read = await reader.read().catch(unreachable)).done; ) {
    const lines = (unread + read.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(explain(500, event.error));
      yield event;
    }
  }
  unreachable({});
}

function messagesUpTo(turn) {
  const asked = ({ question, images }) => {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
  };
  const earlier = turns.slice(0, turns.indexOf(turn)).filter(({ reply }) => reply.content);
  return [
    ...(turn.system ? [{ role: "system", content: turn.system }] : []),
    ...earlier.flatMap((each) => [asked(each), { role: "assistant", content: each.reply.content }]),
    asked(turn),
  ];
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const newReply = () => ({ content: "", reasoning: "", credits: [], tokens: 0, drafted: 0, accepted: 0, seconds: 0 });

// Fills in a reply as it comes. Its time runs from the first token, since a replay finds the prompt cached.
async function stream(turn, extra, reply, draw) {
  const request = { model: turn.model, messages: messagesUpTo(turn), ...turn.options, ...extra };
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_drafts: true } });
  let start, drawing;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices } of events(response)) {
      const { round, delta, speculation, finish_reason } = choices[0] ?? {};
      reply.reasoning += delta?.reasoning_content ?? "";
      reply.content += delta?.content ?? "";
      if (round) {
        start ??= performance.now();
        if (delta?.content) credit(reply, round, delta.content.length);
        reply.tokens += round.pieces.length;
        reply.drafted += round.drafted;
        reply.accepted += round.drafted_by.filter(Boolean).length;
        reply.seconds = (performance.now() - start) / 1000;
      }
      reply.seconds = speculation?.decode_seconds ?? reply.seconds;
      reply.ending = finish_reason ?? reply.ending;
      drawing ??= pause(REDRAW_MILLISECONDS).then(() => ((drawing = null), draw()));
    }
  } catch (error) {
    reply.ending = error.name === "AbortError" ? "stopped" : "failed";
    if (reply.ending === "failed") throw error;
  } finally {
    await draw();
  }
}

// A round's pieces end where its content does. They begin earlier if the reasoning ended in that round.
function credit(reply, { pieces, drafted_by }, added) {
  let at = reply.content.length - pieces.join("").length;
  pieces.forEach((piece, index) => {
    const start = Math.max(at, reply.content.length - added);
    at += piece.length;
    if (drafted_by[index] && at > start) reply.credits.push([start, at, drafted_by[index]]);
  });
}

// Drawing.

// Keeps the end in view, unless the user has scrolled up.
let [follows, lastTop] = [true, 0];
function following(change = () => {}) {
  const log = $("log");
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 4) follows = true;
  else if (log.scrollTop < lastTop - 1) follows = false;
  change();
  if (follows) log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
  $("latest").hidden = follows;
}

function showLatest() {
  $("log").scrollTop = $("log").scrollHeight;
  following();
}

const parse = async (text) => (await call("page/markdown", { method: "POST", body: JSON.stringify({ text }) })).json();

// Returns the function that brings the drawing up to date. Its calls take turns.
function drawReply(parent, reply) {
  const reasoning = add(parent, "details", "reasoning");
  add(reasoning, "summary", "", "Reasoning");
  const [thoughts, shown] = [add(reasoning, "p"), add(parent, "div", "reply")];
  const [figures, ending] = [add(parent, "p", "figures"), add(parent, "p", "ending")];
  const drafters = []; // by offset in the content
  let [credited, drawn, queue] = [0, 0, Promise.resolve()];

  async function draw() {
    const { content } = reply;
    for (const [start, end, by] of reply.credits.slice(credited)) {
      for (let at = start; at < end; at++) drafters[at] = by;
      for (const key of document.querySelectorAll(".legend [hidden]")) key.hidden = key.dataset.by !== by;
    }
    credited = reply.credits.length;
    const change = content.length > drawn && (await render(shown, content, parse, (at) => drafters[at]));
    drawn = content.length;
    following(() => (change && change(), drawFigures()));
  }

  function drawFigures() {
    reasoning.hidden = !reply.reasoning;
    if (thoughts.textContent !== reply.reasoning) thoughts.textContent = reply.reasoning;
    if (reasoning.thinking !== !reply.content) reasoning.open = reasoning.thinking = !reply.content;
    const { tokens, seconds, drafted, accepted } = reply;
    const waiting = !tokens && !reply.ending;
    figures.classList.toggle("waiting", waiting);
    figures.textContent = [
      waiting && "Waiting for the first token…",
      tokens && `${tokens} tokens in ${seconds.toFixed(2)} s`,
      tokens > 1 && seconds && `${((tokens - 1) / seconds).toFixed(1)} a second`,
      drafted && `${accepted} of ${drafted} drafts accepted (${Math.round((100 * accepted) / drafted)}%)`,
    ].filter(Boolean).join(" · ");
    const endings = { stopped: "Stopped.", failed: "The reply failed.", length: "Cut off at the token limit." };
    ending.textContent = endings[reply.ending] ?? "";
  }

  drawFigures();
  return () => (queue = queue.then(draw));
}

function drawTurn(turn) {
  const article = add($("log"), "article");
  for (const src of turn.images) {
    Object.assign(add(article, "img"), { src, alt: "Your image", onload: () => following() });
  }
  add(article, "p", "question", turn.question);
  const draw = drawReply(article, turn.reply);
  let buttons;
  return async () => {
    await draw();
    if (turn.reply.ending && !buttons) following(addButtons);
  };

  function addButtons() {
    buttons = add(article, "div", "buttons");
    if (turn.reply.content) addCopyButton(buttons, "Copy reply", () => turn.reply.content);
    add(buttons, "button", "retry exclusive", "Retry").onclick = () => alone(() => retry(article));
    if (["stopped", "failed"].includes(turn.reply.ending)) return;
    add(buttons, "button", "exclusive", "Replay without drafts").onclick = () => alone(() => replay(turn, article));
  }
}

function showChat() {
  $("log").replaceChildren();
  for (const turn of turns) drawTurn(turn)();
  showLatest();
}

function showImages() {
  $("images").replaceChildren();
  images.forEach((src, index) => {
    Object.assign(add($("images"), "img"), { src, alt: `Image ${index + 1} to send` });
    Object.assign(add($("images"), "button", "", "Remove"), { type: "button" }).onclick = () => {
      images.splice(index, 1);
      showImages();
      save();
      $("question").focus();
    };
  });
}

function showSettings(open) {
  $("settings").hidden = !open;
  $("toggle").ariaExpanded = open;
  const used = ["system", "prediction"].filter((id) => $(id).value.trim());
  $("toggle").textContent = used.length ? `Settings (${used.join(", ")})` : "Settings";
}

// Actions.

// One reply at a time, or they would slow each other and spoil the comparison.
async function alone(work) {
  if (running) return;
  running = new AbortController();
  showRunning();
  $("problem").textContent = "";
  await work().catch((error) => ($("problem").textContent = error.message));
  running = null;
  showRunning();
  save();
  if (model.loaded === false) listModels(); // only a loaded model tells its drafter, context and images
}

// Buttons are marked and not disabled, since a disabled button loses the focus.
function showRunning() {
  if (document.activeElement === $("stop")) $("question").focus();
  for (const button of document.querySelectorAll("#send, .exclusive")) button.ariaDisabled = !!running;
  $("stop").hidden = !running;
  $("log").ariaBusy = !!running;
}

async function ask(question, attached) {
  const options = {
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("limit").valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31),
  };
  const turn = { question, images: attached, system: $("system").value.trim(), options, reply: newReply() };
  const prediction = $("prediction").value && { prediction: { type: "content", content: $("prediction").value } };
  if (models.length > 1 || model.default === false) turn.model = model.id;
  turns.push(turn);
  const draw = drawTurn(turn);
  showLatest();
  save();
  $("question").focus();
  await stream(turn, prediction, turn.reply, draw).catch((error) => {
    // A refused question goes back to be edited, unless the next one is being typed there.
    if (!turn.reply.tokens && !$("question").value && !images.length && turns.at(-1) === turn) {
      turns.pop();
      $("log").lastChild.remove();
      [$("question").value, images] = [question, attached];
      showImages();
    }
    throw error;
  });
}

// The old reply comes back if no new one begins.
async function retry(article) {
  if (!$("ask").reportValidity()) return;
  const old = turns.pop();
  const [count, typed, attached] = [turns.length, $("question").value, images];
  article.remove();
  await ask(old.question, old.images).finally(() => {
    if (!old.reply.content || turns[count]?.reply.tokens || running.cleared) return;
    if (turns.splice(count).length) $("log").lastChild.remove();
    else [$("question").value, images] = [typed, attached];
    turns.push(old);
    showImages();
    return drawTurn(old)();
  });
}

async function replay(turn, article) {
  article.querySelector(".plain")?.remove();
  const [section, plain, drafted] = [add(article, "section", "plain"), newReply(), turn.reply];
  const draw = drawReply(section, plain);
  if (article.nextSibling) {
    section.scrollIntoView({ block: "nearest" });
    follows = false;
  }
  following();
  await stream(turn, { speculation: { policy: "off" } }, plain, draw);
  if (plain.ending === "stopped") return;
  const same = plain.content === drafted.content && plain.reasoning === drafted.reasoning;
  const speed = drafted.drafted && drafted.seconds
    ? `Drafts ran at ${(plain.seconds / drafted.seconds).toFixed(2)}× this speed.`
    : "Nothing was drafted for this reply, so there is no speed to compare.";
  following(() => add(section, "p", "verdict", `${same ? "The same text." : "The text differs."} ${speed}`));
}

// PNG keeps transparency and sharp text. A photograph, which the clipboard also gives as PNG, needs JPEG.
function compress(canvas) {
  let url = canvas.toDataURL("image/png");
  const pen = Object.assign(canvas.getContext("2d"), { globalCompositeOperation: "destination-over", fillStyle: "#fff" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  for (const quality of [0.92, 0.8, 0.6, 0.3, 0.1]) {
    if (url.length > MAX_IMAGE_CHARACTERS) url = canvas.toDataURL("image/jpeg", quality);
  }
  return url;
}

async function attach(files) {
  for (const file of files) {
    try {
      const picture = await createImageBitmap(file);
      const scale = Math.min(1, MAX_IMAGE_SIDE / Math.max(picture.width, picture.height));
      const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
      const canvas = Object.assign(document.createElement("canvas"), { width, height });
      canvas.getContext("2d").drawImage(picture, 0, 0, width, height);
      images.push(compress(canvas));
    } catch {
      $("problem").textContent = `${file.name} is not an image that the browser can read. Use a PNG or a JPEG.`;
    }
  }
  showImages();
  save();
  $("question").focus();
}

function chooseModel(id) {
  model = models.find((each) => each.id === id) ?? models.find((each) => each.default) ?? models.at(-1) ?? {};
  $("models").value = model.id;
  const drafted = model.loaded === false ? "" : `, drafted by ${model.draft ?? "n-grams"}`;
  $("model").textContent = $("model").title = `${model.id}${drafted}`;
  $("attach").hidden = !model.images;
  if (model.draft) document.querySelector('.legend [data-by="model"]').hidden = false;
}

async function listModels() {
  try {
    models = (await (await call("v1/models")).json()).data;
    $("models").replaceChildren(...models.map(({ id }) => new Option(id)));
    $("models").hidden = models.length < 2;
    chooseModel(model.id);
    webStores()[0]?.setItem("foredraft key", $("key").value);
    if ($("unlock").hidden) return;
    [$("unlock").hidden, $("problem").textContent] = [true, ""];
    $("question").focus();
    if (!running) showChat(); // without the key, its Markdown could not be drawn
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  $("question").focus();
  const [question, attached] = [$("question").value, images];
  if (running || !(question.trim() || attached.length)) return;
  [$("question").value, images] = ["", []];
  showImages();
  alone(() => ask(question, attached));
};
$("ask").oninput = () => {
  showSettings(!$("settings").hidden);
  saveForm();
};
$("ask").addEventListener("invalid", () => showSettings(true), true); // a phone hides the numbers with the rest
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("question").onpaste = ({ clipboardData }) => {
  if (model.images && !clipboardData.types.includes("text/plain")) attach([...clipboardData.files]);
};
$("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
$("clear").onclick = () => {
  if (running) Object.assign(running, { cleared: true }).abort();
  forgetChat(turns).catch(notStored);
  turns = [];
  $("log").replaceChildren();
  $("problem").textContent = "";
  save();
  $("question").focus();
};
$("toggle").onclick = () => {
  showSettings($("settings").hidden);
  saveForm();
};
$("models").onchange = () => {
  chooseModel($("models").value);
  saveForm();
};
$("attach").onclick = () => $("picker").click();
$("picker").onchange = () => attach([...$("picker").files]).then(() => ($("picker").value = ""));
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  listModels();
};
$("key").onchange = listModels;
$("latest").onclick = () => {
  showLatest();
  $("question").focus();
};
$("log").onscroll = () => following();
new ResizeObserver(() => following()).observe($("log"));
// Leaving aborts the request. The reply so far is stored before that shows as a failure.
addEventListener("beforeunload", () => running && (running.abort(), save()));
addEventListener("pagehide", () => running && save());

await restore();
showChat();
listModels();
