// One call: where it ran, its arguments, and the figures of its outputs.

function CallView() {
  const { value: call, error, isStale } = useAnswer(() => findCall(state.call), state.call);
  const back = html`<p class="back"><${Link} to=${CLOSE}>${t("Back to the table")}<//></p>`;
  if (isStale) return html`${back}<p role="status">${t("Loading…")}</p>`;
  if (!call) return html`${back}<p class="notice Warning" role="alert">${error?.message ?? t("This page has no such call.")}</p>`;
  return html`
    ${back}
    <${Card} id="call" title=${html`<${Badge} status=${call.status} /> ${call.name}`}>
      ${call.message && html`<p><${Message} text=${call.message} /></p>`}
      ${call.rerun && html`<${Sentence} text=${call.rerun} />`}
      <${CallFigures} call=${call} />
      ${call.repro && html`<p>${t("Write a script that shows this call with torch alone:")}</p><${Command} text=${call.repro} />`}
      ${call.status !== "pass" && html`<p><${Link} to=${openingFinding(call)}>${t("Open the finding that this call belongs to.")}<//></p>`}
    <//>
    ${call.outputs.filter(({ plot }) => plot).map((output) => html`<${Plots} output=${output} />`)}
  `;
}

function CallFigures({ call }) {
  const { device, outputs } = call;
  const facts = [
    [t("Operator"), html`<code>${call.op}</code>`],
    [t("Module"), html`<code>${moduleName(call.module)}</code>`],
    [t("Called inside"), call.within],
    [t("Phase"), phaseName(call.phase)],
    [t("Rank"), processName(call.role, call.rank)],
    [t("Step"), count(call.step)],
    [t("Device"), device && `${device.type} ${device.chip}`],
    [t("Numeric modes"), device && Object.values(device.modes).join("; ")],
    [t("Source"), call.source && html`<code>${call.source}</code>`],
  ];
  const argumentColumns = [
    { label: t("Argument"), cell: ([name]) => html`<code>${name}</code>` },
    { label: t("Value, or dtype and shape"), cell: ([, text]) => html`<code>${text}</code>` },
  ];
  const outputColumns = [
    { label: t("Output"), cell: ({ label }) => html`<${Message} text=${label || "–"} />`, has: () => true },
    { label: t("Verdict"), cell: ({ status }) => html`<${Badge} status=${status} />`, has: () => true },
    { label: t("dtype and shape"), cell: (each) => html`<code>${tensorType(each)}</code>`, has: ({ dtype }) => dtype },
    { label: t("Rule"), term: "rule", cell: ({ rule }) => html`<${RuleName} rule=${rule} />`, has: ({ rule }) => rule },
    { label: t("Wrong elements"), numeric: true, cell: ({ outside }) => count(outside ?? 0), has: ({ outside }) => outside },
    { label: t("Largest error"), numeric: true, cell: (each) => figure(each.max_error), has: (each) => each.max_error !== null },
    { label: t("Bound used"), term: "bound", numeric: true, cell: (each) => boundUsed(each.bound_used), has: (each) => each.bound_used !== null },
  ].filter(({ has }) => outputs.some(has));
  const otherMessages = outputs.filter(({ message }) => message && !call.message.includes(message));
  const [standard, hasPassed, figures] = outputs[0]?.standard ?? [];
  return html`
    <${Facts} items=${facts} />
    ${call.arguments && html`<div class="arguments"><${Table} label=${t("Arguments")} rows=${call.arguments} columns=${argumentColumns} /></div>`}
    ${outputs.some(({ dtype }) => dtype) && html`<${Table} label=${t("Outputs")} stacked rows=${outputs} columns=${outputColumns} />`}
    ${call.more_outputs && html`<p class="faint">${t("{n} more outputs are in the details CSV.", { n: call.more_outputs })}</p>`}
    ${otherMessages.map(({ label, message }) => html`<p><${Message} text=${label} />: <${Message} text=${message} /></p>`)}
    ${standard && html`<details>
      <summary>${t("By mindstudio-probe's standard “{name}”: {verdict}", { name: standard, verdict: statusName(hasPassed ? "pass" : "error") })}</summary>
      <${Facts} items=${Object.entries(figures).map(([name, value]) => [name, figure(value)])} />
    </details>`}
    ${call.plots_left_out && html`<p class="faint">${t("This file has plots only for an operator's first calls and its worst one. msprobe-lite view has them all.")}</p>`}
  `;
}

function tensorType({ dtype, shape }) {
  return dtype && `${dtype} [${shape.join(", ")}]`;
}

function boundUsed(share) {
  if (share === null) return "";
  return Number(share) >= 1e30 ? "inf" : share > 1 ? `${figure(share, 2)}×` : share > 0 && share < 1e-3 ? "<0.1%" : percent(share);
}

function RuleName({ rule }) {
  return explanations.has(`rule ${rule}`) ? html`<${Term} name=${`rule ${rule}`}>${rule}<//>` : rule;
}
