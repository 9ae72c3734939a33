// What surrounds the board. Each part has a `node` and an `update(view)`, and gives commands through `send`.
import { button, element, fill, moveNumber } from "./dom.js";

const SIDES = ["White", "Black"];

/** The name and state of whoever sits at the top or the bottom. */
export function namePlate(top) {
  const node = element("div.plate");
  const update = ({ bottom, names, turn, person, outcome, thinking, paused }) => {
    const side = top ? 1 - bottom : bottom;
    const waiting = side === person ? "your move" : thinking ? "thinking…" : paused ? "paused" : "";
    const state = side === turn && !outcome && element("span.state", {}, waiting);
    fill(node, element(`span.disc.${SIDES[side].toLowerCase()}`), element("b", {}, names[side]), state);
  };
  return { node, update };
}

export function statusLine() {
  const node = element("div.status", { role: "status" });
  const update = ({ notice, result, outcome }) => {
    node.classList.toggle("notice", Boolean(notice));
    fill(node, notice || (outcome && [element("b", {}, result), ` ${outcome}`]));
  };
  return { node, update };
}

export function moveList(send) {
  let view = null;
  const list = element("div.moves");
  const show = (played) => send("show", { played });
  const step = (change) => show(view.shown + change);
  const back = [
    button("«", () => show(0), { "aria-label": "First position" }),
    button("‹", () => step(-1), { "aria-label": "Previous move" }),
  ];
  const forward = [
    button("›", () => step(1), { "aria-label": "Next move" }),
    button("»", () => show(Number.MAX_SAFE_INTEGER), { "aria-label": "Last move" }),
  ];
  const entry = (move, index) => {
    const ply = view.firstPly + index;
    const number = (ply % 2 === 0 || index === 0) && element("span.number", {}, moveNumber(ply));
    const current = index + 1 === view.shown && "step";
    return element("span", {}, number, button(move, () => show(index + 1), { "aria-current": current }));
  };
  const update = (next) => {
    const same = String([view?.moves, view?.shown]) === String([next.moves, next.shown]);
    view = next;
    if (same) return;
    fill(list, view.moves.map(entry));
    for (const each of back) each.disabled = view.shown === 0;
    for (const each of forward) each.disabled = view.shown === view.moves.length;
    const current = list.querySelector("[aria-current]");
    list.scrollTop = current ? current.offsetTop + current.offsetHeight - list.clientHeight : 0;
  };
  return { node: element("div.history", {}, list, element("div.stepper", {}, back, forward)), update, step };
}

export function samplingControls(send) {
  const configure = () => send("configure", { temperature: slider.valueAsNumber, legal_only: toggle.checked });
  const echo = () => fill(reading, slider.valueAsNumber.toFixed(2));
  const toggle = element("input", { type: "checkbox", role: "switch", onchange: configure });
  const slider = element("input", { type: "range", min: 0, max: 2, step: 0.05, oninput: echo, onchange: configure });
  const reading = element("span.number");
  const node = element(
    "div.sampling",
    {},
    element("label", {}, toggle, "Legal only"),
    element("label.temperature", {}, "Temperature", slider, reading),
  );
  let drawn = null;
  const update = ({ sampling }) => {
    node.hidden = !sampling;
    // Tokens that arrive while the slider is held must not put it back.
    if (!sampling || JSON.stringify(sampling) === drawn) return;
    drawn = JSON.stringify(sampling);
    slider.max = Math.max(2, sampling.temperature);
    [toggle.checked, slider.value] = [sampling.legalOnly, sampling.temperature];
    echo();
  };
  return { node, update };
}

/** A line of text that calls `submit` on Enter. Notebook hosts cannot be relied on to submit a form. */
function textField(label, placeholder, submit) {
  const onkeydown = (event) => event.key === "Enter" && submit();
  return element("input", { type: "text", "aria-label": label, placeholder, spellcheck: "false", onkeydown });
}

export function toolbar(send) {
  let view = null;
  const typed = textField("Your move", "Type a move", () => typed.value.trim() && send("move", { text: typed.value }));
  const pause = button("", () => send("pause", { paused: !view.paused }));
  const undo = button("Undo", () => send("undo"));
  const resign = button("Resign", () => send("resign"));

  const options = SIDES.map((side) => element("option", { value: side.toLowerCase() }, side));
  const color = element("select", { "aria-label": "Colour" }, options);
  const start = () => send("new_game", { color: color.value, fen: fen.value });
  const fen = textField("FEN", "Initial position, or a FEN", start);
  const setup = element("div.drawer", {}, color, fen, button("Start", start));

  const pgn = element("textarea", { readonly: true, rows: 6, "aria-label": "PGN" });
  const download = element("a", { download: "game.pgn" }, "Download");
  const saved = element("div.drawer", {}, pgn, download);

  const open = (drawer) => {
    for (const each of [setup, saved]) each.hidden = each !== drawer || !each.hidden;
    color.selectedIndex = view.person ?? view.bottom;
    if (!saved.hidden) send("export");
  };
  setup.hidden = saved.hidden = true;
  const buttons = [pause, undo, button("Flip", () => send("flip")), resign];
  buttons.push(button("New game", () => open(setup)), button("PGN", () => open(saved)));

  const update = (next) => {
    if (!saved.hidden && (next.moves.length !== view.moves.length || next.outcome !== view.outcome)) send("export");
    view = next;
    typed.hidden = resign.hidden = view.person === null;
    pause.hidden = view.person !== null && !view.paused;
    pause.textContent = view.paused ? "Resume" : "Pause";
    pause.disabled = resign.disabled = Boolean(view.outcome);
    undo.disabled = !view.moves.length && !view.outcome;
  };
  const receive = (message) => {
    if (message.done === "move") typed.value = "";
    if (message.done === "new_game") setup.hidden = true;
    if (message.pgn) {
      pgn.value = message.pgn;
      download.href = `data:application/x-chess-pgn;charset=utf-8,${encodeURIComponent(`${message.pgn}\n`)}`;
    }
  };
  return { node: element("div.tools", {}, element("div.toolbar", {}, typed, buttons), setup, saved), update, receive };
}
