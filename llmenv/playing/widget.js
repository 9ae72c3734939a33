// The entry point for anywidget. Python holds the game: this draws its `view` and sends it commands.
import { ChessBoard } from "./board.js";
import { moveList, namePlate, samplingControls, statusLine, toolbar } from "./controls.js";
import { element } from "./dom.js";
import { ThoughtPanel } from "./thought.js";

const STEPS = { ArrowLeft: -1, ArrowRight: 1 };

function render({ model, el }) {
  const send = (command, details = {}) => model.send({ command, ...details });
  const board = new ChessBoard((text) => send("move", { text }));
  const [above, below, status, tools] = [namePlate(true), namePlate(false), statusLine(), toolbar(send)];
  const [thought, sampling, history] = [new ThoughtPanel(), samplingControls(send), moveList(send)];

  const onkeydown = (event) => {
    if (!(event.key in STEPS) || event.target.matches("input, select, textarea")) return;
    event.preventDefault();
    board.node.focus({ preventScroll: true });
    history.step(STEPS[event.key]);
  };
  el.append(
    element(
      "div.llmenv",
      // Without this, JupyterLab would take keys pressed here for its own shortcuts.
      { "data-lm-suppress-shortcuts": "true", onkeydown },
      element("div.game", {}, above.node, board.node, below.node, tools.node, status.node),
      element("div.side", {}, element("div.card", {}, thought.node, sampling.node), history.node),
    ),
  );

  const update = () => {
    for (const part of [board, above, below, status, tools, thought, sampling, history]) part.update(model.get("view"));
  };
  update();
  model.on("change:view", update);
  model.on("msg:custom", tools.receive);
  return () => {
    model.off("change:view", update);
    model.off("msg:custom", tools.receive);
  };
}

export default { render };
