// The board: pieces to click or drag, the promotion picker, and arrows for the model's likeliest moves.
import { button, element, fill, percent } from "./dom.js";

const FILES = "abcdefgh";
const SQUARES = [..."87654321"].flatMap((rank) => [...FILES].map((file) => file + rank));
const PROMOTIONS = { q: "queen", n: "knight", r: "rook", b: "bishop" };
const LEAST_ARROW = 0.04; // Relative to the likeliest move.
const DRAG_FROM = 4; // Pixels.

export class ChessBoard {
  #view = null;
  #selected = null;
  #press = null;
  #sent = null; // The move that was made here, which needs no animation when it comes back.
  #squares = new Map(SQUARES.map((name) => [name, element("div.square", { "data-square": name })]));
  #grid = element("div.squares");
  #arrows = element("svg.arrows", { viewBox: "0 0 8 8" });
  #overlay = element("div.overlay", { hidden: true, onclick: () => this.#closePicker() });
  #onMove;

  /** `onMove` gets a move in UCI. It may be illegal: Python says why. */
  constructor(onMove) {
    this.#onMove = onMove;
    this.node = element("div.board", { tabindex: 0, "aria-label": "Chess board" });
    this.node.append(this.#grid, this.#arrows, this.#overlay);
    this.node.addEventListener("keydown", (event) => event.key === "Escape" && this.#closePicker());
    this.#grid.addEventListener("pointerdown", (event) => this.#down(event));
    this.#grid.addEventListener("pointermove", (event) => this.#drag(event));
    this.#grid.addEventListener("pointerup", (event) => this.#up(event));
    this.#grid.addEventListener("pointercancel", () => this.#release());
  }

  update(view) {
    const [before, sent] = [this.#view, this.#sent];
    [this.#view, this.#sent] = [view, null];
    if (sent || view.fen !== before?.fen || view.bottom !== before.bottom || !view.legal.length) {
      [this.#selected, this.#press, this.#overlay.hidden] = [null, null, true];
    }
    if (sent || view.fen !== before?.fen || view.bottom !== before.bottom) this.#drawPieces();
    if (before && view.shown === before.shown + 1 && view.last !== sent) this.#slide(view.last);
    this.#mark();
    this.#drawArrows();
  }

  /** A square's column and row on the screen. */
  #place(name) {
    const [file, rank] = [FILES.indexOf(name[0]), name[1] - 1];
    return this.#view.bottom ? [7 - file, rank] : [file, 7 - rank];
  }

  #squareAt(event) {
    const box = this.#grid.getBoundingClientRect();
    const column = Math.floor((8 * (event.clientX - box.left)) / box.width);
    const row = Math.floor((8 * (event.clientY - box.top)) / box.height);
    return SQUARES.find((name) => String(this.#place(name)) === String([column, row]));
  }

  #pieceOn(name) {
    return this.#squares.get(name).querySelector(".piece");
  }

  #drawPieces() {
    for (const [name, square] of this.#squares) {
      const [column, row] = this.#place(name);
      const piece = this.#view.pieces[name];
      square.classList.toggle("dark", (column + row) % 2 === 1);
      fill(
        square,
        column === 0 && element("span.rank", {}, name[1]),
        row === 7 && element("span.file", {}, name[0]),
        piece && element("div.piece", { "data-piece": piece }),
      );
    }
    const order = this.#view.bottom ? [...SQUARES].reverse() : SQUARES;
    fill(this.#grid, order.map((name) => this.#squares.get(name)));
  }

  #mark() {
    const { legal, last, check } = this.#view;
    for (const [name, square] of this.#squares) {
      square.classList.toggle("last", name === last?.slice(0, 2) || name === last?.slice(2, 4));
      square.classList.toggle("check", name === check);
      square.classList.toggle("selected", name === this.#selected);
      square.classList.toggle("movable", this.#isOwn(name));
      square.classList.toggle("target", legal.some((move) => move.startsWith(this.#selected + name)));
    }
  }

  #slide(move) {
    if (!move || matchMedia("(prefers-reduced-motion: reduce)").matches) return;
    const [[x0, y0], [x1, y1]] = [this.#place(move.slice(0, 2)), this.#place(move.slice(2, 4))];
    const frames = { translate: [`${100 * (x0 - x1)}% ${100 * (y0 - y1)}%`, "0 0"], zIndex: [3, 3] };
    this.#pieceOn(move.slice(2, 4))?.animate(frames, { duration: 180, easing: "ease-out" });
  }

  #drawArrows() {
    const thought = this.#view.thought;
    const candidates = thought?.fresh ? thought.candidates : [];
    const drawn = candidates.filter((each) => each.probability > LEAST_ARROW * candidates[0].probability);
    const arrow = ({ move, plain, probability }) => {
      const [[x0, y0], [x1, y1]] = [this.#place(plain.slice(0, 2)), this.#place(plain.slice(2, 4))];
      const share = probability / candidates[0].probability;
      const [length, half] = [Math.hypot(x1 - x0, y1 - y0) - 0.12, 0.035 + 0.06 * share];
      const [neck, wing] = [length - 0.2 - 1.6 * half, 0.09 + 1.6 * half];
      const upper = [[0.2, half], [neck, half], [neck, wing]];
      return element("polygon", {
        points: [...upper, [length, 0], ...upper.map(([x, y]) => [x, -y]).reverse()].join(" "),
        transform: `translate(${x0 + 0.5} ${y0 + 0.5}) rotate(${(Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI})`,
        opacity: 0.35 + 0.4 * share,
        "aria-label": `${move} ${percent(probability)}`,
      });
    };
    fill(this.#arrows, drawn.map(arrow).reverse());
  }

  #isOwn(name) {
    const { pieces, legal, turn } = this.#view;
    return legal.length > 0 && name in pieces && (pieces[name] === pieces[name].toLowerCase()) === (turn === 1);
  }

  #down(event) {
    const name = this.#squareAt(event);
    if (event.button !== 0 || !name) return;
    if (this.#isOwn(name)) {
      this.#press = { name, x: event.clientX, y: event.clientY, again: name === this.#selected, dragged: false };
      this.#selected = name;
      this.#grid.setPointerCapture(event.pointerId);
      this.#mark();
    } else if (this.#selected) {
      this.#press = { name: this.#selected, aimed: true };
    }
  }

  #drag(event) {
    const press = this.#press;
    if (!press || press.aimed) return;
    press.dragged ||= Math.hypot(event.clientX - press.x, event.clientY - press.y) > DRAG_FROM;
    if (!press.dragged) return;
    const [piece, box] = [this.#pieceOn(press.name), this.#squares.get(press.name).getBoundingClientRect()];
    piece.classList.add("dragged");
    piece.style.translate = `${event.clientX - box.x - box.width / 2}px ${event.clientY - box.y - box.height / 2}px`;
  }

  #up(event) {
    const [press, name] = [this.#press, this.#squareAt(event)];
    if (!press) return;
    this.#release();
    if (name && name !== press.name) this.#choose(press.name, name);
    else if (press.again && !press.dragged) this.#selected = null;
    this.#mark();
  }

  #release() {
    const piece = this.#press && this.#pieceOn(this.#press.name);
    piece?.classList.remove("dragged");
    piece?.style.removeProperty("translate");
    this.#press = null;
  }

  #choose(from, to) {
    this.#selected = null;
    if (this.#view.legal.includes(`${from}${to}q`)) this.#openPicker(from, to);
    else this.#submit(from + to);
  }

  #submit(move) {
    if (this.#view.legal.includes(move)) {
      // Show the move at once, however far away the kernel is.
      const [piece, to] = [this.#pieceOn(move.slice(0, 2)), move.slice(2, 4)];
      this.#pieceOn(to)?.remove();
      this.#squares.get(to).append(piece);
      [this.#view, this.#sent] = [{ ...this.#view, legal: [] }, move];
    }
    this.#onMove(move);
  }

  #openPicker(from, to) {
    const [column, row] = this.#place(to);
    const choices = Object.entries(PROMOTIONS).map(([letter, name]) =>
      button("", () => this.#submit(from + to + letter), {
        "data-piece": this.#view.turn ? letter : letter.toUpperCase(),
        "aria-label": `Promote to ${name}`,
      }),
    );
    const style = `left: ${12.5 * column}%; flex-direction: ${row ? "column-reverse" : "column"}`;
    fill(this.#overlay, element("div.picker", { style }, choices));
    this.#overlay.hidden = false;
    choices[0].focus({ preventScroll: true });
  }

  #closePicker() {
    this.#overlay.hidden = true;
  }
}
