"""Judging a file of answers that were logged elsewhere."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from llmenv.common.errors import InputError
from llmenv.common.files.records import Scan
from llmenv.common.files.skips import Skips
from llmenv.common.files.tables import Fields, TextTable, cell, column_key, open_table
from llmenv.common.files.text import FilePath, open_text
from llmenv.common.quoting import quote
from llmenv.common.statistics import Rate
from llmenv.games.chess.fen import parse_fen, resembles_fen
from llmenv.games.chess.replies import Reason, Verdict, judge
from llmenv.games.chess.replies.verdicts import malformed

VERDICTS = ("legal", "illegal", "ambiguous", "malformed")
_UNANSWERED = {
    "cut off": malformed("", "The reply was cut off before its answer."),
    "refused": malformed("", "The model refused to answer."),
}
"""The values of `error` that are the model's doing, and so count against it."""

# In order of preference: a raw reply outranks a move that some other harness took from it.
_FEN_COLUMNS = ("fen", "fen_before", "board_fen", "position_fen", "position", "board", "epd")
_ANSWER_COLUMNS = (
    *("answer", "reply", "response", "completion", "output"),
    *("model_answer", "model_reply", "model_response", "model_output", "raw_response", "llm_response"),
    *("prediction", "generation", "model_move", "predicted_move", "move", "san", "uci", "text"),
)


class CheckedRow(NamedTuple):
    line: int
    fen: str
    answer: str
    verdict: Verdict
    unanswered: str | None = None
    """`cut off` or `refused`, if that is why there is no answer."""

    def to_dict(self) -> dict[str, Any]:
        return {"line": self.line, "fen": self.fen, **dataclasses.asdict(self.verdict)}


@dataclass(frozen=True)
class CheckResult:
    """The verdict on every answer in a file. Failed requests and bad records are in no rate."""

    file: str
    fen_column: str
    answer_column: str
    rows: list[CheckedRow]
    failed_requests: int
    skipped: Skips

    @property
    def counts(self) -> dict[str, int]:
        """How many answers had each verdict."""
        counts: Counter[str] = Counter(row.verdict.verdict for row in self.rows)
        return {verdict: counts[verdict] for verdict in VERDICTS}

    @property
    def reasons(self) -> dict[Reason, int]:
        """How many answers failed for each reason."""
        counts = Counter(row.verdict.reason for row in self.rows)
        return {reason: counts[reason] for reason in Reason}

    @property
    def unanswered(self) -> dict[str, int]:
        """How many of the malformed answers were `cut off`, and how many `refused`."""
        return {cause: sum(row.unanswered == cause for row in self.rows) for cause in _UNANSWERED}

    @property
    def legal(self) -> Rate:
        """Legal moves, in any readable spelling."""
        return Rate(self.counts["legal"], len(self.rows))

    @property
    def standard(self) -> Rate:
        """Legal moves in standard SAN."""
        return Rate(sum(row.verdict.standard for row in self.rows), len(self.rows))

    def to_dict(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "columns": {"fen": self.fen_column, "answer": self.answer_column},
            "total": len(self.rows),
            "counts": self.counts,
            "legal": self.legal.to_dict(),
            "standard": self.standard.to_dict(),
            "reasons": self.reasons,
            **{cause.replace(" ", "_"): count for cause, count in self.unanswered.items()},
            "failed_requests": self.failed_requests,
            "skipped": self.skipped.to_dict(),
            "rows": [row.to_dict() for row in self.rows],
        }


def check(
    path: FilePath,
    *,
    fen_column: str | None = None,
    answer_column: str | None = None,
    markers: tuple[str, str] | None = None,
    strict: bool = False,
) -> CheckResult:
    """Judge the answers in a CSV, TSV or JSON Lines file that gives a FEN with each.

    Columns with usual names are found without help. `markers` are the texts around the move in a reply.
    A bad record is skipped and counted; with `strict` it raises `InputError`, as an unusable file does.
    """
    skips = Skips(strict)
    with open_text(path) as text:
        names = [name for name in (fen_column, answer_column) if name] + [*_FEN_COLUMNS, *_ANSWER_COLUMNS]
        table = open_table(text, names, _name_columns)
        if table is None:
            raise InputError(
                f"{text.name}: expected JSON Lines, or a table with 'fen' and 'answer' columns "
                "(name other columns with --fen-column and --answer-column)"
            )
        by_content = table.columns_with(resembles_fen)
        usual = (*_FEN_COLUMNS, *by_content) if len(by_content) == 1 else _FEN_COLUMNS
        fen_column = _find_column(text.name, table, "fen", fen_column, usual)
        answer_column = _find_column(text.name, table, "answer", answer_column, _ANSWER_COLUMNS)
        fen_key, answer_key = column_key(fen_column), column_key(answer_column)

        def parse(line: int, row: Fields) -> CheckedRow | None:
            if (error := cell(row, "error")) and row["error"] and not row.get(answer_key):
                if error not in _UNANSWERED:
                    return None
                fen = cell(row, fen_key)
                parse_fen(fen)
                return CheckedRow(line, fen, "", _UNANSWERED[error], error)
            for key, name in ((fen_key, fen_column), (answer_key, answer_column)):
                if key not in row:
                    raise InputError(f"the record has no {quote(name)} field")
                if isinstance(row[key], dict | list):
                    raise InputError(f"the {quote(name)} field is not text")
            fen, answer = cell(row, fen_key), cell(row, answer_key)
            return CheckedRow(line, fen, answer, judge(fen, answer, markers=markers))

        outcomes = list(Scan(table.rows, parse, "answer").parse_all(text.name, skips))
    rows = [row for row in outcomes if row]
    return CheckResult(text.name, fen_column, answer_column, rows, len(outcomes) - len(rows), skips)


def _name_columns(cells: list[str]) -> list[str] | None:
    """Names for a row with no header. Only with two cells is it plain which one is the answer."""
    if not any(map(resembles_fen, cells)):
        return None
    if len(cells) > 2:
        return [str(number) for number in range(1, len(cells) + 1)]
    return ["fen", "answer"] if resembles_fen(cells[0]) else ["answer", "fen"]


def _find_column(file: str, table: TextTable, role: str, given: str | None, usual: tuple[str, ...]) -> str:
    for name in (given,) if given else usual:
        matches = [column for column in table.columns if column_key(column) == column_key(name)]
        if len(matches) > 1:
            raise InputError(f"{file}: {len(matches)} columns are named {quote(name)}; rename all but one")
        if matches:
            return matches[0]
    found = ", ".join(map(quote, table.columns[:20]))
    raise InputError(f"{file}: no {quote(given or role)} column among {found}; choose one with --{role}-column")
