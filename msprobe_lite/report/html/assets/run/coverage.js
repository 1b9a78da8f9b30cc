// The coverage: when each module was checked, and what was left out.

const SHADES = [[100, "many"], [10, "some"], [1, "few"]];
const MAX_MAP_ROWS = 200;

function CoverageView({ data, scope }) {
  if (isReading(data)) return html`<${Card}><p>${t("The coverage is shown when the run has been read.")}</p><//>`;
  const skipped = data.findings.filter(({ status, modules }) => status === "SKIP" && modules.some(([role, path]) => scope.has(role, path)));
  const accepted = data.gaps.filter((gap) => gap.accepted);
  return html`
    <${Card} title=${t("When each module was checked")} id="coverage-map">
      ${data.modules.length ? html`<${CoverageMap} data=${data} node=${scope.node} />` : html`<p>${t("No call was checked.")}</p>`}
    <//>
    ${skipped.length > 0 && html`<${Card} title=${t("Skipped calls")} id="skipped">
      <${Table} label=${t("Skipped calls")} stacked rows=${skipped} columns=${[
        { label: t("Operator"), cell: (each) => html`<${Link} to=${listingCalls(each)}>${each.operator}<//>` },
        { label: t("Calls"), numeric: true, cell: (each) => count(each.calls) },
        { label: t("Reason"), cell: (each) => html`<${Message} text=${each.worst.message} />` },
      ]} />
    <//>`}
    <${Card} title=${t("What the whole run has left out")} id="left-out">
      ${data.coverage_lines.map((text) => html`<${Sentence} text=${text} />`)}
      ${accepted.map((gap) => html`<p><${Badge} status="accepted">${t("accepted gap")}<//> <${Message} text=${gap.description} /></p>`)}
      ${data.unchecked.length
        ? html`<dl class="counts">${data.unchecked.map(([number, text]) => html`<dt class="n">${number}</dt><dd><${Message} text=${text} /></dd>`)}</dl>`
        : html`<p>${t("Every call that was seen was checked.")}</p>`}
      <ul class="legend">
        <li>${t("Terms:")}</li>
        ${[["call site", t("call site")], ["signature", t("signature")], ["window", t("window")], ["sampled", t("sampled")], ["invariant", t("invariant")]]
          .map(([name, label]) => html`<li><${Term} name=${name}>${label}<//></li>`)}
      </ul>
    <//>
  `;
}

/** Returns the modules below a node, level by level while they are few. A module's own calls get a row too. */
function mapRows(node) {
  const split = (each) => {
    if (!each.children.size) return [each];
    const own = { ...emptyNode(each, "", each.role, each.module), isOwn: true };
    if (each.own) addFigures(own, each.own);
    return [...(each.own ? [own] : []), ...sortedChildren(each)];
  };
  let rows = split(node);
  for (let next; (next = rows.flatMap(split)).length <= 64 && rows.some(({ children }) => children.size); ) rows = next;
  return rows;
}

function CoverageMap({ data, node }) {
  const { first_step, last_step, width } = data.columns;
  const keys = { longest: (row) => row.longestUnchecked, checked: checkedCalls, last: (row) => row.lastStep ?? -1 };
  const rows = sortRows(mapRows(node), keys);
  const toneOf = ({ calls, worst }) => (STATUSES[worst] === "pass" ? SHADES.find(([least]) => calls >= least)[1] : STATUSES[worst]);
  const strip = (row) => html`<${Strip} columns=${data.columns} label=${t("Checks of {name} by step", { name: nodeName(row) })}
    cells=${[...row.cells].map(([column, cell]) => [column, toneOf(cell)])} />`;
  const name = (row) => row.isOwn
    ? html`<code>${nodeName(row)}</code> <span class="faint">${t("own calls")}</span>`
    : html`<${Link} to=${selecting(row)}><code>${nodeName(row)}</code><//>`;
  const sites = (row) => html`<span class=${row.checkedSites < row.sites ? "Warning toned" : null}>
    ${row.sites ? t("{checked} of {all}", { checked: row.checkedSites, all: row.sites }) : "–"}</span>`;
  const columns = [
    { label: t("Module"), cell: name },
    { label: t("Steps {first} to {last}", { first: first_step, last: last_step }), cell: strip },
    node.sites > 0 && { label: t("Call sites"), term: "first step's call sites", numeric: true, cell: sites },
    { label: t("Calls"), sort: "checked", numeric: "largest first", cell: (row) => count(checkedCalls(row)) },
    { label: t("Last step"), sort: "last", numeric: true, cell: ({ lastStep }) => (lastStep === null ? t("never") : count(lastStep)) },
    { label: t("Longest pause"), sort: "longest", term: "longest pause", numeric: "largest first", cell: (row) => t("{n} step|{n} steps", { n: row.longestUnchecked }) },
  ];
  const legend = [
    ["unchecked", t("not checked")],
    ...SHADES.toReversed().map(([least, shade]) => [shade, t("{n} or more calls", { n: least })]),
    ...STATUSES.slice(0, 3).map((status) => [status, statusName(status)]),
  ];
  return html`
    <${Legend} items=${legend} />
    <${Table} label=${t("When each module was checked")} stacked rows=${rows.slice(0, MAX_MAP_ROWS)} columns=${columns.filter(Boolean)} />
    <p class="faint">
      ${t("A cell is {n} step.|A cell is {n} steps.", { n: width })}
      ${rows.length > MAX_MAP_ROWS && ` ${t("{n} more modules are not listed. Sort the table, or select a module.", { n: rows.length - MAX_MAP_ROWS })}`}
    </p>
  `;
}
