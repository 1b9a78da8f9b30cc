// Translates the page's texts, and formats numbers. The English text is the key of its translation.

const chinese = new Map();
const chineseMessages = [];

function translations(table) {
  for (const [english, translated] of Object.entries(table)) chinese.set(english, translated);
}

/** Returns a text in the reader's language, with its {names} filled in. In "one|many", `values.n` chooses. */
function t(english, values = {}) {
  const forms = ((document.documentElement.lang !== "en" && chinese.get(english)) || english).split("|");
  const form = values.n === 1 ? forms[0] : forms.at(-1);
  return form.replace(/\{(\w+)\}/g, (_, key) => (typeof values[key] === "number" ? count(values[key]) : values[key]));
}

/**
 * Adds translations for the clauses of sentences that Python writes. Of the patterns that match, the longest is used.
 * In a pattern, {n}, {m} and {k} stand for numbers, any other {name} for any text, and (s) for a plural's ending.
 */
function messageTranslations(table) {
  for (const [english, translated] of Object.entries(table)) {
    const escaped = english.replace(/[.*+?^$()[\]\\]/g, "\\$&").replaceAll("\\(s\\)", "s?");
    const pattern = escaped.replace(/\{(\w+)\}/g, (_, key) => `(?<${key}>${/^[nmk]$/.test(key) ? "[\\d,.]*\\d" : ".+?"})`);
    chineseMessages.push([new RegExp(`^(?:${pattern})$`), translated, english.replace(/\{\w+\}/g, "").length]);
  }
  chineseMessages.sort((a, b) => b[2] - a[2]);
}

/** Translates the clauses of a sentence from Python that have a translation. The others stay in English. */
function translateMessage(text) {
  if (document.documentElement.lang === "en") return text;
  return text.split("; ").map(translateClause).reduce((all, clause) => all + (/[\u4e00-\uffff]/.test(all.slice(-20) + clause) ? "；" : "; ") + clause);
}

/** What a pattern calls {clause}, {clause2} and so on is translated in its turn. */
function translateClause(clause) {
  const [pattern, translated] = chineseMessages.find(([pattern]) => pattern.test(clause)) ?? [];
  const { groups } = pattern?.exec(clause) ?? {};
  const fill = (_, key) => (key.startsWith("clause") ? translateClause(groups[key]) : groups[key]);
  return pattern ? translated.replace(/\{(\w+)\}/g, fill) : clause;
}

const countFormat = new Intl.NumberFormat("en");

function count(value) {
  return countFormat.format(value);
}

/** Formats a measured number with a few significant digits. It also takes the texts of Python's `number`. */
function figure(value, digits = 3) {
  if (value == null) return "–";
  const x = Number(value);
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "NaN" : x > 0 ? "inf" : "-inf";
  const rounded = Number(x.toPrecision(digits));
  const isPlain = x === 0 || (Math.abs(x) >= 1e-3 && Math.abs(x) < 1e6);
  if (isPlain && Math.abs(x) >= 1000 && Number.isInteger(rounded)) return count(rounded);
  return isPlain ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

/** Formats a fraction. Only the whole is 100%. */
function percent(fraction) {
  return `${fraction > 0.99 && fraction < 1 ? 99 : figure(100 * fraction, fraction < 1 ? 2 : 3)}%`;
}
