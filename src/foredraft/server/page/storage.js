// Keeps each tab's chat, with its pictures, in IndexedDB. A tab reloads its own, and a new tab opens the latest.
// The form's fields change with every key, so they go to web storage, which is small but immediate.

const FORMAT_VERSION = 2; // version 1 kept everything in web storage, under "foredraft"
const MAX_CHATS = 20; // of tabs that may still be open or be restored

export function webStores() {
  try {
    return [sessionStorage, localStorage];
  } catch {
    return []; // the browser forbids them
  }
}

const storedText = (key) => webStores().map((store) => store.getItem(key)).find(Boolean);
const stored = (key) => JSON.parse(storedText(key) ?? "null");
const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

// A duplicated tab inherits the session storage, so every load of the page takes a key of its own.
const ownKey = Date.now() + Math.random();
let database;

const chats = () => database.transaction("chats", "readwrite").objectStore("chats");

export function saveFields(fields, open) {
  const text = JSON.stringify({ version: FORMAT_VERSION, fields, open });
  for (const store of webStores()) store.setItem("foredraft fields", text);
}

// It starts to write before it first waits, so it also works while the page is closing.
export async function saveChat(turns, images) {
  const store = chats();
  store.put({ version: FORMAT_VERSION, turns, images }, ownKey);
  store.transaction.commit();
  for (const web of webStores()) web.setItem("foredraft chat", ownKey);
  await done(store.transaction);
}

// Earlier loads of the page hold copies of the chat's start, and those go too.
export async function forgetChat(turns) {
  const store = chats();
  const [keys, records] = await Promise.all([store.getAllKeys(), store.getAll()].map(done));
  const isCopy = (chat) => chat.turns.every((turn, at) => turn.options.seed === turns[at]?.options.seed);
  keys.filter((key, at) => key !== ownKey && isCopy(records[at])).forEach((key) => store.delete(key));
}

// Resolves to {turns, images, fields, open}, of which any may be absent.
export async function load() {
  const opening = indexedDB.open("foredraft", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats");
  database = await done(opening);
  const old = !webStores()[0]?.getItem("foredraft chat") && stored("foredraft");
  if (old?.version === 1) {
    saveFields(old.fields, old.open);
    await saveChat(old.turns, old.images);
    const copy = storedText("foredraft");
    for (const store of webStores()) if (store.getItem("foredraft") === copy) store.removeItem("foredraft");
  }
  const [store, key] = [chats(), stored("foredraft chat")];
  const chat = key && (await done(store.get(key)));
  if (chat && chat.version !== FORMAT_VERSION) throw new Error("it was stored by a later version");
  if (key) webStores()[0].setItem("foredraft chat", key);
  const others = (await done(store.getAllKeys())).filter((other) => other !== key);
  for (const oldest of others.slice(0, -MAX_CHATS)) store.delete(oldest);
  return { ...stored("foredraft fields"), ...chat };
}
