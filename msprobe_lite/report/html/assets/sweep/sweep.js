// The page of a sweep: the verdicts by operator, dtype and direction, and every case with its timing.

// From worst to best. `raised` means that the candidate raised an exception, and stock torch does not.
const CASE_TONES = { error: "error", raised: "error", accepted: "accepted", SKIP: "SKIP", Warning: "Warning", pass: "pass" };
const WRONG_STATUSES = ["error", "raised", "accepted"];
const FILTERS = ["operator", "dtypes", "direction", "status"];

defineTerms({
  "speed-up": "The baseline's time divided by the candidate's. Only a correct case is timed. A group has the geometric mean, and none if one of its cases is wrong.",
});

definePage(({ data }) => {
  const wrong = data.cases.filter(({ status }) => WRONG_STATUSES.includes(status)).length;
  const facts = [
    [t("Operators"), data.subject],
    [t("Cases"), t("{n}, of which {wrong} wrong", { n: data.cases.length, wrong })],
    [t("Candidate"), data.candidate],
    [t("Baseline"), data.baseline],
  ];
  return html`
    <${Headline} tone=${TONES_BY_OUTCOME[data.outcome]} title=${html`<${Message} text=${data.headline} />`}>
      <${Facts} items=${facts} />
      ${data.gaps.length > 0 && html`<${Sentences} lines=${data.gaps.map((gap) => gap.join("; "))} />`}
    <//>
    ${data.repro.length > 0 && html`<${Card} title=${t("Next step")}>
      <p>${t("Write a small script that shows the fault to the kernel's authors:")}</p>
      ${data.repro.map((text) => html`<${Command} text=${text} />`)}
    <//>`}
    <${Groups} cases=${data.cases} isTimed=${Boolean(data.baseline)} />
    <${Cases} cases=${data.cases} isTimed=${Boolean(data.baseline)} />`;
});

function Groups({ cases, isTimed }) {
  const groups = new Map();
  for (const each of cases) {
    const key = JSON.stringify([each.operator, each.dtypes]);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(each);
  }
  const worst = (members) => Math.min(...[...new Set(members.map(({ status }) => status))].map(rankOf));
  const cell = (direction) => (members) => html`<${Counts} cases=${members.filter((each) => each.direction === direction)} isTimed=${isTimed} />`;
  const columns = [
    { label: t("Operator"), cell: ([{ operator }]) => html`<b class="anywhere">${operator}</b>` },
    { label: "dtype", cell: ([{ dtypes }]) => dtypes },
    ...distinct(cases, "direction").map((direction) => ({ label: directionName(direction), cell: cell(direction) })),
  ];
  const rows = sortRows([...groups.values()], { worst: (members) => Math.min(worst(members), rankOf("SKIP")) }, "worst");
  return html`<${Card} title=${t("Overview")} id="groups"><${Table} columns=${columns} rows=${rows} label=${t("Overview")} stacked /><//>`;
}

/** Counts one group's cases by status. Each count links to its cases. */
function Counts({ cases, isTimed }) {
  if (!cases.length) return null;
  const { operator, dtypes, direction } = cases[0];
  const show = () => requestAnimationFrame(() => document.getElementById("cases").scrollIntoView());
  const link = (status) => {
    const n = cases.filter((each) => each.status === status).length;
    return n > 0 && html`<${Link} to=${{ operator, dtypes, direction, status, page: null }}><${CaseBadge} status=${status} prefix="${count(n)} " /><//>`;
  };
  const speedUps = cases.map((each) => each.speed_up).filter(Boolean);
  const hasMean = isTimed && speedUps.length > 0 && !cases.some(({ status }) => WRONG_STATUSES.includes(status));
  const mean = Math.exp(speedUps.reduce((sum, each) => sum + Math.log(each), 0) / speedUps.length);
  return html`<span class="counts" data-direction=${directionName(direction)}>
    <span onClick=${show}>${Object.keys(CASE_TONES).map(link)}</span>
    ${hasMean && html`<${Term} name="speed-up">${mean.toFixed(2)}×<//>`}
  </span>`;
}

function Cases({ cases, isTimed }) {
  const timed = (label, sort, text) => ({ label, sort, numeric: "largest first", cell: (row) => (row[sort] ? text(row[sort]) : null) });
  const milliseconds = (seconds) => (1e3 * seconds).toFixed(4);
  const timings = [
    timed(t("Baseline, ms"), "baseline", milliseconds),
    timed(t("Candidate, ms"), "candidate", milliseconds),
    { ...timed(t("Speed-up"), "speed_up", (value) => `${value.toFixed(2)}×`), term: "speed-up" },
    timed(t("GB/s"), "bandwidth", figure),
  ];
  const columns = [
    { label: t("Status"), cell: CaseBadge, sort: "status" },
    { label: t("Operator"), cell: (row) => row.operator, sort: "operator" },
    { label: "dtype", cell: (row) => row.dtypes, sort: "dtypes" },
    { label: t("Direction"), cell: (row) => directionName(row.direction), sort: "direction" },
    { label: t("Inputs"), cell: (row) => row.inputs, sort: "nbytes" },
    ...(isTimed ? timings : []),
    { label: t("Note"), cell: (row) => (row.note ? html`<span class="anywhere"><${Message} text=${row.note} /></span>` : null) },
  ];
  const keys = Object.fromEntries(columns.map(({ sort }) => [sort, (row) => row[sort] ?? 0]));
  const matching = cases
    .filter((row) => FILTERS.every((name) => !state[name] || state[name] === row[name]))
    .map((row) => ({ ...row, bandwidth: row.candidate && row.nbytes / row.candidate / 1e9 }));
  const rows = sortRows(matching, { ...keys, status: (row) => rankOf(row.status) }, state.sort ?? "status");
  const choice = (name, label, text = String) =>
    html`<${Choice} name=${name} label=${label} all=${t("all")} options=${distinct(cases, name).map((value) => [value, text(value)])} />`;
  return html`<${Card} title=${t("Cases")} id="cases">
    <div class="choices">
      ${choice("status", t("Status"), caseStatusName)}${choice("operator", t("Operator"))}
      ${choice("dtypes", "dtype")}${choice("direction", t("Direction"), directionName)}
    </div>
    <${PagedTable} columns=${columns} rows=${rows} defaultSort="status" size=${25} label=${t("Cases")} empty=${t("No case matches.")} stacked />
  <//>`;
}

function CaseBadge({ status, prefix = "" }) {
  return html`<${Badge} status=${CASE_TONES[status]}>${prefix}${caseStatusName(status)}<//>`;
}

function caseStatusName(status) {
  return status === "raised" ? t("raised") : statusName(status);
}

function directionName(direction) {
  return { forward: t("forward"), backward: t("backward") }[direction] ?? direction;
}

function rankOf(status) {
  return Object.keys(CASE_TONES).indexOf(status);
}

function distinct(cases, name) {
  return [...new Set(cases.map((each) => each[name]))];
}
