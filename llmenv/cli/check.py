"""Judge answers logged elsewhere, from a CSV or JSON Lines file with a FEN and an answer."""

import argparse
import json
from typing import TYPE_CHECKING

from llmenv.common.errors import InputError

if TYPE_CHECKING:
    from llmenv.games.chess.checking import CheckResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="CSV, TSV or JSON Lines; plain or compressed")
    parser.add_argument("--fen-column", metavar="NAME", help="the column with the position, if not a usual one")
    parser.add_argument("--answer-column", metavar="NAME", help="the column with the reply, if not a usual one")
    parser.add_argument("--answer", metavar="TEMPLATE", help="how replies mark the move, as 'I choose {move}!'")
    parser.add_argument("--show", type=int, default=10, metavar="N", help="failed answers to list (default: 10)")
    parser.add_argument("--strict", action="store_true", help="stop at a bad record instead of skipping it")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every row")


def run(args: argparse.Namespace) -> None:
    from llmenv.games.chess.checking import check

    if args.show < 0:
        raise InputError(f"--show must be 0 or more, not {args.show}")
    result = check(
        args.file,
        fen_column=args.fen_column,
        answer_column=args.answer_column,
        markers=None if args.answer is None else _markers(args.answer),
        strict=args.strict,
    )
    if args.json:
        print(json.dumps(result.to_dict()))
    else:
        _print(result, args.show)


def _markers(template: str) -> tuple[str, str]:
    if template.count("{move}") != 1:
        raise InputError("--answer must contain {move} once, as in 'I choose {move}!'")
    before, _, after = template.partition("{move}")
    return before, after


def _print(result: "CheckResult", show: int) -> None:
    from rich.console import Console

    from llmenv.common.quoting import printable, quote
    from llmenv.common.result_table import ResultTable
    from llmenv.common.statistics import Rate

    console = Console(markup=False, emoji=False, highlight=False)
    total = len(result.rows)
    columns = f"columns {quote(result.fen_column)} and {quote(result.answer_column)}"
    noun = "answer" if total == 1 else "answers"
    console.print(f"{result.file}: {total:,} {noun} ({columns})", soft_wrap=True)

    rates = {"legal": result.legal, "  in standard SAN": result.standard}
    rates["illegal"] = Rate(result.counts["illegal"], total)
    for reason, count in result.reasons.items():
        if reason in result.counts:
            rates[reason] = Rate(count, total)
        elif count:
            rates[f"  {reason}"] = Rate(count, total)
    rates |= {f"  {cause}": Rate(count, total) for cause, count in result.unanswered.items() if count}
    rows = [
        [name, f"{rate.successes:,}", f"{rate.value or 0:.1%}", "{:.1%}–{:.1%}".format(*rate.interval)]
        for name, rate in rates.items()
    ]
    if total:
        console.print("", ResultTable(["Verdict", "Answers", "Share", "95% interval"], rows), "")

    failed = [row for row in result.rows if row.verdict.reason]
    if failed and show:
        rows = [[str(row.line), printable(row.verdict.text[:20]), row.verdict.explanation] for row in failed[:show]]
        console.print(ResultTable(["Line", "Move", "Why it fails"], rows, left=(1, 2)), "")
        if len(failed) > show:
            console.print(f"{len(failed) - show:,} more failed: see them with --show N or --json.")
    if result.failed_requests:
        console.print(f"Failed requests, left out of every rate: {result.failed_requests:,}")
    if result.skipped.count:
        console.print(result.skipped.summary(), soft_wrap=True)
