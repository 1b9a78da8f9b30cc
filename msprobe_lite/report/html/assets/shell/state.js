// Keeps all that the reader has chosen in the URL's fragment, so that links, Back and reload work.

/** The fragment's values, as strings. A key that is not in the URL is undefined. */
let state = {};
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function readUrl() {
  state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  redraw();
}

/** Returns the link to the present state with some changes. null, undefined and "" remove a key. */
function href(changes) {
  const entries = Object.entries({ ...state, ...changes }).filter(([, value]) => (value ?? "") !== "");
  return `#${new URLSearchParams(entries)}`;
}

/** Changes the state. With `replace`, Back does not return to the state before. */
function go(changes, { replace = false } = {}) {
  const target = href(changes);
  if (target !== href({})) history[replace ? "replaceState" : "pushState"](null, "", target);
  readUrl();
  // The control that was used is gone, so the keyboard continues at the start of what has replaced it.
  if (!replace && document.activeElement === document.body) {
    const start = document.querySelector("[data-start]") ?? document.querySelector("main");
    start.focus({ preventScroll: true });
    const { top } = start.getBoundingClientRect();
    if (top < 0 || top > innerHeight / 2) start.scrollIntoView();
  }
}

function Link({ to, children, ...attributes }) {
  const follow = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(to);
  };
  return html`<a href=${href(to)} onClick=${follow} ...${attributes}>${children}</a>`;
}

/** Returns the first of these that is one of `choices`: the URL's value, the reader's last choice, the fallback. */
function preference(key, choices, fallback) {
  let remembered;
  try {
    remembered = localStorage.getItem(`msprobe_lite.${key}`);
  } catch {} // a sandboxed frame has no storage
  return [state[key], remembered].find((each) => choices.includes(each)) ?? fallback;
}

function prefer(key, value) {
  try {
    localStorage.setItem(`msprobe_lite.${key}`, value);
  } catch {}
  go({ [key]: value }, { replace: true });
}

function theme() {
  return preference("theme", ["light", "dark"], prefersDark.matches ? "dark" : "light");
}

function language() {
  return preference("lang", ["en", "zh"], navigator.language.startsWith("zh") ? "zh" : "en");
}
