// Sends forms to the API, and keeps the page up to date. The server draws everything.

const token = location.pathname.split("/")[1];
const UNITS = /** @type {const} */ ([["d", 86400], ["h", 3600], ["m", 60], ["s", 1]]);
/** The least time between two redraws. */
const REST_MS = 60;
/** A request that has just moved under the pointer cannot be answered for this long. */
const SETTLE_MS = 600;

/** @param {string} selector @returns {HTMLElement} */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** What the server last sent for each live part. @type {Map<string, string>} */
const drawn = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));

let unsettledUntil = 0;

function showAges() {
  for (const time of document.querySelectorAll("time")) {
    const at = Number(time.dataset.at);
    const seconds = (Date.now() - at) / 1000;
    const unit = UNITS.find(([, size]) => seconds >= size);
    time.textContent = unit ? `${Math.floor(seconds / unit[1])}${unit[0]} ago` : "now";
    time.title ||= new Date(at).toLocaleString();
  }
}

/** Keeps what the person has typed, opened or focused. @param {Element} part @param {Element} fresh */
function redraw(part, fresh) {
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  const typed = [.../** @type {NodeListOf<HTMLInputElement>} */ (part.querySelectorAll("textarea[id], input[id]"))];
  const opened = [...part.querySelectorAll("details[id][open]")];
  const placeOf = (/** @type {Element} */ element) => `${element.closest("[id]")?.id} ${element.outerHTML}`;
  const place = focused && placeOf(focused);
  const requests = () => [...part.querySelectorAll(".asks")].map(({ id }) => id).join();
  const before = requests();
  part.replaceChildren(...fresh.childNodes);
  if (before && before !== requests()) unsettledUntil = Date.now() + SETTLE_MS;
  for (const field of typed) {
    const twin = /** @type {HTMLInputElement | null} */ (document.getElementById(field.id));
    if (twin) twin.value = field.value;
  }
  opened.forEach(({ id }) => document.getElementById(id)?.setAttribute("open", ""));
  if (focused) {
    const twins = /** @type {NodeListOf<HTMLElement>} */ (part.querySelectorAll(focused.tagName));
    [...twins].find((twin) => placeOf(twin) === place)?.focus({ preventScroll: true });
  }
}

let isStale = false;
let isRefreshing = false;

async function refresh() {
  isStale = true;
  if (isRefreshing || drawn.size < 2) return;
  isRefreshing = true;
  try {
    while (isStale) {
      isStale = false;
      const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
      document.title = page.title || document.title;
      for (const fresh of page.querySelectorAll("[data-live]")) {
        const part = document.getElementById(fresh.id);
        if (part && drawn.get(fresh.id) !== fresh.innerHTML) {
          drawn.set(fresh.id, fresh.innerHTML);
          redraw(part, fresh);
        }
      }
      showAges();
      await new Promise((wake) => setTimeout(wake, REST_MS));
    }
  } catch {
    find("#offline").hidden = false;
  } finally {
    isRefreshing = false;
  }
}

/** @param {string} text */
function tell(text) {
  find("#notice p").textContent = text;
  /** @type {HTMLDialogElement} */ (find("#notice")).showModal();
}

/** @param {HTMLFormElement} form @param {HTMLButtonElement | null} button @returns {Record<string, unknown>} */
function inputOf(form, button) {
  /** @type {Record<string, any>} */
  const input = button?.name ? { [button.name]: button.value } : {};
  for (const field of /** @type {NodeListOf<HTMLInputElement>} */ (form.querySelectorAll("input, select, textarea"))) {
    if (!("test" in field.dataset)) {
      if (field.value) input[field.name] = field.type === "checkbox" ? field.checked : field.value;
    } else if (field.value !== field.defaultValue) {
      (input.tests ??= {})[field.name] = "crlf" in field.dataset ? field.value.replaceAll("\n", "\r\n") : field.value;
    }
  }
  return input;
}

/** @param {string} operation @param {Record<string, unknown>} input */
async function call(operation, input) {
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  const response = await fetch(`/api/v1/${operation}`, { method: "POST", headers, body: JSON.stringify(input) });
  const reply = await response.json();
  if (response.ok) return reply;
  const unmet = (reply.unmet ?? []).map((/** @type {Record<string, string>} */ one) => `${one.problem} ${one.remedy}`);
  throw new Error([reply.message, reply.hint, ...unmet].filter(Boolean).join("\n\n"));
}

/** For a team server's forms, which name a method and a path. @param {string} request @param {Record<string, unknown>} input */
async function send(request, input) {
  const [method, path] = request.split(" ");
  const response = await fetch(path, { method, body: JSON.stringify(input) });
  if (!response.ok) throw new Error((await response.json()).message);
}

document.addEventListener("submit", async (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  const button = /** @type {HTMLButtonElement | null} */ (event.submitter);
  const { operation = "", confirm: question } = form.dataset;
  const request = button?.dataset.request ?? form.dataset.request;
  if (!operation && !request) return;
  event.preventDefault();
  if ((operation === "answer" || (request && form.closest(".asks"))) && Date.now() < unsettledUntil) return;
  if (question && !confirm(question)) return;
  button?.toggleAttribute("disabled", true);
  try {
    const input = inputOf(form, button);
    const reply = await (request ? send(request, input) : call(operation, input));
    const started = ["start_run", "revise_run"].includes(operation) ? reply : reply?.revert;
    if (started) return location.assign(`/${token}/runs/${started.id}`);
    form.reset();
    // The form may have been drawn again since.
    for (const { id } of form.querySelectorAll("textarea[id]")) {
      const twin = /** @type {HTMLTextAreaElement | null} */ (document.getElementById(id));
      if (twin && id.startsWith("comment")) twin.value = "";
    }
    if (operation === "steer_run") tell("The agent will get your comments.");
  } catch (error) {
    tell(/** @type {Error} */ (error).message);
  }
  button?.toggleAttribute("disabled", false);
  refresh();
});

document.addEventListener("click", (event) => {
  const place = /** @type {HTMLElement} */ (event.target).dataset.comment;
  if (!place) return;
  const comments = /** @type {HTMLTextAreaElement} */ (find("#comments"));
  comments.value += `${comments.value && "\n"}${place}: `;
  comments.focus();
});

/** @type {EventSource | undefined} */
let events;

// A browser allows six connections to one server, so a hidden tab gives up its own.
function listen() {
  events?.close();
  if (document.hidden || !document.body.dataset.events) return;
  events = new EventSource(`${document.body.dataset.events}?after=${document.body.dataset.seq}`);
  events.onmessage = ({ lastEventId }) => {
    document.body.dataset.seq = lastEventId;
    refresh();
  };
  events.addEventListener("progress", refresh);
  events.onopen = events.onerror = ({ type }) => (find("#offline").hidden = type === "open");
}

document.addEventListener("visibilitychange", () => {
  listen();
  refresh();
});
listen();
showAges();
setInterval(showAges, 1000);
