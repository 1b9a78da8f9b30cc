// The page of `diagnose`: the cause, its evidence, the next step, and what each experiment has shown.

// The parts of the terminal's screen that have a place of their own here. Any other gets a card.
const PLACED_SECTIONS = ["where", "evidence", "next step", "details", "ruled out", "could not tell", "does not apply"];
const EXPERIMENT_TONES = { cause: "error", "could not tell": "Warning", "ruled out": "pass", "does not apply": "SKIP" };

definePage(({ data }) => {
  const { sections } = data;
  const facts = [
    [t("Where"), sections.where && html`<${Message} text=${sections.where[0]} />`],
    [t("Program"), html`<code class="anywhere">${data.subject}</code>`],
    [t("Runs"), data.runs],
    [t("Steps in each"), count(data.steps)],
  ];
  const others = Object.entries(sections).filter(([label, lines]) => lines.length && !PLACED_SECTIONS.includes(label));
  return html`
    <${Headline} tone=${TONES_BY_OUTCOME[data.outcome]} title=${html`<${Message} text=${data.headline} />`}><${Facts} items=${facts} /><//>
    <div class="side-by-side">
      ${sections.evidence && html`<${Card} title=${t("Evidence")}><${Sentences} lines=${sections.evidence} /><//>`}
      <${NextStep} advice=${sections["next step"]} commands=${data.commands} />
    </div>
    <${Experiments} experiments=${data.experiments} />
    ${others.map(([label, lines]) => html`<${Card} title=${translateMessage(label)}><${Sentences} lines=${lines} /><//>`)}
    <${Card} title=${t("Details")}>
      <p>${t("The output of each run is in this folder:")} <code class="anywhere">${sections.details[0]}</code></p>
      <p>${t("The first run had its kernels checked. This shows its calls:")}</p>
      <${Command} text=${data.view} />
    <//>`;
});

function NextStep({ advice, commands }) {
  const purposes = {
    repro: t("Write a small script that shows the fault to the kernel's authors:"),
    replace: t("Until the kernel is fixed, train with its reference in its place. Write your own command for COMMAND:"),
    against: t("Compare with a run that is right. Write its command or its folder for GOOD COMMAND, and your own command for COMMAND:"),
  };
  const steps = Object.entries(commands).map(([name, text]) => html`<p>${purposes[name]}</p><${Command} text=${text} />`);
  return html`<${Card} title=${t("Next step")}>${steps.length ? steps : advice.map((line) => html`<p class="advice"><${Message} text=${line} /></p>`)}<//>`;
}

function Experiments({ experiments }) {
  const order = Object.keys(EXPERIMENT_TONES);
  const rows = sortRows(experiments, { outcome: ({ outcome }) => order.indexOf(outcome) }, "outcome");
  // Only the first cause is reported. The others may follow from it.
  const name = (row) => (row.outcome === "cause" && row !== rows[0] ? "also seen" : row.outcome);
  const remark = (row) => {
    return row === rows[0] && row.outcome === "cause" ? t("See the evidence above.") : row.lines.map((line) => html`<div class="anywhere"><${Message} text=${line} /></div>`);
  };
  const columns = [
    { label: t("Result"), cell: (row) => html`<${Badge} status=${EXPERIMENT_TONES[row.outcome]}>${translateMessage(name(row))}<//>` },
    { label: t("Possible cause"), cell: ({ suspect }) => html`<${Message} text=${suspect} />` },
    { label: t("Remark"), cell: remark },
  ];
  return html`<${Card} title=${t("What was tried, and what was ruled out")}>
    <${Table} columns=${columns} rows=${rows} label=${t("What was tried, and what was ruled out")} stacked />
    ${rows.at(-1).outcome === "does not apply" && html`<p class="faint">${t("An experiment does not apply if the program has nothing that it could change.")}</p>`}
  <//>`;
}
