// Starts a page, and draws what surrounds its content. All scripts of a page share one scope.

const html = htm.bind(preact.h);
const { useState, useEffect, useLayoutEffect, useMemo, useRef } = preactHooks;

let Content = null;

/** Sets the component that draws this kind of page. It gets the page's data as `data`. */
function definePage(component) {
  Content = component;
}

function start() {
  addEventListener("popstate", readUrl);
  prefersDark.addEventListener("change", redraw);
  readUrl();
  if (source.endpoint) poll();
}

/** Draws the page anew. Only what has changed is touched, so the focus and the scroll position stay. */
function redraw() {
  document.documentElement.lang = language() === "zh" ? "zh-CN" : "en";
  document.documentElement.dataset.theme = theme();
  preact.render(html`<${Frame} />`, document.getElementById("page"));
}

function Frame() {
  const { data, problem } = source;
  const otherTheme = theme() === "dark" ? "light" : "dark";
  return html`
    <header class="bar">
      <span><b>msprobe_lite</b> <span class="faint">${source.version}</span></span>
      ${data?.home && html`<a href=${data.home}>${t("All runs")}</a>`}
      ${data?.live && !problem && html`<span class="live">${t("Live")}</span>`}
      <span class="switches">
        ${language() === "zh"
          ? html`<button lang="en" onClick=${() => prefer("lang", "en")}>English</button>`
          : html`<button lang="zh-CN" onClick=${() => prefer("lang", "zh")}>中文</button>`}
        <button onClick=${() => prefer("theme", otherTheme)}>${otherTheme === "dark" ? t("Dark") : t("Light")}</button>
      </span>
    </header>
    <main tabindex="-1">
      ${problem && html`<p class="notice Warning" role="alert">${t("The page cannot be updated:")} ${problem}</p>`}
      ${data ? html`<${Content} data=${data} />` : !problem && html`<p role="status">${t("Loading…")}</p>`}
    </main>
  `;
}
