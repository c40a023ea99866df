// Keeps a chat's images across a reload. The tab's own storage holds only a few megabytes.

/** Those of a tab that was closed are deleted when the page is opened this much later. */
const KEPT_MS = 7 * 86_400_000;

/**
 * The key of each image that this tab has stored, which begins with the time.
 * @type {Map<string, string>}
 */
const keys = new Map();

/** @type {<T>(request: IDBRequest<T>) => Promise<T>} */
const result = (request) =>
  new Promise((resolve, reject) => {
    request.addEventListener("success", () => resolve(request.result));
    request.addEventListener("error", () => reject(request.error));
  });

async function open() {
  const opening = indexedDB.open("longwick");
  opening.addEventListener("upgradeneeded", () => opening.result.createObjectStore("images"));
  return result(opening);
}

const database = open();

/**
 * A browser may refuse, and the image is then missed at the reload.
 * @param {(store: IDBObjectStore) => IDBRequest} act
 */
const inStore = (act) =>
  database
    .then((opened) => result(act(opened.transaction("images", "readwrite").objectStore("images"))))
    .catch(() => undefined);

/** @param {string} image */
export async function storeImage(image) {
  if (keys.has(image)) return;
  const key = `${Date.now()} ${Math.random()}`;
  await inStore((store) => store.put(image, key));
  keys.set(image, key);
}

/** @param {string[]} images */
export const keysOf = (images) => images.map((image) => keys.get(image) ?? "");

/**
 * Those that are still there.
 * @param {string[]} wanted
 */
export async function loadImages(wanted) {
  const images = [];
  for (const key of wanted) {
    const image = await inStore((store) => store.get(key));
    if (!image) continue;
    keys.set(image, key);
    images.push(`${image}`);
  }
  return images;
}

/** @param {string[]} images */
export function keepOnly(images) {
  for (const [image, key] of keys) {
    if (images.includes(image)) continue;
    keys.delete(image);
    inStore((store) => store.delete(key));
  }
}

inStore((store) => store.delete(IDBKeyRange.upperBound(`${Date.now() - KEPT_MS}`)));
