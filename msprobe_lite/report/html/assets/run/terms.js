// The names and the explanations of a run's terms.

function phaseName(phase) {
  const names = { forward: t("forward"), backward: t("backward"), recompute: t("recompute"), optimizer: t("optimizer") };
  return Object.hasOwn(names, phase) ? names[phase] : phase;
}

/** Returns the name of a `CallKind`. Each kind is also a term. */
function kindName(kind) {
  return {
    operator: t("operator"),
    upstream: t("mindstudio-probe call"),
    collective: t("collective"),
    function: t("watched function"),
    sweep_case: t("sweep case"),
    unseen_work: t("unseen work"),
    step_check: t("check of a step"),
    compiled_graph: t("compiled graph"),
    graph_replay: t("graph replay"),
    triton_launch: t("Triton launch"),
    extension: t("extension kernel"),
    invariant: t("invariant"),
    diagnosis: t("diagnosis"),
  }[kind];
}

defineTerms({
  "operator": "One of torch's operators. Its call is recomputed in fp64, from the inputs that it really had.",
  "upstream": "An API call that a mindstudio-probe client sent. It is recomputed from its inputs.",
  "collective": "An exchange between ranks, such as an all-reduce. Each rank's result is compared with what all ranks' inputs give.",
  "function": "A function under msprobe_lite.watch. Its results are compared with those of your reference.",
  "sweep_case": "One call of a sweep, with generated inputs.",
  "unseen_work": "Work that was noticed, but whose calls could not be captured.",
  "step_check": "A check of a whole step, such as that its loss and its gradients are finite.",
  "compiled_graph": "Code from torch.compile. Its results are compared with those of the same graph in eager mode and in fp64.",
  "graph_replay": "A replay of a CUDA or NPU graph. Its results are compared with those of the same calls in eager mode.",
  "triton_launch": "A launch of a Triton kernel. Its results are compared with those of Triton's interpreter, or of your reference.",
  "extension": "A kernel that is called outside torch's dispatcher. Its results are compared with those of your reference.",
  "invariant": "Something that holds in every healthy run, such as that the copies of a weight stay equal on all ranks.",
  "diagnosis": "A cause that msprobe-lite diagnose found by running your command again with one thing changed.",
  "verdict": "error: the result is wrong. Warning: it is suspicious, but not proven wrong. accepted: an error that the config lists as a known issue. SKIP: the call could not be checked.",
  "gap": "Work that computes and has no verdict. A run with a gap is never called clean.",
  "bound": "The bound is the largest error that rounding can explain in a correct kernel. An output that uses more than 100% of it is wrong.",
  "reference": "The correct result, computed from the same inputs. For floating-point arithmetic it is computed in fp64.",
  "ULP": "Unit in the last place: the distance between two neighboring values of the output's dtype. Correct rounding errs by at most half a ULP.",
  "typical value": "The largest error, divided by the root mean square of the tensor's expected values.",
  "unbounded error": "The error has no finite size: a NaN or an infinity is in the wrong place, or only zeros were expected.",
  "call site": "One place in a step where an operator is called with certain dtypes and shapes. Those of the checked steps are counted.",
  "first step's call sites": "How many of the module's calls were checked in the first checked step, out of all that it made in that step.",
  "signature": "An operator with the dtypes, shapes and layouts of its arguments. Calls with one signature usually run the same kernel.",
  "window": "A part of a step in which calls are checked. It moves from step to step, so that checking stays cheap.",
  "sampled": "Chosen to be checked. By default only some calls are, so that checking takes little of the run's time.",
  "longest pause": "The most steps in a row in which one rank checked no call of this module, or of one module inside it.",
  "rule": "The way in which an output is judged. It depends on the operator and the dtype.",
  "rule bound": "Every element must be within the error that rounding can explain, and the errors must have no common bias.",
  "rule exact": "Every element must equal the expected value, since the operator does no arithmetic that rounds freely.",
  "rule layout": "The output must have the correct shape and dtype.",
  "rule tolerance": "The output passed only by the tolerance in your config.",
  "rule tied indices": "Each index must point at a correct value. If several values are equal, any of them is correct.",
  "rule factors": "The product of the factors must give the input back.",
  "rule random": "The random numbers must fit their distribution, and must not repeat.",
  "rule collective": "Each rank must receive what the inputs of all ranks give.",
  "rule unchanged": "The call must not change this input, or the memory beside its output.",
  "rule shadow": "The error must be within what other runs of the same work show.",
  "rule addresses": "The call must use no memory that was freed, or that lies outside its tensors.",
});
