"""English wording around a move: whether it is only mentioned, and which piece is said to make it."""

import re

import chess

from llmenv.games.chess.replies.continuation import WORD
from llmenv.games.chess.spelling import Spelled, parse_spelling

_REACH = 120
"""How many characters before a move can cast doubt on it."""

_THOUGHT_START = re.compile(r"(?:(?<![\d.])|(?<=[a-h][1-8]))[.!?]\s|\n|\b(?:so|therefore|thus)\b")
_CLAUSE_START = re.compile(r"[,;]|\b(?:but|however)\b")
_CONDITION = re.compile(r"\b(?:if|when|suppose|in case|unless)\b")
_DENIAL = re.compile(r"n['’]t\b|\b(?:not|cannot|never|opponent\S*|your?)\b")
_MUSING = re.compile(
    r"\b(?:no|avoid\w*|consider\w*|could|might|maybe|perhaps|about|instead of|than|or|options?|candidates?"
    r"|alternative\w*|threat\w*|played|last|previous|illegal|after)\b"
)
_REJECTION = re.compile(
    r"""[*_`"']*+
    (?: \?(?!!)
      | ,?\ ?(?:\bor\b|/)\ ?[*_`"']*+\w{0,4}(?:[a-h][1-8]|O-O)
      | \ (?:isn['’]t|doesn['’]t|can['’]t|cannot|loses|fails|hangs|blunders|might|could|was)\b
      | \ (?:is|would\ be|looks|seems)\ (?:an?\ |one\ |also\ )?
        (?:not|illegal|impossible|bad|blunder|mistake|tempting|possible|option|candidate)\b
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_SEQUEL = re.compile(r"\b(?:then|next(?! move)|later|afterwards?|once)\b")
_LIST_ITEM = re.compile(r"(?P<indent>[ \t]*+)(?:[-*•+]|\d++[.)])\ ")
_BRANCHES = re.compile(r"\b(?:candidate|option|alternative|variation)s?\b", re.IGNORECASE)
_PIECE = r"(?P<piece>pawn|knight|bishop|rook|queen|king)"
_PIECE_BEFORE = re.compile(rf"\b{_PIECE}(?:\ (?:from|on|at|move))?\ [*_`]*+\Z", re.IGNORECASE)
_PIECE_AFTER = re.compile(rf"[*_`]*+\ (?:\(|with\ (?:my|the)\ ){_PIECE}(?:\ move)?(?:[).,!]|$)", re.I | re.M)
_VICTIM = re.compile(r"\b(?:tak|captur|attack|win|pin|fork|check|defend|protect)\w*+(?:\ [\w'’]++){0,2}\ \Z", re.I)
SECOND_THOUGHT = re.compile(r"\b(?:wait|hmm+|actually|on second thought|correction)\b", re.IGNORECASE)


def doubted_before(board: chess.Board, text: str, start: int, *, labelled: bool = False) -> bool:
    """Whether the words before `start` are a condition or a denial, or are about the opponent.

    Before a label such as `the best move is`, words like `considering the options` cast no doubt.
    """
    thought = _THOUGHT_START.split(text[max(0, start - _REACH) : start])[-1]
    clause = _CLAUSE_START.split(thought.lower())[-1]
    last_words = " ".join(clause.split()[-4:])
    return bool(
        _CONDITION.search(thought.lower())
        or _looks_ahead(board, thought)
        or _DENIAL.search(last_words if labelled else clause)
        or chess.COLOR_NAMES[not board.turn] in last_words
        or (not labelled and (_MUSING.search(clause) or in_side_line(text, start)))
    )


def in_side_line(text: str, start: int) -> bool:
    """Whether `start` is in a later step of a plan, in a nested list item, or in an item under some candidates."""
    before = text[max(0, start - 5 * _REACH) : start]
    item = _LIST_ITEM.match(before.rpartition("\n")[2])
    thought = _THOUGHT_START.split(before[-_REACH:])[-1]
    return bool(_SEQUEL.search(thought.lower()) or (item and (item["indent"] or _BRANCHES.search(before))))


def named_piece(text: str, word: str) -> chess.PieceType | None:
    """The piece that is said to make the move where `word` last occurs, as in `bishop g1 to f3`."""
    if not word or (start := text.rfind(word)) < 0:
        return None
    before = text[max(0, start - _REACH) : start]
    named = _PIECE_BEFORE.search(before)
    if not named or _VICTIM.search(before[: named.start()]):
        named = _PIECE_AFTER.match(text, start + len(word))
    return chess.PIECE_NAMES.index(named["piece"].lower()) if named else None


def doubted_after(text: str, end: int) -> bool:
    """Whether the words after a move question it, reject it, or offer another."""
    return _REJECTION.match(text, end) is not None


def _looks_ahead(board: chess.Board, thought: str) -> bool:
    """Whether the words say `after` some move that the board does not show to have been played."""
    _, *after = re.split(r"\b[Aa]fter\b", thought, maxsplit=1)
    moves = [move for word in re.findall(WORD, "".join(after)) if (move := parse_spelling(word))]
    if not moves or not isinstance(last := moves[-1], Spelled):
        return False
    piece = board.piece_at(last.target)
    return not piece or piece.color == board.turn or last.piece not in (None, piece.piece_type)
