// Shows how far apart each tensor of one step is, in the order in which the step computes them.

const VERDICT_TONES = { agrees: "pass", first: "error", differs: "error", drifted: "Warning", later: "SKIP", "not compared": "SKIP" };

function Modules({ data }) {
  const steps = data.value_steps;
  const usual = steps.find(({ step }) => step === data.first?.step) ?? steps[0];
  const { step, tensors } = steps.find((each) => String(each.step) === state.step) ?? usual;
  const all = useMemo(
    () => tensors.map((values) => Object.fromEntries(data.tensor_fields.map((field, at) => [field, values[at]]))),
    [tensors],
  );
  const roles = roleNames();
  // The inputs repeat the outputs of other modules, so they are left out until they are asked for.
  const usualRoles = all.some(({ role }) => role === "output") ? ["output", "input gradient"] : ["weight gradient"];
  const isShown = ({ role, verdict }) => (state.role ? [role, "all"].includes(state.role) : usualRoles.includes(role) || VERDICT_TONES[verdict] === "error");
  const isInside = ({ module }) => !state.module || `${module}.`.startsWith(`${state.module}.`);
  const shown = all.filter((each) => isShown(each) && isInside(each)).map((each, at) => ({ ...each, number: at + 1 }));
  const first = shown.find(({ verdict }) => verdict === "first");
  const rows = sortRows(shown, { number: (row) => row.number, module: (row) => row.module, error: (row) => (row.error == null ? -1 : Number(row.error)) });
  const position = logScale(shown.flatMap(({ error, tolerance }) => [error, tolerance]));
  const columns = [
    { label: t("No."), cell: (row) => count(row.number), numeric: true, sort: "number" },
    { label: t("Module"), cell: ModuleName, sort: "module" },
    { label: t("Tensor"), cell: TensorName },
    { label: t("Relative difference"), term: "relative difference", cell: (row) => GapBar(row, position), numeric: "largest first", sort: "error" },
    { label: t("Rounding limit"), term: "rounding limit", cell: (row) => (row.tolerance == null ? null : figure(row.tolerance, 2)), numeric: true },
    { label: t("Verdict"), term: "verdict of a tensor", cell: ({ verdict }) => html`<${Badge} status=${VERDICT_TONES[verdict]}>${verdictNames()[verdict]}<//>` },
  ];
  const otherSteps = steps.filter((each) => each !== usual).map((each) => [String(each.step), count(each.step)]);
  const presentRoles = Object.entries(roles).filter(([role]) => all.some((each) => each.role === role));
  const type = (event) => go({ module: event.target.value.trim().replace(/\.$/, ""), page: null });
  return html`<${Card}>
    <div class="choices">
      <${Choice} name="step" label=${t("Step")} all=${count(usual.step)} options=${otherSteps} />
      <${Choice} name="role" label=${t("Tensors")} all=${t("what each module computes")} options=${[...presentRoles, ["all", t("all")]]} />
      <label>${t("Module and its submodules")}<input type="search" list="modules" value=${state.module ?? ""} onChange=${type} /></label>
      <datalist id="modules">${[...new Set(all.map(({ module }) => module))].slice(0, 2000).map((path) => html`<option value=${path} />`)}</datalist>
    </div>
    <${GapChart} shown=${shown} first=${first} label=${t("Step {step}, {where}", { step, where: translateMessage(data.where) })} />
    <${PagedTable} columns=${columns} rows=${rows} start=${state.sort ? 0 : (first?.number ?? 1) - 1} size=${25} defaultSort="number"
      label=${t("Tensors")} empty=${t("No tensor matches.")} stacked />
  <//>`;
}

function GapChart({ shown, first, label }) {
  if (!shown.some(({ error }) => error)) return shown.some(({ error }) => error === 0) && html`<p>${t("All these samples are equal bit for bit.")}</p>`;
  const points = (tone, label) => ({ label, tone, kind: "points", values: shown.map((each) => (VERDICT_TONES[each.verdict] === tone ? each.error : null)) });
  const series = [
    points("pass", verdictNames().agrees),
    points("SKIP", verdictNames().later),
    points("Warning", verdictNames().drifted),
    points("error", verdictNames().differs),
    { label: t("Rounding limit"), tone: "second", values: shown.map(({ tolerance }) => tolerance) },
  ];
  const marks = first ? [{ x: first.number, tone: "error", label: t("First difference, at No. {n}", { n: first.number }) }] : [];
  return html`<${Chart} label=${label} x=${shown.map(({ number }) => number)} series=${series.filter(({ values }) => values.some(Boolean))} marks=${marks}
    xLabel=${t("No. in the table")} yLabel=${t("Relative difference")} height=${220} log />
    ${shown.some(({ error }) => error === 0) && html`<p class="faint">${t("A difference of exactly 0 is not drawn.")}</p>`}`;
}

function ModuleName({ module, class_name }) {
  const name = module ? html`<${Link} to=${{ module, page: null }}>${module}<//>` : t("the model");
  return html`<span class="anywhere">${name} <span class="faint">${class_name}</span></span>`;
}

function TensorName({ role, label, dtypes, shapes }) {
  const name = role.startsWith(label) ? "" : html`<code>${label}</code>`;
  const form = `${dtypes.join(" → ")} ${shapes.map((shape) => `[${shape.join(",\u00a0")}]`).join(" → ")}`;
  return html`<span class="anywhere">${roleNames()[role]} ${name} <span class="faint">${form}</span></span>`;
}

/** Returns a function that gives a value's place, as a CSS percentage, among the whole decades that these span. */
function logScale(values) {
  const exponents = values.map((value) => Math.log10(value)).filter(Number.isFinite).sort((a, b) => a - b);
  const [low, high] = [Math.floor((exponents[0] ?? 0) - 0.1), Math.ceil(exponents.at(-1) ?? 0)];
  return (value) => `${100 * Math.max(0, Math.min(1, (Math.log10(value) - low) / (high - low)))}%`;
}

function GapBar({ error, tolerance, verdict }, position) {
  if (error == null) return null;
  return html`<span class="gap ${VERDICT_TONES[verdict]}">
    <span class="track" aria-hidden="true"><i style=${{ width: position(error) }}></i>${tolerance != null && html`<b style=${{ left: position(tolerance) }}></b>`}</span>
    <span>${figure(error, 2)}</span>
  </span>`;
}

function roleNames() {
  return {
    weight: t("weight"), input: t("input"), output: t("output"),
    "output gradient": t("gradient of output"), "input gradient": t("gradient of input"), "weight gradient": t("gradient of weight"),
  };
}

function verdictNames() {
  return { agrees: t("agrees"), first: t("first difference"), differs: t("differs"), drifted: t("drifted apart"), later: t("not judged"), "not compared": t("not compared") };
}
