// Ask before doing what cannot be undone.

import { fill } from "./dom.js";

export function confirmed(question, consequence, verb) {
  const dialog = document.getElementById("confirm-dialog");
  fill(dialog.querySelector("h2"), question);
  fill(dialog.querySelector("p"), consequence);
  fill(dialog.querySelector(".danger"), verb);
  dialog.returnValue = "no";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
