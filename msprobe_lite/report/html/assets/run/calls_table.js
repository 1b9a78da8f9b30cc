// The table of calls, with its filters.

const PAGE_SIZE = 50;
const PHASES = ["forward", "backward", "recompute", "optimizer"];

function wholeNumber(text) {
  return /^\d{1,15}$/.test(text ?? "") ? Number(text) : undefined;
}

/** Returns the [first, last] that `state.steps` selects, as in "7" or "10-20", or undefined if it selects none. */
function selectedSteps() {
  const [, first, last = first] = /^\s*(\d{1,15})\s*(?:-\s*(\d{1,15})\s*)?$/.exec(state.steps?.normalize("NFKC") ?? "") ?? [];
  return first && [Number(first), Number(last)].sort((a, b) => a - b);
}

function callsQuery() {
  const { status, operator, module, role, phase, dtype } = state;
  const [first_step, last_step] = selectedSteps() ?? [];
  const key = state.sort?.replace(/^-/, "");
  const order = Object.hasOwn(CALL_SORT_KEYS, key) ? { sort: key, descending: key !== state.sort } : { sort: "status" };
  const page = { offset: ((wholeNumber(state.page) || 1) - 1) * PAGE_SIZE, limit: PAGE_SIZE };
  return { status, operator, module, role, phase, dtype, rank: wholeNumber(state.rank), first_step, last_step, text: state.q, ...order, ...page };
}

function CallsView({ data }) {
  const query = callsQuery();
  // The answer is kept while a call is open, so that Back finds the table as it was.
  const { value, error, isStale } = useAnswer(() => queryCalls(query), JSON.stringify(query));
  if (state.call) return html`<${CallView} />`;
  const { total = 0, rows = [] } = value ?? {};
  const [page, lastPage] = [query.offset / PAGE_SIZE + 1, Math.ceil(total / PAGE_SIZE)];
  const isFiltered = Object.keys(NO_CALL_FILTERS).some((key) => key !== "page" && state[key]);
  const turnTo = (number) => () => go({ page: number > 1 ? number : null });
  const found = !value ? (error ? "" : t("Loading…"))
    : rows.length ? t("{first} to {last} of {total}", { first: query.offset + 1, last: query.offset + rows.length, total })
    : total ? t("This page is beyond the last call.") : t("No call matches.");
  return html`<${Card} id="calls-table" aria-busy=${isStale}>
    <${CallFilters} data=${data} />
    ${data.listed_calls < data.calls && html`<div class="notice Warning">
      ${t("This file lists {listed} of the run's {all} calls: the earliest of each status. To search them all, run:", { listed: data.listed_calls, all: data.calls })}
      <${Command} text=${data.view_command} />
    </div>`}
    ${error && html`<p class="notice error" role="alert">${error.message}</p>`}
    <div class="pager">
      <span id="found" role="status">${found}</span>
      ${isFiltered && html`<button onClick=${() => go(NO_CALL_FILTERS)}>${t("Clear filters")}</button>`}
      <button disabled=${page <= 1} onClick=${turnTo(Math.min(page - 1, lastPage))}>${t("Previous")}</button>
      <button disabled=${page >= lastPage} onClick=${turnTo(page + 1)}>${t("Next")}</button>
    </div>
    ${rows.length > 0 && html`<${Table} label=${t("Calls")} stacked defaultSort="status" rows=${rows} rowKey=${({ id }) => id} columns=${callColumns()} />`}
  <//>`;
}

function callColumns() {
  const nameAndMessage = ({ id, name, message }) => html`
    <${Link} to=${{ call: id }}>${name}<//>
    ${message && html`<p class="summary"><${Message} text=${message} /></p>`}`;
  return [
    { label: t("Verdict"), sort: "status", term: "verdict", cell: ({ status }) => html`<${Badge} status=${status} />` },
    { label: t("Call"), sort: "name", cell: nameAndMessage },
    { label: t("Module"), sort: "module", cell: ({ module }) => module && html`<code>${module.split(/(?<=\.)/).map((part) => html`${part}<wbr />`)}</code>` },
    { label: t("Phase"), sort: "phase", cell: ({ phase }) => phaseName(phase) },
    { label: "dtype", sort: "dtype", cell: ({ dtype }) => dtype && html`<code>${dtype}</code>` },
    { label: t("Rank"), sort: "rank", numeric: true, cell: ({ role, rank }) => processName(role, rank) },
    { label: t("Step"), sort: "step", numeric: true, cell: ({ step }) => count(step) },
    { label: t("Bound used"), sort: "bound_used", term: "bound", numeric: "largest first", cell: (call) => boundUsed(call.bound_used) },
  ];
}

function CallFilters({ data }) {
  const ranks = [...new Set(data.processes.map(([, rank]) => rank))].sort((a, b) => a - b).map(String);
  return html`<div class="filters" role="search">
    <${TextFilter} name="q" label=${t("Search")} placeholder=${t("name, file or message")} />
    <${ChoiceFilter} name="status" label=${t("Verdict")} choices=${STATUSES} nameOf=${statusName} />
    <${ChoiceFilter} name="operator" label=${t("Operator")} choices=${data.operators} />
    <${ChoiceFilter} name="phase" label=${t("Phase")} choices=${PHASES} nameOf=${phaseName} />
    <${ChoiceFilter} name="dtype" label="dtype" choices=${data.dtypes} />
    <${ChoiceFilter} name="rank" label=${t("Rank")} choices=${ranks} />
    <${StepsFilter} />
  </div>`;
}

function ChoiceFilter({ name, label, choices, nameOf = (choice) => choice }) {
  const chosen = state[name] ?? "";
  return html`<div class="filter ${name}">
    <label for=${`filter-${name}`}>${label}</label>
    <select id=${`filter-${name}`} value=${chosen} onChange=${(event) => go({ [name]: event.target.value, page: null })}>
      <option value="">${t("any")}</option>
      ${[...new Set([...choices, chosen])].filter(Boolean).map((choice) => html`<option value=${choice}>${nameOf(choice)}</option>`)}
    </select>
  </div>`;
}

/** Typing makes one entry in the browser's history, and not one for each letter. */
function TextFilter({ name, label, placeholder, problem }) {
  const lastTyped = useRef();
  const type = (event) => {
    go({ [name]: event.target.value, page: null }, { replace: lastTyped.current === location.hash });
    lastTyped.current = location.hash;
  };
  return html`<div class="filter ${name}">
    <label for=${`filter-${name}`}>${label}</label>
    <input id=${`filter-${name}`} type="search" autocomplete="off" spellcheck=${false} value=${state[name] ?? ""}
      placeholder=${placeholder} aria-invalid=${Boolean(problem)} onInput=${type} />
    ${problem && html`<span class="error toned" role="alert">${problem}</span>`}
  </div>`;
}

function StepsFilter() {
  const problem = state.steps && !selectedSteps() && t("Write 7 or 10-20.");
  return html`<${TextFilter} name="steps" label=${t("Steps")} placeholder=${t("7 or 10-20")} problem=${problem} />`;
}
