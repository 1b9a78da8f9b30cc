// Gives a page its data, which is embedded in the file or comes from the server of `msprobe-lite view`.

const POLL_MILLISECONDS = 2000;

/** `data` is null until a server has answered. `revision` counts its changes. `problem` says why polling fails. */
const source = { ...JSON.parse(document.getElementById("source").textContent), revision: 0, problem: "" };

/** Requests a path below the endpoint. Throws an error with the server's explanation if it refuses. */
async function request(path, parameters = {}, options = {}) {
  const url = new URL(source.endpoint, location.href);
  url.pathname = `${url.pathname.replace(/\/$/, "")}/${path}`;
  for (const [name, value] of Object.entries(parameters)) if (value !== undefined) url.searchParams.set(name, value);
  const response = await fetch(url, { cache: "no-store", ...options }).catch(() => {
    throw new Error(t("the server does not answer"));
  });
  if (response.ok || response.status === 304) return response;
  throw Object.assign(new Error((await response.text()) || response.statusText), { status: response.status });
}

async function poll() {
  let text, tag;
  for (;;) {
    const before = [source.revision, source.problem].join();
    try {
      if (!document.hidden || !source.data) {
        const response = await request("data", {}, { headers: tag ? { "If-None-Match": tag } : {} });
        const latest = response.status === 304 ? text : await response.text();
        if (latest !== text) Object.assign(source, { data: JSON.parse(latest), revision: source.revision + 1 });
        [text, tag, source.problem] = [latest, response.headers.get("ETag") ?? tag, ""];
      }
    } catch (error) {
      source.problem = error.message;
    }
    if (before !== [source.revision, source.problem].join()) redraw();
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

/**
 * Calls the async function `load` whenever `key` or the page's data changes, and returns {value, error, isStale}.
 * The last answer stays until the next one is there, so that the page does not jump. One call runs at a time.
 */
function useAnswer(load, key) {
  const [answer, setAnswer] = useState({});
  const queue = useRef(Promise.resolve());
  useLayoutEffect(() => {
    let isWanted = true;
    queue.current = queue.current.then(async () => {
      if (isWanted) setAnswer(await load().then((value) => ({ key, value }), (error) => ({ key, error })));
    });
    return () => (isWanted = false);
  }, [key, source.revision]);
  return { ...answer, isStale: answer.key !== key };
}
