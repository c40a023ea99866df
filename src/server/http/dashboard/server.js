// Talking to the server: its key, its errors and its streams.

/** A server that takes longer over a report is not answering. */
export const PATIENCE_MS = 4000;

/** The server has answered, with an error. */
export class Refusal extends Error {
  /**
   * @param {string} message
   * @param {number} status
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const savedKey = () => sessionStorage.getItem("key") ?? "";

/** @param {string} key */
export const saveKey = (key) => sessionStorage.setItem("key", key);

/**
 * @param {string} path
 * @param {{method?: string, body?: object, signal?: AbortSignal}} options
 */
export async function call(path, { method, body, signal }) {
  // A header holds bytes, one to a character.
  const key = String.fromCharCode(...new TextEncoder().encode(savedKey()));
  const response = await fetch(path, {
    method: method ?? (body ? "POST" : "GET"),
    headers: { Authorization: `Bearer ${key}` },
    body: JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  // A proxy's error is no JSON, and that of an Ollama route is a bare string.
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(error?.message ?? error ?? `status ${response.status}`, response.status);
}

/** @param {string} path */
export async function report(path) {
  return (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/**
 * Whether it says no more than that the server is not there, in its own words or in a proxy's.
 * @param {unknown} error
 */
export const isAbsence = (error) =>
  !(error instanceof Refusal) || /shutting down|ended early|^status 50[234]$/.test(error.message);

/** @param {unknown} error */
export function explain(error) {
  if (error instanceof Refusal) return `The server says: ${error.message}`;
  if (error instanceof DOMException && error.name === "TimeoutError") {
    return "The server is not answering.";
  }
  return "Cannot connect to the server.";
}

/**
 * The chunks of a stream, whether they come as events or as lines.
 * @param {Response} response
 */
export async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part; (part = await reader?.read()) && !part.done;) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop() ?? "";
    for (const line of lines.map((line) => line.replace(/^data: /, ""))) {
      if (!line.startsWith("{")) continue;
      const chunk = JSON.parse(line);
      if (chunk.error) throw new Refusal(chunk.error.message ?? chunk.error, response.status);
      yield chunk;
    }
  }
}
