// Calls to the API. Paths are relative, so the console also works under a proxy's prefix.

const KEY = "seamline-key";
const NO_ANSWER = "The server did not answer. Check the connection, and try again.";

export class Problem extends Error {
  constructor(status, body) {
    super(body?.detail ?? (status ? `The server answered with status ${status}.` : NO_ANSWER));
    this.status = status;
    this.mayPass = [0, 429, 502, 503, 504].includes(status);
  }
}

// The key lives in this tab alone, and is never a cookie, so no other site's request can carry it.
export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => (key ? sessionStorage.setItem(KEY, key) : sessionStorage.removeItem(KEY));
const credentials = () => (hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {});

export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;
export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

async function send(path, { headers, ...request } = {}) {
  const response = await fetch(path, { ...request, headers: { ...credentials(), ...headers } }).catch((error) => {
    throw error.name === "AbortError" ? error : new Problem(0);
  });
  if (!response.ok) throw new Problem(response.status, await response.json().catch(() => null));
  return response;
}

export const get = async (path, signal) => (await send(path, { signal })).json();

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  return (await send(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

/** Unlike fetch, XMLHttpRequest tells how far an upload has come. */
export function upload(kind, file, signal, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `v1/${kind}?name=${encodeURIComponent(file.name)}`);
    const headers = { ...credentials(), "Content-Type": "application/octet-stream" };
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
    request.onloadend = () => {
      if (signal.aborted) reject(signal.reason);
      else if (request.status >= 200 && request.status < 300) resolve(request.response);
      else reject(new Problem(request.status, request.response));
    };
    signal.addEventListener("abort", () => request.abort());
    request.send(file);
  });
}

/** Goes to an artifact by a signed link, since following a link sends no key. */
export async function openArtifact(id, name) {
  const link = await post(`${jobPath(id)}/artifacts/${encodeURIComponent(name)}/link`);
  location.assign(`.${link.path}`);
}

/** A job's events until it has ended, and null whenever the server is away. EventSource cannot send a key. */
export async function* events(id, signal) {
  for (let last = 0; ; await pause(1)) {
    try {
      const response = await send(`${jobPath(id)}/events`, { signal, headers: { "Last-Event-ID": last } });
      if (response.status === 204) return;
      for await (const line of lines(response)) {
        if (!line.startsWith("data:")) continue;
        const event = JSON.parse(line.slice(5));
        last = event.id;
        yield event;
      }
    } catch (error) {
      if (!error.mayPass && !(error instanceof TypeError)) throw error;
      yield null;
    }
  }
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
