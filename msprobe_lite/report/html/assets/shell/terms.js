// Terms that explain themselves when they are pointed at, tapped, or reached with the keyboard.

const explanations = new Map();

/** Adds explanations by their terms' names. They are in English, and `translations` has their Chinese. */
function defineTerms(table) {
  for (const [name, explanation] of Object.entries(table)) explanations.set(name, explanation);
}

/** Shows its children, or else the term's name. With `label`, it is a question mark for the text beside it. */
function Term({ name, label, children }) {
  const [position, setPosition] = useState(null);
  const button = useRef();
  const id = preactHooks.useId();
  const hide = () => setPosition(null);
  const show = () => {
    const { left, top, bottom } = button.current.getBoundingClientRect();
    const vertical = bottom > innerHeight - 180 ? { bottom: `${innerHeight - top}px` } : { top: `${bottom}px` };
    setPosition({ left: `${Math.max(8, Math.min(left, innerWidth - 344))}px`, ...vertical });
  };
  useLayoutEffect(() => {
    if (!position) return;
    const hideOnEscape = (event) => event.key === "Escape" && hide();
    const listeners = new AbortController();
    addEventListener("keydown", hideOnEscape, { signal: listeners.signal });
    addEventListener("scroll", show, { signal: listeners.signal, capture: true });
    return () => listeners.abort();
  }, [!position]);
  return html`<span onMouseEnter=${show} onMouseLeave=${hide}>
    <button ref=${button} class=${label ? "term mark" : "term"} onClick=${show} onFocus=${show} onBlur=${hide}
      aria-label=${label && t("Explain: {label}", { label })} aria-describedby=${position && id}>
      ${label ? "?" : (children ?? t(name))}
    </button>
    ${position && html`<span id=${id} role="tooltip" style=${position}>${t(explanations.get(name))}</span>`}
  </span>`;
}
