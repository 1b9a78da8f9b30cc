// What the pages of `diff`, `diagnose` and `sweep` share with each other, and with the list of runs.

const TONES_BY_OUTCOME = { wrong: "error", incomplete: "Warning", clean: "pass" };

/** Lists sentences from Python. */
function Sentences({ lines }) {
  return html`<ul class="sentences">${lines.map((line) => html`<li><${Message} text=${line} /></li>`)}</ul>`;
}

/** Chooses `state[name]` among [value, label] pairs. `all` is the label for no choice. */
function Choice({ name, label, options, all }) {
  const change = (event) => go({ [name]: event.target.value, page: null });
  return html`<label>${label}
    <select value=${state[name] ?? ""} onChange=${change}>
      ${[["", all], ...options].map(([value, text]) => html`<option value=${value}>${text}</option>`)}
    </select>
  </label>`;
}

/** A `Table` that shows the page of its rows that `state.page` names, or else the one with the row at `start`. */
function PagedTable({ rows, start = 0, size = 50, empty, ...table }) {
  const pages = Math.ceil(rows.length / size);
  const page = Math.max(1, Math.min(pages, Math.trunc(state.page) || Math.floor(start / size) + 1));
  const [first, last] = [(page - 1) * size + 1, Math.min(rows.length, page * size)];
  if (!rows.length) return html`<p class="faint" role="status">${empty}</p>`;
  return html`
    <${Table} rows=${rows.slice(first - 1, last)} ...${table} />
    ${pages > 1 && html`<div class="paging">
      <span role="status">${t("Rows {first} to {last} of {n}", { first, last, n: rows.length })}</span>
      <button disabled=${page === 1} onClick=${() => go({ page: page - 1 })}>${t("Previous page")}</button>
      <button disabled=${page === pages} onClick=${() => go({ page: page + 1 })}>${t("Next page")}</button>
    </div>`}`;
}
