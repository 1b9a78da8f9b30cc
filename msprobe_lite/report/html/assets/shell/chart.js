// Draws series against a shared x axis, with uPlot.

/**
 * A series is {label, values, tone, kind}, whose kind is "line", "bars" or "points". null is no value. A value that is
 * not finite is drawn as a vertical line. So is each of `marks`, which are {x, label, tone}.
 * `range` is the [from, to] to show. If there is an `onRange`, it gets the range that the reader drags over.
 */
function Chart(props) {
  const { label, x, series, xLabel, yLabel, log, height = 200, range, marks = [] } = props;
  const [box, plot, latest] = [useRef(), useRef(), useRef()];
  const isDrawable = (value) => value != null && Number.isFinite(Number(value));
  const columns = series.map(({ values }) => values.map((each) => (isDrawable(each) && !(log && each <= 0) ? each : null)));
  const notFinite = x.filter((_, at) => series.some(({ values }) => values[at] != null && !isDrawable(values[at])));
  const lines = [...notFinite.map((each) => ({ x: each, tone: "error" })), ...marks];
  latest.current = { ...props, lines };

  const design = [theme(), language(), xLabel, yLabel, log, height, series.map((each) => [each.label, each.tone, each.kind])];
  useLayoutEffect(() => {
    const width = () => box.current.clientWidth;
    plot.current = new uPlot({ width: width(), height, ...chartOptions(latest) }, [x, ...columns], box.current);
    const observer = new ResizeObserver(() => box.current && plot.current.setSize({ width: width(), height }));
    observer.observe(box.current);
    return () => (observer.disconnect(), plot.current.destroy());
  }, [JSON.stringify(design)]);
  useLayoutEffect(() => plot.current.setData([x, ...columns]), [JSON.stringify([x, columns, range, lines])]);

  const keys = [...marks.map(({ tone, label }) => [`line ${tone}`, label])];
  if (notFinite.length) keys.push(["line error", t("NaN or infinite, first at {x}", { x: notFinite[0] })]);
  return html`<figure class="chart">
    <figcaption>${label}</figcaption>
    <div ref=${box} role="img" aria-label=${label}></div>
    ${keys.length > 0 && html`<${Legend} items=${keys} />`}
  </figure>`;
}

/** Returns the ends of an x axis that shows this range. */
function withMargin([from, to]) {
  const margin = Math.max(0.5, (to - from) / 100);
  return [from - margin, to + margin];
}

function cssColor(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function chartOptions(latest) {
  const { series, xLabel, yLabel, log, onRange } = latest.current;
  const [font, grid] = ["12px system-ui, sans-serif", { stroke: cssColor("grid"), width: 1 }];
  const axis = { stroke: cssColor("faint"), font, labelFont: font, labelSize: 18, grid, ticks: { ...grid, size: 4 } };
  const wholeSteps = Array.from({ length: 39 }, (_, at) => [1, 2, 5][at % 3] * 10 ** Math.floor(at / 3));
  const areCounts = series.every(({ kind }) => kind === "bars") && series.every(({ values }) => values.every((each) => each == null || Number.isInteger(each)));
  const xRange = (_, low, high) => withMargin(latest.current.range ?? [low ?? 0, high ?? 1]);
  const yRange = (_, low, high) => {
    if (high == null) return log ? [1, 10] : [0, 1];
    if (log) return uPlot.rangeLog(low, high, 10, true);
    return series.some(({ kind }) => kind === "bars") ? [Math.min(low, 0), high * 1.1 || 1] : uPlot.rangeNum(low, high, 0.1, true);
  };
  const onSelect = (plot) => {
    const { left, width } = plot.select;
    if (width < 4) return;
    const [from, to] = [Math.ceil(plot.posToVal(left, "x")), Math.floor(plot.posToVal(left + width, "x"))];
    plot.setSelect({ width: 0, height: 0 }, false);
    if (from <= to) latest.current.onRange([from, to]);
  };
  return {
    padding: [8, 26, 0, 0],
    scales: { x: { time: false, range: xRange }, y: { distr: log ? 3 : 1, range: yRange } },
    axes: [
      { ...axis, label: xLabel, size: 24, space: 70, incrs: wholeSteps, values: (_, ticks) => ticks.map(count) },
      {
        ...axis,
        label: yLabel,
        size: 58,
        ...(areCounts && !log && { incrs: wholeSteps }),
        values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : figure(tick, 5))),
      },
    ],
    series: [{ label: xLabel ?? "x", value: (_, value) => (value == null ? "" : count(value)) }, ...series.map(seriesOptions)],
    cursor: { drag: { x: Boolean(onRange), setScale: false }, y: false },
    hooks: { setSelect: onRange ? [onSelect] : [], drawAxes: [(plot) => drawLines(plot, latest.current.lines)] },
  };
}

function seriesOptions({ label, tone = "first", kind = "line" }) {
  const color = cssColor(tone);
  const kinds = {
    line: { width: 1.5, spanGaps: true, dash: tone === "second" ? [6, 4] : [], points: { size: 5, fill: color } },
    points: { paths: () => null, points: { show: true, size: 7, fill: color } },
    bars: { paths: uPlot.paths.bars({ size: [0.8, 28, 2] }), fill: color, width: 0, points: { show: false } },
  };
  return { label, stroke: color, value: (_, value) => (value == null ? "" : figure(value, 6)), ...kinds[kind] };
}

function drawLines(plot, lines) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.setLineDash([4 * devicePixelRatio, 3 * devicePixelRatio]);
  ctx.lineWidth = 1.5 * devicePixelRatio;
  for (const { x, tone } of lines) {
    const position = plot.valToPos(x, "x", true);
    if (position < bbox.left || position > bbox.left + bbox.width) continue;
    ctx.strokeStyle = cssColor(tone);
    ctx.stroke(new Path2D(`M${position} ${bbox.top}v${bbox.height}`));
  }
  ctx.restore();
}
