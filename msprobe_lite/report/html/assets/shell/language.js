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

/** Adds translations for clauses of the sentences that Python writes. A {name} stands for any text. */
function messageTranslations(table) {
  for (const [english, translated] of Object.entries(table)) {
    const pattern = english.replace(/[.*+?^$()[\]\\]/g, "\\$&").replace(/\{(\w+)\}/g, "(?<$1>.+?)");
    chineseMessages.push([new RegExp(`^(?:${pattern})$`), translated]);
  }
}

/** Translates the clauses of a sentence from Python that have a translation. The others stay in English. */
function translateMessage(text) {
  if (document.documentElement.lang === "en") return text;
  const translateClause = (clause) => {
    const [pattern, translated] = chineseMessages.find(([pattern]) => pattern.test(clause)) ?? [];
    return pattern ? translated.replace(/\{(\w+)\}/g, (_, key) => pattern.exec(clause).groups[key]) : clause;
  };
  return text.split("; ").map(translateClause).join("；");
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
  return isPlain ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

/** Formats a fraction. Only the whole is 100%. */
function percent(fraction) {
  return `${fraction > 0.99 && fraction < 1 ? 99 : figure(100 * fraction, fraction < 1 ? 2 : 3)}%`;
}
