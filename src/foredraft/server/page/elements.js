// Small pieces of the page.

export function add(parent, tag, className = "", text = "") {
  const element = Object.assign(document.createElement(tag), { textContent: text });
  if (className) element.className = className;
  return parent.appendChild(element);
}

export function addCopyButton(parent, label, text) {
  const button = add(parent, "button", "", label);
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      // A page served over plain HTTP to another machine has no clipboard API.
      const box = Object.assign(add(document.body, "textarea"), { value: text() });
      box.select();
      document.execCommand("copy");
      box.remove();
      button.focus();
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 1500);
  };
}
