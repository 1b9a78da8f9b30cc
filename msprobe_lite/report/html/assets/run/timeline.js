// The timeline: the loss and the gradient norm of each step, the steps with findings, and the checked calls.

const MAX_STRIPS = 12;
const TRACE_TONES = ["first", "second", "accepted", "pass"];

function TimelineView({ data, scope }) {
  const { first_step, last_step, width, number } = data.columns;
  const traced = data.traces.flatMap((trace) => [trace.loss, trace.gradient_norm]).flatMap(({ steps }) => steps);
  const range = selectedSteps() ?? [Math.min(first_step, ...traced), Math.max(last_step, ...traced)];
  const findings = findingsIn(data, scope);
  const errors = data.findings.filter(({ status }) => status === "error").map((each) => each.first_step);
  const marks = errors.length ? [{ x: Math.min(...errors), tone: "Warning", label: t("the run's first error, in step {step}", { step: Math.min(...errors) }) }] : [];
  const shared = { range, xLabel: t("step"), onRange: ([first, last]) => go({ steps: `${first}-${last}`, page: null }) };
  const curves = [["loss", t("Loss"), marks], ["gradient_norm", t("Gradient norm"), []], ["learning_rate", t("Learning rate"), []]]
    .map(([key, label, marks]) => ({ ...curveSeries(data.traces, key), label, marks }))
    .filter(({ series }) => series.length);
  const columns = Array.from({ length: number }, (_, at) => at);
  const checked = { label: t("checked calls"), kind: "bars", tone: "pass", values: columns.map((at) => scope.node.cells.get(at)?.calls ?? null) };
  const curve = (each) => html`<${Chart} key=${each.label} ...${shared} ...${each} log=${state.scale === "log"} height=${170} />`;
  return html`<${Card} id="timeline">
    <div class="filters">
      <${StepsFilter} />
      <button disabled=${!state.steps} onClick=${() => go({ steps: null, page: null })}>${t("Whole run")}</button>
      <button aria-pressed=${state.scale === "log"} onClick=${() => go({ scale: state.scale === "log" ? null : "log" })}>${t("Log scale")}</button>
      <${Link} to=${{ tab: "calls" }}>${t("List the calls of these steps")}<//>
    </div>
    <p class="faint">
      ${curves.length ? t("Drag across a chart to select steps. The curves are those of the whole model.") : t("This run has recorded no loss and no gradients.")}
      ${data.traces.some(({ loss }) => loss.is_thinned) && ` ${t("For each stretch of steps, a curve has its lowest and its highest value.")}`}
      ${data.traces.some((trace) => trace.is_damaged) && ` ${t("A part of the recorded curves cannot be read.")}`}
    </p>
    ${curves.slice(0, 2).map(curve)}
    ${findings.length > 0 && html`<figure class="strips">
      <figcaption>${t("Steps with findings")}</figcaption>
      ${findings.slice(0, MAX_STRIPS).map((each) => html`<${FindingStrip} data=${data} finding=${each} scope=${scope} range=${range} />`)}
      ${findings.length > MAX_STRIPS && html`<p class="faint">${t("and {n} more", { n: findings.length - MAX_STRIPS })}</p>`}
    </figure>`}
    ${!isReading(data) && html`<${Chart} ...${shared} height=${140} series=${[checked]}
      x=${columns.map((at) => first_step + at * width + Math.floor((width - 1) / 2))}
      label=${t("Checked calls in each step|Checked calls in each {n} steps", { n: width })} />`}
    ${curves.slice(2).map(curve)}
  <//>`;
}

/** Returns the `x` and the `series` of a chart with one line for each process that has this curve. */
function curveSeries(traces, key) {
  const x = [...new Set(traces.flatMap((trace) => trace[key].steps))].sort((a, b) => a - b);
  const series = traces.map(({ role, rank, [key]: { steps, values } }, at) => {
    const byStep = new Map(steps.map((step, position) => [step, values[position]]));
    const label = t("Rank {rank}", { rank: processName(role, rank) });
    return steps.length && { label, tone: TRACE_TONES[at], values: x.map((step) => byStep.get(step) ?? null) };
  });
  return { x, series: series.filter(Boolean) };
}

function FindingStrip({ data, finding, scope, range }) {
  const bits = finding.modules.reduce((all, [role, path, own]) => (scope.has(role, path) ? all | BigInt(`0x${own}`) : all), 0n);
  const cells = [...bits.toString(2)].reverse().flatMap((bit, column) => (bit === "1" ? [[column, finding.status]] : []));
  return html`<div>
    <${Link} to=${openingFinding(finding)}>${finding.operator}<//> <span class="faint">${statusName(finding.status)}</span>
    <${Strip} columns=${data.columns} cells=${cells} range=${withMargin(range)} label=${t("Steps with findings")} />
  </div>`;
}

/** Draws [column, tone] cells along the steps of `range`. */
function Strip({ columns: { first_step, last_step, width }, cells, range: [from, to] = [first_step - 0.5, last_step + 0.5], label }) {
  const paths = {};
  const position = (step) => Math.max(-1, Math.min(2, (step - 0.5 - from) / (to - from))) * 1000;
  for (const [column, tone] of cells) {
    const start = first_step + column * width;
    paths[tone] = `${paths[tone] ?? ""}M${position(start)} 0H${position(Math.min(start + width, last_step + 1))}v1H${position(start)}z`;
  }
  return html`<svg class="strip" viewBox="0 0 1000 1" preserveAspectRatio="none" role="img" aria-label=${label}>
    ${Object.entries(paths).map(([tone, path]) => html`<path class=${tone} d=${path} />`)}
  </svg>`;
}
