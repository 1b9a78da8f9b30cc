// One finding: how large its error is, what to do about it, its worst call, and where its calls are.

const FIRST_SITES = 8;
const NO_CALL_FILTERS = { status: null, operator: null, rank: null, phase: null, dtype: null, steps: null, q: null, page: null };

function listingCalls({ status, operator }) {
  return { ...NO_CALL_FILTERS, ...selecting({}), tab: "calls", status, operator };
}

function FindingView({ data, finding }) {
  const { status, operator, worst, sites } = finding;
  const steps = stepsFor(finding);
  const facts = [
    [t("Largest error"), severityOf(worst) && html`<${Severity} call=${worst} />`],
    [t("Kind"), html`<${Term} name=${worst.kind}>${kindName(worst.kind)}<//>`],
    [t("Calls"), html`<${Link} to=${listingCalls(finding)}>${howOften(finding)}<//>`],
    ["dtype", finding.dtypes.join(", ")],
    [t("Ranks"), finding.ranks],
    [t("Steps"), finding.steps],
  ];
  const table = (rows) => html`<${Table} label=${t("Where it occurs")} stacked rows=${rows} columns=${[
    { label: t("Module"), cell: ({ module }) => html`<code>${moduleName(module)}</code>` },
    { label: t("Source"), cell: ({ source }) => source && html`<code title=${source}>${source.split("/").slice(-2).join("/")}</code>` },
    { label: t("Phase"), cell: ({ phase }) => phaseName(phase) },
    { label: t("Ranks"), numeric: true, cell: (site) => site.ranks },
    { label: t("Steps"), numeric: true, cell: (site) => html`<span class="wraps">${site.steps}</span>` },
    { label: t("Calls"), numeric: true, cell: (site) => count(site.calls) },
  ]} />`;
  return html`
    <p class="back"><${Link} to=${CLOSE}>${t("All findings")}<//></p>
    <${Card} title=${html`<${Badge} status=${status} /> ${operator}`}>
      <p><${Message} text=${worst.message} /></p>
      ${finding.hints.map((hint) => html`<${Sentence} text=${hint} />`)}
      <${Facts} items=${facts} />
    <//>
    ${worst.outputs[0]?.plot && html`<${Plots} output=${worst.outputs[0]} />`}
    ${steps.length > 0 && html`<${Card} title=${t("What to do next")}><${Steps} steps=${steps} /><//>`}
    <${Card} title=${t("Where it occurs")}>
      ${table(sites.slice(0, FIRST_SITES))}
      ${sites.length > FIRST_SITES && html`<details>
        <summary>${t("Show {n} more", { n: sites.length - FIRST_SITES })}</summary>
        ${table(sites.slice(FIRST_SITES))}
        ${finding.more_sites > 0 && html`<p>${t("and {n} more", { n: finding.more_sites })}</p>`}
      </details>`}
    <//>
    <${Card} title=${t("The worst call: {name}", { name: worst.name })}><${CallFigures} call=${worst} /><//>
  `;
}
