// Calls to the API. Paths are relative, so the console also works under a proxy's prefix.

import { explain } from "./messages.js";
import { forget, keep, recall } from "./session.js";

const ANSWER_SECONDS = 30;
const LARGEST_PAGE = 1000;

/** Tells of what concerns every page: "refused" for a key that is not valid, "outage" as one begins and ends. */
export const service = new EventTarget();
const announce = (name, detail) => service.dispatchEvent(new CustomEvent(name, { detail }));

class Problem extends Error {
  constructor(status, body) {
    super(body?.detail ? explain(body) : status ? `The server answered with status ${status}.` : "The server did not answer.");
    Object.assign(this, { status, example: body?.example });
    this.mayPass = [0, 429, 502, 503, 504].includes(status);
  }
}

function refusal(status, body) {
  const problem = new Problem(status, body);
  if (status === 401) announce("refused", problem);
  return problem;
}

function lost(error) {
  throw error.name === "AbortError" ? error : new Problem(0);
}

const credentials = () => (recall("key") ? { Authorization: `Bearer ${recall("key")}` } : {});

export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;
export const releasePath = (...parts) => `v1/releases/${parts.map(encodeURIComponent).join("/")}`;
export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/** A seed can have more digits than a JavaScript number holds, so such a number stays as it was written. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) => (/^-?\d{16,}$/.test(context?.source) ? JSON.rawJSON(context.source) : value));

async function send(path, { headers, signal, ...request }) {
  const silence = new AbortController();
  const timer = setTimeout(() => silence.abort(new Problem(0)), ANSWER_SECONDS * 1000);
  const response = await fetch(path, {
    ...request,
    headers: { ...credentials(), ...headers },
    signal: AbortSignal.any([silence.signal, signal ?? silence.signal]),
    cache: "no-store",
  }).catch(lost).finally(() => clearTimeout(timer));
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  return response;
}

/** Tries until the server answers, or the user leaves the page. */
async function patiently(attempt) {
  for (; ; await pause(1)) {
    try {
      const result = await attempt();
      announce("outage", null);
      return result;
    } catch (error) {
      if (!error.mayPass) throw error;
      announce("outage", error);
    }
  }
}

export const get = (path, signal, parse = JSON.parse) =>
  patiently(async () => parse(await (await send(path, { signal })).text().catch(lost)));

/** The first `count` items of a list, and whether it has more. */
export async function list(path, count, signal, filters = {}) {
  const [items, query] = [[], new URLSearchParams(filters)];
  for (;;) {
    query.set("limit", Math.min(count - items.length, LARGEST_PAGE));
    const page = await get(`${path}?${query}`, signal);
    items.push(...page.items);
    if (!page.next_cursor || items.length >= count) return { items, hasMore: Boolean(page.next_cursor) };
    query.set("cursor", page.next_cursor);
  }
}

export const releaseNames = async (signal) => (await list("v1/releases", LARGEST_PAGE, signal)).items;

export async function change(method, path, body, headers = {}) {
  try {
    const response = await send(path, { method, headers: { "Content-Type": "application/json", ...headers }, body: JSON.stringify(body) });
    return response.status === 204 ? null : await response.json().catch(lost);
  } catch (error) {
    if (error.mayPass && headers["Idempotency-Key"]) error.message += " Try again: if this request did arrive, it is not carried out twice.";
    throw error;
  }
}

/** Makes one thing, however often it is asked again after a lost answer. */
export async function create(path, body) {
  const request = `unanswered ${path} ${JSON.stringify(body)}`;
  const key = recall(request) ?? newKey();
  keep(request, key);
  const made = await change("POST", path, body, { "Idempotency-Key": key });
  forget(request);
  return made;
}

/** Unlike fetch, XMLHttpRequest tells how far an upload has come. */
export function upload(kind, file, signal, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `v1/${kind}?name=${encodeURIComponent(file.name)}`);
    const headers = { ...credentials(), "Content-Type": "application/octet-stream" };
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onloadend = () => {
      if (signal.aborted) reject(signal.reason);
      else if (request.status >= 200 && request.status < 300) resolve(request.response);
      else reject(refusal(request.status, request.response));
    };
    signal.addEventListener("abort", () => request.abort());
    request.send(file);
  });
}

/** A browser sends no key for a frame or a download. `owner` is the path of a job or a release. */
export async function signedLink(owner, name) {
  return `.${(await change("POST", `${owner}/artifacts/${encodeURIComponent(name)}/link`)).path}`;
}

/** A job's events until it has ended. EventSource cannot send a key. */
export async function* events(id, signal) {
  for (let last = 0; ; await pause(1)) {
    const response = await patiently(() => send(`${jobPath(id)}/events`, { signal, headers: { "Last-Event-ID": last } }));
    if (response.status === 204) return;
    for await (const line of lines(response)) {
      if (!line.startsWith("data:")) continue;
      const event = JSON.parse(line.slice(5));
      last = event.id;
      yield event;
    }
  }
}

/** The whole lines of a body, until it ends or is cut. */
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
