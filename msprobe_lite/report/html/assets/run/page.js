// The page of a run: its outcome, and the views that the tabs choose between.

const STATUSES = ["error", "accepted", "Warning", "SKIP", "pass"];
// These changes of the state close an open finding or call.
const CLOSE = { finding: null, call: null, axis: null };

definePage(function RunPage({ data }) {
  const tree = useMemo(() => buildTree(data), [data]);
  const tabs = [
    ["overview", t("Overview"), 0, OverviewView],
    ["timeline", t("Timeline"), 0, TimelineView],
    ["calls", t("Calls"), isReading(data) ? 0 : data.calls, CallsView],
    ["coverage", t("Coverage"), 0, CoverageView],
    ["settings", t("Settings"), 0, SettingsView],
  ];
  const View = tabs.find(([key]) => key === currentTab(tabs))[3];
  const hasModules = data.modules.some(({ role, path }) => role || path);
  const scope = selectedScope(tree);
  document.title = `${data.name ?? startTime(data)}: ${headlineOf(data)}`;
  return html`
    ${isReading(data) && html`<p class="notice Warning" role="status">
      ${t("Reading the run: {percent}. Until it is read, only the calls that did not pass are shown.", { percent: percent(data.reading) })}
    </p>`}
    <${Outcome} data=${data} isBrief=${View !== OverviewView || Boolean(state.finding)} />
    <${Tabs} tabs=${tabs} clears=${{ ...CLOSE, sort: null, page: null }} />
    <div class=${hasModules ? "columns" : null}>
      ${hasModules && html`<${ModuleTree} data=${data} tree=${tree} scope=${scope} />`}
      <div class="view" data-start tabindex="-1">
        ${View !== SettingsView && html`<${ScopeLine} scope=${scope} />`}
        <${View} data=${data} scope=${scope} />
      </div>
    </div>
  `;
});

/** Whether a server is still reading the run, so that only the calls which did not pass are counted. */
function isReading(data) {
  return data.reading !== undefined;
}

/** A run that is still going on is always incomplete, which is no news to its reader. */
function headlineOf(data) {
  return data.live && data.outcome === "incomplete" ? t("Running: no wrong operator so far") : translateMessage(data.headline);
}

function startTime({ timestamp }) {
  return timestamp.replace(/^(\d{4})(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)/, "$1-$2-$3 $4:$5:$6");
}

function processName(role, rank) {
  return `${role} ${rank}`.trim();
}

function Outcome({ data, isBrief }) {
  const distinct = (values) => [...new Set(values.filter(Boolean))].join(", ");
  const setting = (name) => distinct(data.traces.map(({ settings }) => settings[name]));
  const device = setting("device") || (data.device ? `${data.device.type} ${data.device.chip}` : "");
  const [type, ...chip] = device.split(" ");
  const libraries = ["torch", "torch_npu", "vllm", "sglang"].filter((name) => setting(`version of ${name}`));
  const versions = libraries.map((name) => `${name} ${setting(`version of ${name}`)}`).join(", ");
  const sites = data.sites > 0 && t("{checked} of {all}", { checked: data.checked_sites, all: data.sites });
  const items = [
    [t("Run"), data.name ? `${data.name}, ${startTime(data)}` : startTime(data)],
    [t("Device"), type || t("not recorded")],
    [t("Chip"), chip.join(" ")],
    [t("Versions"), versions || data.device?.versions],
    [t("Ranks"), !isReading(data) && data.processes.length > 0 && data.processes.length],
    [html`<${Term} name="call site">${t("Call sites checked")}<//>`, !isReading(data) && sites],
  ];
  return html`<div class=${isBrief ? "brief" : null}>
    <${Headline} tone=${TONES_BY_OUTCOME[data.outcome]} title=${headlineOf(data)}>
      ${!isReading(data) && html`<${Sentence} text=${data.coverage} />`}
      <${Facts} items=${items} />
    <//>
  </div>`;
}

/** Shows a sentence from Python as a paragraph. */
function Sentence({ text }) {
  return html`<p class=${/^[a-z]+[ :]/.test(text) ? "sentence" : null}><${Message} text=${text} /></p>`;
}

function SettingsView({ data }) {
  const names = [...new Set(data.traces.flatMap(({ settings }) => Object.keys(settings)))];
  const columns = data.traces.map(({ role, rank, settings }) => ({
    label: t("Rank {rank}", { rank: processName(role, rank) }),
    cell: (name) => html`<code>${settings[name] ?? "–"}</code>`,
  }));
  return html`<${Card} title=${t("Settings")}>
    <${Facts} items=${[[t("Results are stored in"), html`<code>${data.store}</code>`]]} />
    ${names.length
      ? html`<${Table} label=${t("Settings")} rows=${names} columns=${[{ label: t("Setting"), cell: (name) => name }, ...columns]} />`
      : html`<p class="faint">${t("This run has not recorded its settings.")}</p>`}
  <//>`;
}
