// The plots of an output that did not pass: its errors against an input, their places in the tensor, and their sizes.

// The edges of a plot's area, in the units of its SVG.
const [LEFT, RIGHT, TOP, BOTTOM] = [58, 334, 10, 180];
const ULP_LABELS = ["½", "1", "2", "4", "16", "64", "256", "1k", "16k", "∞"];
// The upper ends of the tensor map's levels, as the share of a cell's elements. The last level is the whole cell.
const MAP_LEVELS = [0.01, 0.1, 0.5, 1];

/** `of` names the call or the operator, where the page has not just done so. */
function Plots({ output, of }) {
  const { plot } = output;
  const marks = { "beyond the bound": t("beyond the bound"), "near the bound": t("near the bound"), "not the nearest value": t("not the nearest value"), wrong: t("wrong") }[plot.marks] ?? plot.marks;
  const inputs = Object.keys(plot.worst[0]?.inputs ?? {});
  const columns = [
    { label: t("Index"), cell: ({ index }) => `[${index.join(", ")}]` },
    ...inputs.map((name) => ({ label: t("input {name}", { name }), numeric: true, cell: (each) => each.inputs[name] })),
    { label: t("Got"), numeric: true, cell: (each) => each.got },
    { label: t("Expected"), term: "reference", numeric: true, cell: (each) => each.expected },
    { label: t("Error"), numeric: true, cell: (each) => figure(each.error) },
    { label: t("Allowed"), term: "bound", numeric: true, cell: (each) => figure(each.allowed ?? 0) },
  ];
  return html`<${Card} title=${html`${of && `${of}, `}<${Message} text=${output.label} /> <code class="faint">${tensorType(output)}</code>`}>
    <div class="plots">
      <${Scatter} plot=${plot} marks=${marks} />
      <${TensorMap} plot=${plot} shape=${output.shape} marks=${marks} />
      ${plot.device_ulps.length > 0 && html`<${UlpBars} plot=${plot} />`}
    </div>
    ${plot.worst.length > 0 && html`<h3>${t("The worst elements")}</h3>
      <div class="elements"><${Table} label=${t("The worst elements")} rows=${plot.worst} columns=${columns} /></div>`}
  <//>`;
}

/** Draws the axes around its children. A tick is [position, label]. */
function Axes({ label, xTitle, yTitle, xTicks, yTicks, children }) {
  return html`<svg viewBox="0 0 340 220" role="img" aria-label=${label}>
    <rect class="area" x=${LEFT} y=${TOP} width=${RIGHT - LEFT} height=${BOTTOM - TOP} />
    ${children}
    ${xTicks.map(([x, text, anchor = "middle"]) => html`<text x=${x} y=${BOTTOM + 15} text-anchor=${anchor}>${text}</text>`)}
    ${yTicks.map(([y, text]) => html`<text x=${LEFT - 5} y=${y + 4} text-anchor="end">${text}</text>`)}
    <text class="title" x=${(LEFT + RIGHT) / 2} y=${BOTTOM + 34} text-anchor="middle">${xTitle}</text>
    <text class="title" transform="translate(11 ${(TOP + BOTTOM) / 2}) rotate(-90)" text-anchor="middle">${yTitle}</text>
  </svg>`;
}

function axisName(label) {
  return label.startsWith("input ") ? t("input {name}", { name: label.slice(6) }) : label === "expected value" ? t("expected value") : label;
}

/** Errors are on a log scale. Zero and infinite errors, and values that are not finite, are along the edges. */
function Scatter({ plot, marks }) {
  const [axis, texts] = plot.axes.find(([label]) => label === state.axis) ?? plot.axes[0];
  const [values, errors] = [texts.map(Number), plot.errors.map(Number)];
  const extent = (numbers) => (numbers.length ? [Math.min(...numbers), Math.max(...numbers)] : [0, 0]);
  const [low, high] = extent(values.filter(Number.isFinite));
  const [least, most] = extent(errors.filter((each) => each > 0 && each < Infinity).map((each) => Math.floor(Math.log10(each))));
  const hasNonFinite = !values.every(Number.isFinite);
  const [start, end] = [LEFT + 18, RIGHT - (hasNonFinite ? 80 : 24)];
  // The values are halved, so that their difference cannot overflow.
  const xOf = (value) => (Number.isFinite(value) ? start + (end - start) * (high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5) : RIGHT - 20);
  const yOfPower = (power) => BOTTOM - 26 - ((BOTTOM - TOP - 52) * (power - least)) / (most + 1 - least);
  const yOf = (error) => (error === 0 ? BOTTOM - 8 : error < Infinity ? yOfPower(Math.log10(error)) : TOP + 8);

  const marked = [...new Set(values.slice(0, plot.marked))];
  const common = marked.length <= 2 && marked.every(Number.isFinite) && high > low ? marked.sort((a, b) => a - b) : [];
  const xTicks = [];
  for (const value of [...common, low, high, low < 0 && high > 0 ? 0 : low / 2 + high / 2]) {
    if (xTicks.every(([x]) => Math.abs(x - xOf(value)) > 52)) xTicks.push([xOf(value), figure(value)]);
  }
  if (hasNonFinite) xTicks.push([RIGHT, "inf, NaN", "end"]);
  const yTicks = [[TOP + 8, "inf"], [BOTTOM - 8, "0"]];
  for (let power = most + 1; power >= least; power -= Math.ceil((most + 1 - least) / 5)) yTicks.push([yOfPower(power), `1e${power}`]);
  const dot = (value, at) => html`<circle class=${at < plot.marked ? "error" : "other"} cx=${xOf(value)} cy=${yOf(errors[at])} r=${at < plot.marked ? 4 : 2.2}>
    <title>${figure(value, 9)}: ${figure(errors[at])}</title></circle>`;
  const title = t("Error against {axis}", { axis: axisName(axis) });
  return html`<figure class="scatter">
    <figcaption>${title}</figcaption>
    <${Axes} label=${title} xTitle=${axisName(axis)} yTitle=${t("absolute error")} xTicks=${xTicks} yTicks=${yTicks}>
      ${common.map((value) => html`<path class="guide error" d="M${xOf(value)} ${TOP}V${BOTTOM}" />`)}
      ${values.map(dot).reverse()}
    <//>
    ${common.length > 0 && html`<p class="error toned"><b>${t("Every red point: {axis} = {values}", { axis: axisName(axis), values: common.map((each) => figure(each, 9)).join(", ") })}</b></p>`}
    <${Legend} items=${[["error", marks], ["SKIP", t("others (a sample of each)")]]} />
    ${plot.axes.length > 1 && html`<label class="axis">${t("x axis")}
      <select value=${axis} onChange=${(event) => go({ axis: event.target.value }, { replace: true })}>
        ${plot.axes.map(([label]) => html`<option value=${label}>${axisName(label)}</option>`)}
      </select>
    </label>`}
  </figure>`;
}

function TensorMap({ plot, shape, marks }) {
  const { grid, checked_rows, checked_columns } = plot;
  const [rows, columns] = [shape.slice(0, -1).reduce((a, b) => a * b, 1), shape.at(-1) ?? 1];
  const [width, height] = [(RIGHT - LEFT) / grid[0].length, (BOTTOM - TOP) / grid.length];
  // An earlier release did not store the cells' sizes. Its scale is that of the fullest cell.
  const fullest = Math.max(1, ...grid.flat());
  const sizeOf = (y, x) => (checked_rows.length ? checked_rows[y] * checked_columns[x] : fullest);
  const span = (cell, cells, size) => [...new Set([Math.ceil((cell * size) / cells), Math.ceil(((cell + 1) * size) / cells) - 1])].map(count).join("-");
  const cell = (marked, y, x) => {
    const level = marked === null ? "unchecked" : marked ? `level${MAP_LEVELS.filter((end) => marked / sizeOf(y, x) >= end).length}` : "clean";
    const where = { rows: span(y, grid.length, rows), columns: span(x, grid[0].length, columns), n: marked };
    return html`<rect class=${level} x=${LEFT + x * width} y=${TOP + y * height} width=${width} height=${height}>
      ${marked > 0 && html`<title>${t("{n} in rows {rows}, columns {columns}", where)}</title>`}</rect>`;
  };
  const legend = [["clean", "0"], ["level0", "<1%"], ["level1", "1-10%"], ["level2", "10-50%"], ["level3", "50-99%"], ["level4", "100%"]];
  if (grid.flat().includes(null)) legend.push(["unchecked", t("not checked")]);
  const lastIndex = (size) => (size > 1e6 ? figure(size - 1, 2) : count(size - 1));
  return html`<figure class="tensor-map">
    <figcaption>${t("Where in the tensor")}</figcaption>
    <${Axes} label=${t("Where in the tensor")} xTitle=${t("index along the last axis")} yTitle=${shape.length > 1 ? t("other axes, flattened") : ""}
      xTicks=${[[LEFT, "0", "start"], [RIGHT, lastIndex(columns), "end"]].slice(0, columns)}
      yTicks=${shape.length > 1 ? [[TOP + 4, "0"], [BOTTOM - 4, lastIndex(rows)]].slice(0, rows) : []}>
      ${grid.map((line, y) => line.map((marked, x) => cell(marked, y, x)))}
    <//>
    <p class="legend">${checked_rows.length ? t("Share of a cell's elements that are {marks}:", { marks }) : t("Elements that are {marks}, relative to the fullest cell's {n}:", { marks, n: fullest })}</p>
    <${Legend} items=${legend} />
  </figure>`;
}

/** Counts are on a log scale, so that one element is visible beside a million. */
function UlpBars({ plot }) {
  const decades = String(Math.max(...plot.device_ulps, ...plot.peer_ulps)).length;
  const slot = (RIGHT - LEFT) / ULP_LABELS.length;
  const heightOf = (elements) => ((BOTTOM - TOP - 6) * (Math.log10(elements) + 0.5)) / (decades + 0.5);
  const bars = (counts, tone, offset) => counts.map((elements, at) => elements > 0 && html`
    <rect class=${tone} x=${LEFT + slot * (at + offset)} y=${BOTTOM - heightOf(elements)} width=${slot * 0.38} height=${heightOf(elements)}>
      <title>${count(elements)}</title></rect>`);
  const legend = [["error", t("the device under test")]];
  if (plot.peer_ulps.length) legend.push(["first", t("torch on the checking host's {device}", { device: plot.peer === "cuda" ? "GPU" : plot.peer.toUpperCase() })]);
  return html`<figure>
    <figcaption>${t("Sizes of the errors")} <${Term} name="ULP" label="ULP" /></figcaption>
    <${Axes} label=${t("Sizes of the errors")} xTitle=${t("error in ULPs, at most")} yTitle=${t("elements")}
      xTicks=${ULP_LABELS.map((label, at) => [LEFT + slot * (at + 0.5), label])}
      yTicks=${Array.from({ length: decades + 1 }, (_, power) => [BOTTOM - heightOf(10 ** power), power < 4 ? count(10 ** power) : `1e${power}`])}>
      ${bars(plot.device_ulps, "error", 0.1)}${bars(plot.peer_ulps, "first", 0.52)}
    <//>
    <${Legend} items=${legend} />
  </figure>`;
}
