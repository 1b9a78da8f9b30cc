// Lists the runs of a folder, and the pages that `diff`, `diagnose` and `sweep` have left in it.

const MAX_NAMED_OPERATORS = 3;

definePage(({ data }) => {
  const words = (state.text ?? "").toLowerCase().split(/\s+/);
  const matching = (entries) =>
    entries.filter((entry) => {
      const text = [entry.path, entry.name, entry.subject, entry.headline, entry.wrong_operators].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    });
  const tabs = [["runs", t("Runs"), data.runs.length], ["pages", t("Comparisons, diagnoses and sweeps"), data.pages.length]];
  const live = data.runs.filter((run) => run.live).length;
  const search = (event) => go({ text: event.target.value, page: null }, { replace: true });
  return html`
    <${Headline} tone="first" title=${t("{n} run|{n} runs", { n: data.runs.length }) + (live ? t(", {n} still going on", { n: live }) : "")}>
      <p><code class="anywhere">${data.folder}</code></p>
      ${data.is_cut_short && html`<p>${t("This folder has too many files to search them all. Start view in a subfolder.")}</p>`}
    <//>
    <${Tabs} tabs=${tabs} clears=${{ page: null, sort: null }} />
    <${Card}>
      <div class="choices"><label>${t("Search")}<input type="search" value=${state.text ?? ""} onInput=${search} /></label></div>
      ${currentTab(tabs) === "runs" ? html`<${Runs} runs=${matching(data.runs)} />` : html`<${SavedPages} pages=${matching(data.pages)} />`}
    <//>`;
});

function Runs({ runs }) {
  const number = (name) => (run) => (run.outcome ? count(run[name]) : "");
  const columns = [
    { label: t("Outcome"), cell: (run) => html`<${OutcomeBadge} ...${run} />`, sort: "outcome" },
    { label: t("Run"), cell: (run) => html`<${Entry} entry=${run} title=${run.name ?? startOf(run)} />`, sort: "name" },
    { label: t("Result"), cell: describeRun },
    { label: t("Calls checked"), cell: number("checked"), numeric: "largest first", sort: "checked" },
    { label: t("Steps"), cell: number("steps"), numeric: "largest first", sort: "steps" },
    { label: t("Ranks"), cell: number("ranks"), numeric: true },
    { label: t("Last written"), cell: (run) => timeOf(run.changed), numeric: "largest first", sort: "changed" },
  ];
  const keys = { ...SORT_KEYS, name: (run) => run.name ?? run.started, checked: (run) => run.checked ?? 0, steps: (run) => run.steps ?? 0 };
  const empty = state.text ? t("Nothing matches the search.") : t("There is no run here yet. A run appears as soon as it has stored its first results.");
  return html`<${PagedTable} columns=${columns} rows=${sortRows(runs, keys, state.sort ?? "-changed")} defaultSort="-changed"
    label=${t("Runs")} empty=${empty} rowKey=${(run) => run.path} stacked />`;
}

function SavedPages({ pages }) {
  const commands = { diff: "diff --values", diagnose: "diagnose", sweep: "sweep" };
  const columns = [
    { label: t("Outcome"), cell: (page) => html`<${OutcomeBadge} ...${page} />`, sort: "outcome" },
    { label: t("Page"), cell: (page) => html`<${Entry} entry=${page} title=${`${commands[page.kind]}: ${page.subject}`} />`, sort: "name" },
    { label: t("Result"), cell: (page) => html`<${Message} text=${page.headline} />` },
    { label: t("Last written"), cell: (page) => timeOf(page.changed), numeric: "largest first", sort: "changed" },
  ];
  const rows = sortRows(pages, { ...SORT_KEYS, name: (page) => page.kind + page.subject }, state.sort ?? "-changed");
  const empty = state.text ? t("Nothing matches the search.") : t("The commands diff --values, diagnose and sweep each write a page. There is none here yet.");
  return html`<${PagedTable} columns=${columns} rows=${rows} defaultSort="-changed"
    label=${t("Comparisons, diagnoses and sweeps")} empty=${empty} rowKey=${(page) => page.path} stacked />`;
}

const SORT_KEYS = { outcome: (entry) => Object.keys(TONES_BY_OUTCOME).indexOf(entry.outcome), changed: (entry) => entry.changed };

function Entry({ entry, title }) {
  return html`<div class="entry">
    <a href=${entry.link}>${title}</a> ${entry.live && html`<span class="live">${t("Live")}</span>`}
    <div class="faint">${entry.path}</div>
  </div>`;
}

function OutcomeBadge({ outcome, problem, live, is_preview }) {
  const names = { wrong: t("wrong"), incomplete: t("incomplete"), clean: t("clean") };
  if (problem) return html`<${Badge} status="Warning">${t("unreadable")}<//>`;
  if (!outcome || (is_preview && outcome !== "wrong")) return html`<${Badge} status="SKIP">${t("reading")}<//>`;
  if (live && outcome !== "wrong") return html`<${Badge} status="SKIP">${t("running")}<//>`;
  return html`<${Badge} status=${TONES_BY_OUTCOME[outcome]}>${names[outcome]}<//>`;
}

function describeRun({ problem, outcome, wrong_operators: operators, gaps, live, is_preview }) {
  if (problem) return html`<span class="anywhere"><${Message} text=${problem} /></span>`;
  if (outcome === "wrong") {
    const more = operators.length - MAX_NAMED_OPERATORS;
    return html`<span class="anywhere">${operators.slice(0, MAX_NAMED_OPERATORS).join(", ")}${more > 0 ? t(" and {n} more", { n: more }) : ""}</span>`;
  }
  if (!outcome || is_preview) return "";
  if (live) return t("No wrong operator so far");
  return gaps ? t("The check has {n} gap|The check has {n} gaps", { n: gaps }) : t("No wrong operator");
}

/** Formats the time in a store's name, which is that of the checking host. */
function startOf({ started }) {
  return started.replace(/^(\d{4})(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)$/, "$1-$2-$3 $4:$5:$6");
}

function timeOf(seconds) {
  return new Date(1000 * seconds).toLocaleString(document.documentElement.lang, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
}
