// The model's turn: its likeliest moves, and each attempt token by token.
import { element, fill, moveNumber, percent } from "./dom.js";

const LEGALITY = {
  true: { name: "legal", sign: "✓", hint: "continues a legal move" },
  false: { name: "illegal", sign: "✗", hint: "continues no legal move" },
  null: { name: "reasoning", sign: "", hint: "reasoning" },
};

const visible = (text) => text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
const chosen = (step) => step.find((option) => option.chosen);
const share = (probability) => `--share: ${(100 * probability).toFixed(1)}%`;

function drawOption({ text, probability, legal, ends, chosen }) {
  const { name, sign, hint } = LEGALITY[legal];
  const title = `${JSON.stringify(text)} ${ends ? `ends the move, which is ${name}` : hint}`;
  return element(
    `div.option.${name}.${chosen ? "chosen" : ""}`,
    { style: share(probability), title },
    element("span.sign", {}, sign),
    element("span.text", {}, visible(text)),
    element("span.number", {}, percent(probability)),
  );
}

function drawStep(step, index) {
  const caption = chosen(step).ends ? "end of move" : `token ${index + 1}`;
  return element("div.step", {}, element("div.caption", {}, caption), step.map(drawOption));
}

/** Reasoning is long, so it flows as text, with each token's options in a tooltip. */
function drawReasoning(steps) {
  const word = (step) => {
    const title = step.map(({ text, probability }) => `${visible(text)}  ${percent(probability)}`).join("\n");
    return element("span", { title, style: share(1 - chosen(step).probability) }, chosen(step).text);
  };
  return steps.length > 0 && element("p.prose", {}, steps.map(word));
}

function drawAttempt({ steps, rejection, legal_only, forced }, open) {
  const remarks = [forced && "forced to answer", rejection || (legal_only && "drawn from legal tokens only")];
  const answer = steps.filter((step) => chosen(step).legal !== null);
  const written = answer.map(chosen).filter((option) => !option.ends);
  return element(
    `details.attempt.${rejection ? "rejected" : ""}`,
    { open },
    element(
      "summary",
      {},
      element("span.written", {}, written.map(({ text }) => element("code", {}, visible(text)))),
      element("span.remark", {}, remarks.filter(Boolean).join(" · ")),
    ),
    drawReasoning(steps.filter((step) => chosen(step).legal === null)),
    element("div.steps", {}, answer.map(drawStep)),
  );
}

function drawCandidates({ candidates, move }) {
  const most = candidates[0]?.probability || 1;
  return candidates.map((each) =>
    element(
      `div.candidate.${each.move === move ? "chosen" : ""}`,
      { style: share(each.probability / most) },
      element("span.text", {}, each.move),
      element("span.number", {}, percent(each.probability)),
    ),
  );
}

function drawFigure(label, text, title) {
  return element("div.figure", { title }, element("b", {}, text), element("span", {}, label));
}

function drawHeading({ name, ply, move, value, candidates, legalMass }) {
  const signed = value === null ? "–" : `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;
  return element(
    "div.heading",
    {},
    element("div.figure.subject", {}, element("b", {}, `${moveNumber(ply)} ${move ?? ""}`), element("span", {}, name)),
    candidates.length > 0 && drawFigure("legal first try", percent(legalMass), "The chance of a legal move"),
    drawFigure("value", signed, value === null ? "No value head was trained" : "The reward that the model expects"),
  );
}

export class ThoughtPanel {
  node = element("div.thought");
  #drawn = null;

  update({ thought, sampling }) {
    // Redrawing would close what the reader has opened.
    const key = JSON.stringify(thought && [thought.ply, thought.move, thought.attempts]);
    if (key === this.#drawn) return;
    this.#drawn = key;
    if (!thought) {
      const text = sampling ? "The model’s turn appears here, token by token." : "Only local models show their tokens.";
      fill(this.node, element("p.empty", {}, text));
      return;
    }
    const { attempts, mirrored, prompt } = thought;
    const scroller = element(
      "div.attempts",
      {},
      attempts.map((attempt, index) => drawAttempt(attempt, index === attempts.length - 1)),
      element("details.prompt", {}, element("summary", {}, "Prompt"), element("pre", {}, prompt)),
    );
    fill(
      this.node,
      drawHeading(thought),
      element("div.label", {}, "Likeliest moves"),
      element("div.candidates", {}, drawCandidates(thought)),
      element("div.label", {}, "Tokens", mirrored && element("span", {}, "on a mirrored board: e2 is e7")),
      scroller,
    );
    const latest = scroller.children[attempts.length - 1];
    scroller.scrollTop = latest.offsetTop + latest.offsetHeight - scroller.clientHeight;
  }
}
