// The page of `diff --values`: the verdict, both runs overlaid, and their gap module by module.

defineTerms({
  "relative difference": "The size of the difference between the two runs' tensors, divided by the size of the tensor. It is measured on a sample of the elements.",
  "rounding limit": "The largest relative difference that rounding explains at this place. It depends on the dtypes, and on the difference that has built up before.",
  "verdict of a tensor": "The search ends at the first difference, since all that follows may be its effect. Later tensors are measured, but not judged.",
});

definePage(({ data }) => {
  const tabs = [
    data.value_steps?.length && ["modules", t("Module by module")],
    data.timeline?.steps.length && ["steps", t("Step by step")],
    ["settings", t("Details"), data.settings.length + data.notes.length],
  ].filter(Boolean);
  // A difference that only the trace has seen is best shown by the curves.
  if (tabs.length === 3 && data.first && !data.value_steps.some(({ step }) => step === data.first.step)) tabs.unshift(...tabs.splice(1, 1));
  const View = { modules: Modules, steps: Steps, settings: Settings }[currentTab(tabs)];
  return html`
    <${Headline} tone=${TONES_BY_OUTCOME[data.outcome]} title=${html`<${Message} text=${data.headline} />`}>
      <${Sentences} lines=${data.lines} />
      <${Facts} items=${[[t("Old run"), data.runs[0].name], [t("New run"), data.runs[1].name]]} />
    <//>
    <${Tabs} tabs=${tabs} clears=${{ page: null, sort: null }} />
    <${View} data=${data} />
    ${data.outcome === "wrong" && html`<${Card} title=${t("If the cause is still unclear")}>
      <p>${t("This runs your command again with one thing changed each time. Put your own command after the two dashes.")}</p>
      <${Command} text=${data.diagnose} />
    <//>`}`;
});

function Steps({ data: { timeline, first, outcome, where } }) {
  const label = outcome === "wrong" ? t("First difference, in step {step}", first ?? {}) : t("Not comparable from step {step} on", first ?? {});
  const shared = {
    x: timeline.steps,
    xLabel: t("Step"),
    marks: first ? [{ x: first.step, tone: TONES_BY_OUTCOME[outcome], label }] : [],
    range: Number(state.from) <= Number(state.to) ? [Number(state.from), Number(state.to)] : undefined,
    onRange: ([from, to]) => go({ from, to }),
  };
  const names = { loss: t("Loss"), gradient_norm: t("Gradient norm"), learning_rate: t("Learning rate") };
  const overlaid = Object.entries(names).filter(([name]) => timeline[name].flat().some((value) => value != null));
  const both = ([old, next]) => [{ label: t("Old run"), values: old, tone: "first" }, { label: t("New run"), values: next, tone: "second" }];
  const roles = [["loss", t("Loss"), "accepted"], ["gradient", t("Gradients"), "SKIP"], ["weight", t("Weights"), "pass"], ["output", t("Outputs"), "Warning"]];
  const gaps = roles
    .map(([role, label, tone]) => ({ label, tone, values: timeline.gaps[role], kind: kindFor(timeline.gaps[role].filter(Boolean)) }))
    .filter(({ values }) => values.some(Boolean));
  const charts = overlaid.map(([name, label]) => html`<${Chart} ...${shared} label=${label} series=${both(timeline[name])} height=${220} />`);
  if (gaps.length) charts.splice(1, 0, html`<${Chart} ...${shared} label=${t("Relative difference between the runs")} series=${gaps} height=${220} log />`);
  return html`<${Card}>
    <p class="faint">
      ${t("The curves are those of {where}. Drag over a chart to zoom in.", { where: translateMessage(where) })}
      ${gaps.length > 0 && ` ${t("A difference of exactly 0 is not drawn.")}`}
      ${timeline.is_thinned && t(" The run is long, so each part of it is shown by the step with the largest difference.")}
      ${shared.range && html` <${Link} to=${{ from: null, to: null }}>${t("Show all steps")}<//>`}
    </p>
    <div class="side-by-side charts">${charts}</div>
  <//>`;
}

/** A line needs two points. */
function kindFor(values) {
  return values.length > 1 ? "line" : "points";
}

function Settings({ data: { settings, notes, runs } }) {
  const value = (at) => (row) => (row[at] == null ? html`<span class="faint">${t("not set")}</span>` : html`<code class="anywhere">${row[at]}</code>`);
  const columns = [{ label: t("Setting"), cell: ([name]) => name }, { label: t("Old run"), cell: value(1) }, { label: t("New run"), cell: value(2) }];
  return html`
    <${Card} title=${t("Settings that differ")}>
      ${settings.length ? html`<${Table} columns=${columns} rows=${settings} label=${t("Settings that differ")} />` : html`<p>${t("No recorded setting differs.")}</p>`}
    <//>
    ${notes.length > 0 && html`<${Card} title=${t("Notes")}><${Sentences} lines=${notes} /><//>`}
    <${Card} title=${t("Results are stored in")}>
      <${Facts} items=${[t("Old run"), t("New run")].map((label, at) => [label, html`<code>${runs[at].store}</code>`])} />
    <//>`;
}
