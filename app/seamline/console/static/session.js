// What this tab remembers until the user signs out: the key, and what was typed.
// The key is never a cookie, so no other site's request can carry it.

// One origin may serve several services, each under a path of its own.
const PREFIX = `seamline ${location.pathname} `;

export const recall = (name) => JSON.parse(sessionStorage.getItem(PREFIX + name));
export const keep = (name, value) => sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
export const forget = (name) => sessionStorage.removeItem(PREFIX + name);

export function forgetAll() {
  for (const name of Object.keys(sessionStorage)) {
    if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
  }
}
