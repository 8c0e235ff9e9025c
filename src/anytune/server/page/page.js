// Asks every served model the same question. A model's text only ever becomes a text node.
const element = (id) => document.getElementById(id);
let cards = [];
let asking = new AbortController();

async function call(path, options = {}) {
  const headers = { Authorization: `Bearer ${element("key").value.trim()}`, "Content-Type": "application/json" };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
}

function cardFor(model) {
  const card = element("card").content.firstElementChild.cloneNode(true);
  card.dataset.model = card.querySelector("h2").textContent = model.id;
  card.setAttribute("aria-label", model.id);
  card.querySelector(".kind").textContent = model.is_base ? "base" : "trained";
  if (model.report) Object.assign(card.querySelector("a"), { href: model.report, hidden: false });
  return card;
}

async function connect() {
  try {
    const models = (await (await call("/v1/models")).json()).data;
    cards = models.map(cardFor);
    element("attach").hidden = !models.some((model) => model.takes_images);
    element("answers").replaceChildren(...cards);
    element("notice").textContent = "";
  } catch (error) {
    element("notice").textContent = error.status === 401 && !element("key").value ? "" : error.message;
  }
  element("ask").hidden = !cards.length;
  element("login").hidden = cards.length > 0;
  element(cards.length ? "prompt" : "key").focus();
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The server closed the connection.");
}

async function answer(card, question, signal) {
  const parts = [".answer", ".reasoning", "details", ".status"];
  const [text, reasoning, details, status] = parts.map((selector) => card.querySelector(selector));
  text.textContent = reasoning.textContent = "";
  details.hidden = true;
  status.textContent = "Answering…";
  const body = JSON.stringify({ ...question, model: card.dataset.model });
  const started = performance.now();
  let ending = "";
  try {
    for await (const chunk of chunksOf(await call("/v1/chat/completions", { method: "POST", body, signal }))) {
      for (const { delta, finish_reason } of chunk.choices) {
        text.append(delta.content ?? "");
        reasoning.append(delta.reasoning_content ?? "");
        details.hidden &&= !delta.reasoning_content;
        if (finish_reason === "length") ending = ", cut off";
      }
      const seconds = ((performance.now() - started) / 1000).toFixed(1);
      if (chunk.usage) status.textContent = `${chunk.usage.completion_tokens} tokens in ${seconds} s${ending}`;
    }
  } catch (error) {
    status.textContent = signal.aborted ? "Stopped" : error.message;
  }
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// An image stays for further questions, until it is removed.
async function attach(files) {
  element("notice").textContent = "";
  for (const file of files) {
    // A plain clone would belong to the template's own document, which decodes no image.
    const item = document.importNode(element("image").content.firstElementChild, true);
    const [image, remove] = item.children;
    try {
      if (!element("files").accept.split(",").includes(file.type)) throw new TypeError();
      await Object.assign(image, { src: await dataUrlOf(file), alt: file.name }).decode();
    } catch {
      element("notice").textContent = `${file.name} cannot be read as a PNG, JPEG, WebP or GIF image.`;
      continue;
    }
    remove.setAttribute("aria-label", `Remove ${file.name}`);
    remove.addEventListener("click", () => {
      item.remove();
      element("prompt").focus();
    });
    element("images").append(item);
  }
}

function attachFrom(event, transfer) {
  if (element("attach").hidden || !transfer.files.length) return;
  event.preventDefault();
  attach([...transfer.files]);
}

function content() {
  const text = element("prompt").value;
  const images = [...element("images").querySelectorAll("img")];
  const parts = images.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  return parts.length ? [...parts, { type: "text", text }] : text;
}

function showAsking(isAsking) {
  const hadFocus = document.activeElement === element(isAsking ? "send" : "stop");
  element("send").disabled = isAsking;
  element("stop").disabled = !isAsking;
  if (hadFocus) element(isAsking ? "stop" : "send").focus();
}

element("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (element("send").disabled) return;
  const question = {
    messages: [{ role: "user", content: content() }],
    temperature: element("temperature").valueAsNumber,
    max_tokens: element("tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  asking = new AbortController();
  showAsking(true);
  await Promise.all(cards.map((card) => answer(card, question, asking.signal)));
  showAsking(false);
});
element("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("ask").requestSubmit();
});
element("attach").addEventListener("click", () => element("files").click());
element("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  // Otherwise the same file could not be chosen again.
  target.value = "";
});
// A spreadsheet's cells are copied both as text and as an image, and the text is what is meant.
document.addEventListener("paste", (event) => {
  if (!event.clipboardData.types.includes("text/plain")) attachFrom(event, event.clipboardData);
});
document.addEventListener("drop", (event) => attachFrom(event, event.dataTransfer));
document.addEventListener("dragover", (event) => {
  if (!element("attach").hidden && event.dataTransfer.types.includes("Files")) event.preventDefault();
});
element("login").addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
element("stop").addEventListener("click", () => asking.abort());
document.addEventListener("keydown", (event) => event.key === "Escape" && asking.abort());
connect();
