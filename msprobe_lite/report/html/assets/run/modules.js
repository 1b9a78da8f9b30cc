// The module tree. The module that is selected in it is the scope of all other views.

// As `state.module`, this stands for the code outside any module.
const OUTSIDE = ".";
const MAX_CHILDREN = 100;
const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;

function emptyNode(parent, name, role, module) {
  const figures = { counts: {}, sites: 0, checkedSites: 0, lastStep: null, longestUnchecked: 0, cells: new Map() };
  return { parent, name, role, module, children: new Map(), ...figures };
}

/** Adds one module's own figures, from the page's data, to a node. */
function addFigures(node, own) {
  for (const [status, calls] of Object.entries(own.counts)) node.counts[status] = (node.counts[status] ?? 0) + calls;
  node.sites += own.sites;
  node.checkedSites += own.checked_sites;
  if (own.last_step !== null) node.lastStep = Math.max(node.lastStep, own.last_step);
  node.longestUnchecked = Math.max(node.longestUnchecked, own.longest_unchecked);
  for (const [column, calls, worst] of own.cells) {
    const cell = node.cells.get(column) ?? { calls: 0, worst };
    node.cells.set(column, { calls: cell.calls + calls, worst: Math.min(cell.worst, worst) });
  }
}

/** Returns the root. A node's figures include those of the nodes below it, and `own` has its own. */
function buildTree(data) {
  const root = emptyNode(null, "");
  for (const own of data.modules) {
    const names = own.path === null ? [] : own.path ? own.path.split(".") : [OUTSIDE];
    const steps = names.map((name, at) => [name, name, own.role || undefined, names.slice(0, at + 1).join(".")]);
    if (own.role) steps.unshift([`.${own.role}`, own.role, own.role, undefined]);
    let node = root;
    addFigures(node, own);
    for (const [key, ...identity] of steps) {
      if (!node.children.has(key)) node.children.set(key, emptyNode(node, ...identity));
      addFigures((node = node.children.get(key)), own);
    }
    node.own = own;
  }
  return root;
}

function sortedChildren(node) {
  return [...node.children.values()].sort((a, b) => (a.name === OUTSIDE) - (b.name === OUTSIDE) || naturalOrder(a.name, b.name));
}

/** Whether a module is the selected one, or inside it. Paths match by whole names: layers.1 is not layers.10. */
function isInside(path, selected) {
  return selected === OUTSIDE ? path === "" : path === selected || Boolean(path?.startsWith(`${selected}.`));
}

/** Returns the selected `node`, and `has(role, path)`, which says whether a module of the page's data is in it. */
function selectedScope(tree) {
  const { role, module } = state;
  const keys = [...(role ? [`.${role}`] : []), ...(module === OUTSIDE ? [OUTSIDE] : (module?.split(".") ?? []))];
  let node = tree;
  while (keys.length && node.children.has(keys[0])) node = node.children.get(keys.shift());
  // A module that the tree has no place for is counted in a parent, which then stands for it.
  const isMerged = keys.length > 0 && Boolean(node.own?.is_merged);
  const path = isMerged ? node.module : module;
  if (keys.length && !isMerged) node = emptyNode(null, module, role, module);
  const has = (ownRole, ownPath) => (!role || ownRole === role) && (!path || isInside(ownPath, path));
  return { node, has, isMerged, isWhole: !role && !module };
}

function selecting({ role, module }) {
  return { ...CLOSE, role, module, page: null };
}

function moduleName(path) {
  return !path || path === OUTSIDE ? t("outside any module") : path;
}

function nodeName(node) {
  return [node.role, node.module && moduleName(node.module)].filter(Boolean).join(": ") || t("All modules");
}

function worstStatus(counts) {
  return STATUSES.find((status) => counts[status] && status !== "SKIP") ?? (counts.SKIP ? "SKIP" : "unchecked");
}

function countOf(status, n) {
  const texts = { error: t("{n} error|{n} errors", { n }), Warning: t("{n} Warning|{n} Warnings", { n }) };
  return texts[status] ?? `${count(n)} ${statusName(status)}`;
}

function checkedCalls({ counts }) {
  return STATUSES.reduce((sum, status) => sum + (status === "SKIP" ? 0 : (counts[status] ?? 0)), 0);
}

function ScopeLine({ scope }) {
  if (scope.isWhole) return null;
  return html`<p class="scope">
    <span>${t("Only this module and those inside it:")} <b><code>${nodeName(state)}</code></b></span>
    ${scope.isMerged && html`<span>${t("Apart from the calls, the figures are those of {name}.", { name: nodeName(scope.node) })}</span>`}
    <${Link} to=${selecting({})}>${t("Show all modules")}<//>
  </p>`;
}

function ModuleTree({ data, tree, scope }) {
  const [isOpen, setOpen] = useState(() => innerWidth > 900);
  const onPath = new Set();
  for (let node = scope.node; node; node = node.parent) onPath.add(node);
  const legend = [["error", t("error")], ["Warning", t("Warning")], ["pass", t("pass")]];
  if (!isReading(data)) legend.push(["partly pass", t("partly checked in the first step")], ["unchecked", t("not checked")]);
  return html`<details class="card tree" open=${isOpen} onToggle=${(event) => setOpen(event.target.open)}>
    <summary>${t("Modules")}</summary>
    <ul><${TreeNode} node=${tree} selected=${scope.node} onPath=${onPath} showsCoverage=${!isReading(data)} /></ul>
    <${Legend} items=${legend} />
  </details>`;
}

function TreeNode(props) {
  const { node, selected, onPath, showsCoverage } = props;
  const [wasToggled, setToggled] = useState(null);
  const [showsAll, setShowsAll] = useState(false);
  const wrongSiblings = [...(node.parent?.children.values() ?? [])].filter(({ counts }) => counts.error).length;
  const opensByItself = !node.parent || node.parent.children.size === 1 || (node.counts.error > 0 && wrongSiblings <= 2);
  useLayoutEffect(() => void (onPath.has(node) && setToggled(null)), [selected.role, selected.module]);
  const isOpen = node.children.size > 0 && (wasToggled ?? (opensByItself || onPath.has(node)));
  const children = isOpen ? sortedChildren(node) : [];
  const shown = children.filter((each, at) => showsAll || at < MAX_CHILDREN || each.counts.error || onPath.has(each));

  const status = worstStatus(node.counts);
  const share = showsCoverage && node.sites && status !== "unchecked" ? node.checkedSites / node.sites : 1;
  const figure = ["error", "accepted", "Warning", "SKIP"].includes(status)
    ? html`<${Badge} status=${status}>${countOf(status, node.counts[status])}<//>`
    : showsCoverage && html`<span class="faint">
        ${status === "unchecked" ? t("not checked") : t("{n} call|{n} calls", { n: checkedCalls(node) })}
      </span>`;
  return html`<li>
    <div class="node">
      ${node.parent && (node.children.size
        ? html`<button aria-expanded=${isOpen} aria-label=${t("Modules inside {name}", { name: nodeName(node) })} onClick=${() => setToggled(!isOpen)}></button>`
        : html`<span class="indent"></span>`)}
      <${Link} to=${selecting(node)} aria-current=${node === selected ? "true" : null} title=${nodeName(node)}>
        ${share < 1
          ? html`<i class="dot partly ${status}" role="img" title=${t("{share} checked in the first step", { share: percent(share) })}></i>`
          : html`<i class="dot ${status}"></i>`}
        <span class="name">${node.parent ? moduleName(node.name) : t("All modules")}</span>
        ${figure}
      <//>
    </div>
    ${isOpen && html`<ul>
      ${shown.map((each) => html`<${TreeNode} ...${props} key=${`${each.role} ${each.module}`} node=${each} />`)}
      ${shown.length < children.length && html`<li><button onClick=${() => setShowsAll(true)}>
        ${t("Show {n} more", { n: children.length - shown.length })}
      </button></li>`}
    </ul>`}
  </li>`;
}
