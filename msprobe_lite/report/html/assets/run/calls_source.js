// Answers queries for calls: through the server of a live page, or else from the calls in this file.
// `CallsQuery` in calls.py describes a query.

const CALL_SORT_KEYS = {
  status: (call) => STATUSES.indexOf(call.status),
  name: (call) => `${call.operator}\0${call.name.slice(call.name.lastIndexOf(".") + 1).padStart(16, "0")}`,
  rank: (call) => call.rank,
  step: (call) => call.step,
  phase: (call) => call.phase,
  module: (call) => call.module,
  dtype: (call) => call.dtype,
  bound_used: (call) => (call.bound_used === null || call.bound_used === "NaN" ? -1 : Number(call.bound_used)),
};

let unpackedCalls;

/** Returns the promise of this file's calls. They are unpacked when they are first needed. */
function embeddedCalls() {
  unpackedCalls ??= (async () => {
    const binary = atob(document.getElementById("calls").textContent);
    const bytes = new Uint8Array(binary.length).map((_, at) => binary.charCodeAt(at));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    return JSON.parse(`[${await new Response(stream).text()}]`);
  })();
  return unpackedCalls;
}

/** Returns {total, rows}. */
async function queryCalls(query) {
  if (source.endpoint) return (await request("calls", query)).json();
  const exact = ["status", "operator", "role", "rank", "phase", "dtype"].filter((key) => query[key] !== undefined);
  const words = query.text?.toLowerCase().split(/\s+/).filter(Boolean) ?? [];
  const textOf = (call) => (call.text ??= [call.name, call.module, call.source, call.message].join("\n").toLowerCase());
  const matches = (call) =>
    exact.every((key) => call[key] === query[key]) &&
    (query.module === undefined || isInside(call.module, query.module)) &&
    (query.first_step === undefined || (query.first_step <= call.step && call.step <= query.last_step)) &&
    words.every((word) => textOf(call).includes(word));
  const found = sortRows((await embeddedCalls()).filter(matches), CALL_SORT_KEYS, (query.descending ? "-" : "") + query.sort);
  return { total: found.length, rows: found.slice(query.offset, query.offset + query.limit) };
}

/** Returns a call's details, or undefined if no call has this id. */
async function findCall(id) {
  if (!source.endpoint) return (await embeddedCalls()).find((call) => call.id === id);
  try {
    return await (await request("call", { id })).json();
  } catch (error) {
    if (error.status !== 404) throw error;
  }
}
