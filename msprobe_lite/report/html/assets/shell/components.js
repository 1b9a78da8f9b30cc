// The parts that pages are made of. A tone is a CSS class that sets a color, such as "error" or "pass".

function Headline({ tone, title, children }) {
  return html`<div class="headline ${tone}"><h1>${title}</h1>${children}</div>`;
}

/** Lists [label, value] pairs, without those that have no value. */
function Facts({ items }) {
  const shown = items.filter(([, value]) => value || value === 0);
  return html`<dl class="facts">${shown.map(([label, value]) => html`<div><dt>${label}</dt><dd>${value}</dd></div>`)}</dl>`;
}

function currentTab(tabs) {
  return (tabs.find(([key]) => key === state.tab) ?? tabs[0])[0];
}

/** Links to each [key, label, count] by `state.tab`. `clears` has the changes that go with any change of the tab. */
function Tabs({ tabs, clears = {} }) {
  const link = ([key, label, number], at) => html`
    <${Link} to=${{ ...clears, tab: at ? key : null }} aria-current=${key === currentTab(tabs) ? "page" : null}>
      ${label}${number ? html` <span class="faint">${count(number)}</span>` : ""}
    <//>`;
  return html`<nav class="tabs" aria-label=${t("Views")}>${tabs.map(link)}</nav>`;
}

function Card({ title, children, ...attributes }) {
  return html`<section class="card" ...${attributes}>${title && html`<h2>${title}</h2>`}${children}</section>`;
}

function statusName(status) {
  const names = { error: t("error"), accepted: t("accepted"), Warning: t("Warning"), SKIP: t("SKIP"), pass: t("pass") };
  return names[status] ?? status;
}

function Badge({ status, children }) {
  return html`<span class="badge ${status}">${children ?? statusName(status)}</span>`;
}

/** Shows a sentence from Python. What it has between backticks is code. */
function Message({ text }) {
  const parts = translateMessage(text).split(/`([^`]+)`/);
  return html`<span class="message">${parts.map((part, at) => (at % 2 ? html`<code>${part}</code>` : part))}</span>`;
}

function Command({ text }) {
  const [outcome, setOutcome] = useState("");
  const code = useRef();
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(text);
      setOutcome(t("Copied"));
    } catch {
      // A page that comes over plain HTTP has no `navigator.clipboard`.
      getSelection().selectAllChildren(code.current);
      setOutcome(document.execCommand("copy") ? t("Copied") : t("Press Ctrl+C"));
    }
    setTimeout(() => setOutcome(""), 2000);
  };
  return html`<div class="command">
    <code ref=${code}>${text}</code><button onClick=${copy} aria-live="polite">${outcome || t("Copy")}</button>
  </div>`;
}

function Legend({ items }) {
  return html`<ul class="legend">${items.map(([tone, label]) => html`<li><i class=${tone}></i>${label}</li>`)}</ul>`;
}

/**
 * A column is {label, cell: row => content, numeric, sort, term}. One with a `sort` key sets `state.sort` to it, or to
 * "-key" for descending order. On a phone, a `stacked` table shows each row as a block.
 */
function Table({ columns, rows, label, stacked, defaultSort, rowKey }) {
  const sorted = state.sort ?? defaultSort;
  const heading = ({ label, numeric, sort, term }) => {
    const order = sort && (sorted === sort ? "ascending" : sorted === `-${sort}` ? "descending" : null);
    const next = order === "ascending" || (!order && numeric === "largest first") ? `-${sort}` : sort;
    return html`<th scope="col" class=${numeric ? "n" : null} aria-sort=${order}>
      ${sort
        ? html`<button class="sort" onClick=${() => go({ sort: next, page: null })}>${label}</button>
            ${term && html`<${Term} name=${term} label=${label} />`}`
        : term ? html`<${Term} name=${term}>${label}<//>` : label}
    </th>`;
  };
  const line = (row) => html`<tr key=${rowKey?.(row)}>
    ${columns.map(({ label, numeric, cell }) => html`<td class=${numeric ? "n" : null} data-label=${label}>${cell(row)}</td>`)}
  </tr>`;
  return html`<div class="scroll" role="group" aria-label=${label} tabindex="0">
    <table class=${stacked ? "stacked" : null}>
      <thead><tr>${columns.map(heading)}</tr></thead>
      <tbody>${rows.map(line)}</tbody>
    </table>
  </div>`;
}

/** Returns the rows in the order of `sort`. `keys` has a function for each key, which gives a row's value. */
function sortRows(rows, keys, sort = state.sort ?? "") {
  const name = sort.replace(/^-/, "");
  if (!Object.hasOwn(keys, name)) return rows;
  const sign = name === sort ? 1 : -1;
  const compare = ([a], [b]) => sign * (a < b ? -1 : a > b ? 1 : 0);
  return rows.map((row) => [keys[name](row), row]).sort(compare).map(([, row]) => row);
}
