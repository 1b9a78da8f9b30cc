// The first screen: each finding in a line, the gaps, and what to do next.

const FIRST_GAPS = 4;

function findingKey({ status, operator }) {
  return `${status}:${operator}`;
}

function openingFinding(finding) {
  return { ...CLOSE, tab: null, finding: findingKey(finding) };
}

/** Returns the findings in the selected module. Calls that were skipped belong to the coverage. */
function findingsIn(data, scope) {
  return data.findings.filter(({ status, modules }) => status !== "SKIP" && modules.some(([role, path]) => scope.has(role, path)));
}

function OverviewView({ data, scope }) {
  const opened = data.findings.find((each) => findingKey(each) === state.finding);
  if (opened) return html`<${FindingView} data=${data} finding=${opened} />`;
  const findings = findingsIn(data, scope);
  const gaps = data.gaps.filter(({ accepted }) => !accepted);
  const list = html`<${Card} title=${t("Findings")} id="findings">
    ${findings.length > 0
      ? html`<ul class="findings">${findings.map((each) => html`<${FindingLine} key=${findingKey(each)} finding=${each} scope=${scope} />`)}</ul>`
      : html`<p>${isReading(data) || checkedCalls(scope.node) ? t("No checked call has an error or a Warning.") : t("No call was checked.")}</p>`}
    ${data.more_findings > 0 && html`<p>${t("{n} less severe findings are not listed. The table of calls has their calls.", { n: data.more_findings })}</p>`}
  <//>`;
  const worst = findings.find(({ status }) => status === "error");
  const hasErrors = data.outcome === "wrong";
  const next = html`<${NextSteps} data=${data} finding=${worst} />`;
  // Below a long list, the next steps would not be on the first screen.
  const isLong = hasErrors && findings.length + gaps.length > 4;
  return html`
    ${state.finding && html`<p class="notice Warning">${t("This run has no finding {name}.", { name: state.finding })}</p>`}
    ${isLong && next}
    ${hasErrors && list}
    ${gaps.length > 0 && html`<${Gaps} data=${data} gaps=${gaps} />`}
    ${!hasErrors && list}
    ${data.misuses.length + data.notes.length > 0 && html`<${Card} title=${t("Notes")}>
      ${data.misuses.map((text) => html`<p><${Badge} status="Warning">${t("suspicious argument")}<//> <${Message} text=${text} /></p>`)}
      ${data.notes.map((text) => html`<${Sentence} text=${text} />`)}
    <//>`}
    ${!isLong && next}
    ${worst?.worst.outputs[0]?.plot && html`<${Plots} output=${worst.worst.outputs[0]} of=${worst.operator} />`}
  `;
}

function FindingLine({ finding, scope }) {
  const { status, operator, worst, modules } = finding;
  const paths = [...new Set(modules.filter(([role, path]) => scope.has(role, path)).map(([, path]) => path))];
  return html`<li>
    <${Badge} status=${status} />
    <div class="what">
      <${Link} to=${openingFinding(finding)}>${operator}<//>
      <span class="faint">
        ${howOften(finding)}
        ${" · "}${t("from step {step}", { step: finding.first_step })}
        ${paths[0] !== null && ` · ${paths[0] ? t("in {module}", { module: paths[0] }) : moduleName("")}`}
        ${paths.length > 1 && ` (+${count(paths.length - 1)})`}
      </span>
    </div>
    <${Severity} call=${worst} />
    <p class="summary"><${Message} text=${worst.message} /></p>
  </li>`;
}

function howOften({ status, calls, checked, worst }) {
  // Of these kinds, hardly anything but the failures is stored.
  if (["invariant", "diagnosis", "step_check"].includes(worst.kind)) return t("once|{n} times", { n: calls });
  return status === "SKIP" ? t("{n} call|{n} calls", { n: calls }) : t("{calls} of {n} call|{calls} of {n} calls", { calls, n: checked });
}

/** Returns how large a call's error is: a level from 1 to 5, the words for it, and the term that explains them. */
function severityOf({ outputs: [output] }) {
  if (output?.severity) {
    const [relative, ulps] = output.severity.map((each) => (each === null ? Infinity : Number(each)));
    if (relative === Infinity) return [5, t("unbounded error"), "unbounded error"];
    if (ulps <= 4) return [1, t("at most {n} ULP", { n: Math.max(1, Math.ceil(ulps)) }), "ULP"];
    const level = relative < 0.01 ? 2 : relative < 0.3 ? 3 : relative < 10 ? 4 : 5;
    const text = relative < 1 ? t("{size} of a typical value", { size: percent(relative) }) : t("{size}× a typical value", { size: figure(relative, 2) });
    return [level, text, "typical value"];
  }
  const used = Number(output?.bound_used);
  if (used >= 1e30) return [5, t("unbounded error"), "unbounded error"];
  if (used > 1) return [used < 3 ? 2 : used < 30 ? 3 : used < 1000 ? 4 : 5, t("{size}× the bound", { size: figure(used, 2) }), "bound"];
  // These rules ask for something that is either so or not.
  const texts = { layout: t("wrong shape or dtype"), random: t("wrong random numbers"), "tied indices": t("wrong indices"), addresses: t("wrong addresses") };
  return output?.status === "error" && Object.hasOwn(texts, output.rule) ? [5, texts[output.rule], `rule ${output.rule}`] : null;
}

function Severity({ call }) {
  const [level, text, term] = severityOf(call) ?? [];
  if (!level) return html`<span class="severity faint">${call.kind !== "operator" && html`<${Term} name=${call.kind}>${kindName(call.kind)}<//>`}</span>`;
  return html`<span class="severity ${call.status}" data-level=${level}>
    <span class="meter" role="img" aria-label=${t("Size of the error: {n} of 5", { n: level })}>
      ${[1, 2, 3, 4, 5].map((each) => html`<i class=${each <= level ? "on" : null}></i>`)}
    </span>
    <${Term} name=${term}>${text}<//>
  </span>`;
}

function Gaps({ data, gaps }) {
  const line = ({ description, action }) => html`<li>
    <p><${Message} text=${description} /></p>
    <p><b>${t("To close it:")}</b> <${Message} text=${action} /></p>
  </li>`;
  return html`<${Card} id="gaps" title=${html`<${Term} name="gap">${t("Gaps: work that has no verdict")}<//>`}>
    <ul class="gaps">${gaps.slice(0, FIRST_GAPS).map(line)}</ul>
    ${gaps.length > FIRST_GAPS && html`<details>
      <summary>${t("Show {n} more", { n: gaps.length - FIRST_GAPS })}</summary>
      <ul class="gaps">${gaps.slice(FIRST_GAPS).map(line)}</ul>
    </details>`}
    ${data.acceptance_hint && html`<div class="faint"><${Sentence} text=${data.acceptance_hint} /></div>`}
  <//>`;
}

/** Returns the steps that take a finding further, each a sentence and perhaps a command. */
function stepsFor(finding) {
  const name = finding.operator;
  const advice = {
    collective: t("Test the communication library and the links between these ranks, outside the model."),
    invariant: t("Look in the model or its framework, at the module that the message names. No single kernel is known to be wrong."),
    diagnosis: t("Make the change that the message names, and run the job again."),
    compiled_graph: t("To go on training meanwhile, turn the compiler off with TORCHDYNAMO_DISABLE=1."),
    graph_replay: t("Run in eager mode. If the results are then right, look at what changes between the graph's capture and its replay."),
  }[finding.worst.kind];
  return [
    finding.repro && [t("Write a script that shows the fault of {name} with torch alone, for its authors:", { name }), finding.repro],
    finding.replace && [t("See whether this explains your problem: replace the operator by its reference. Put your own command after --:"), finding.replace],
    advice && [advice],
  ].filter(Boolean);
}

function Steps({ steps }) {
  return html`<ol class="next-steps">${steps.map(([text, command]) => html`<li>${text}${command && html`<${Command} text=${command} />`}</li>`)}</ol>`;
}

function NextSteps({ data, finding }) {
  const open = finding && html`<${Link} to=${openingFinding(finding)}>${t("Open {name}, the worst finding.", { name: finding.operator })}<//>`;
  const steps = {
    wrong: () => (finding ? [[open], ...stepsFor(finding)] : []),
    incomplete: () => [[data.live ? t("The run is still going on. Wait for its end.") : t("Close the gaps above, and run again. Until then, a wrong kernel may go unnoticed.")]],
    clean: () => [
      [html`<${Link} to=${{ tab: "coverage" }}>${t("See how much of the run was checked.")}<//>`],
      data.diff_command && [t("If the loss still differs from a GPU's, check a run there too, and put its folder in place of GPU_RUN:"), data.diff_command],
      [t("If the run is still wrong, have it repeated with one thing changed each time. Put your own command after --:"), "msprobe-lite diagnose -- python train.py"],
    ],
  }[data.outcome]().filter(Boolean);
  return steps.length > 0 && html`<${Card} title=${t("What to do next")} id="next"><${Steps} steps=${steps} /><//>`;
}
