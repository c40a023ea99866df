// The images that wait to be sent with the next message, as data URLs.

import { find, make, onButtons, show } from "./elements.js";
import { storeImage } from "./image_store.js";

/** @type {string[]} */
let attached = [];

export const attachedImages = () => attached;

/** @param {string[]} images */
export function setImages(images) {
  attached = images;
  const shown = images.flatMap((src, at) => [
    make("img", { src, alt: `Image ${at + 1}` }),
    make("button", { type: "button", value: at, "aria-label": `Remove image ${at + 1}` }, "×"),
  ]);
  show(find("attached"), ...shown);
}

/** @param {FileList | null | undefined} files */
async function attach(files) {
  for (const file of [...(files ?? [])]) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => reader.addEventListener("loadend", resolve));
    if (file.type.startsWith("image/") && reader.result) {
      await storeImage(`${reader.result}`);
      setImages([...attached, `${reader.result}`]);
    } else {
      show(find("chat-error"), `${file.name} cannot be read as an image.`);
    }
  }
}

find("attach").addEventListener("click", () => find("image-files").click());
find("image-files").addEventListener("change", () => {
  attach(find("image-files").files);
  // Or the same file could not be chosen twice.
  find("image-files").value = "";
});
find("question").addEventListener("paste", ({ clipboardData }) => {
  // Office programs copy a picture of their text along with it.
  if (!clipboardData?.types.includes("text/plain")) attach(clipboardData?.files);
});
onButtons(find("attached"), ({ value }) => {
  setImages(attached.toSpliced(Number(value), 1));
  find("question").focus();
});
