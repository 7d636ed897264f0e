"""Defines `jaxagents data`, which shows how a file is read, and `jaxagents score`."""

import argparse
import io
import json
import math
import re
import statistics
import sys

from jaxagents.types.errors import UserError

_PREDICTION = ("prediction", "pred", "predicted_answer")
# JSON leaves these as they are: controls, line separators and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def register(commands: argparse._SubParsersAction) -> None:
    """Adds the commands `data` and `score` to the parser."""
    data = commands.add_parser("data", help="print each task of a data set as it is read")
    data.add_argument("file", metavar="FILE", help="a path, hf:OWNER/NAME:SPLIT or tfds:NAME")
    data.add_argument(
        "--field",
        action="append",
        default=[],
        metavar="KEY=NAME",
        help="the field that holds question, body, answers, id, passages, evidence, choices, kind "
        "or info, as a name or a path such as turns.-1.text; answer_form=label, text, index_from_0 "
        "or index_from_1; or decimal_mark=point or comma",
    )
    data.add_argument("--full", action="store_true", help="also print passages, info and gold")
    data.set_defaults(run=_print_tasks)

    score = commands.add_parser("score", help="score predictions against gold answers")
    score.add_argument("file", metavar="FILE", help="records with `prediction` and `gold`")
    score.add_argument(
        "--metric",
        choices=("squad", "hotpotqa"),
        default="squad",
        help="whose F1 to use; hotpotqa gives yes and no no partial credit (default: squad)",
    )
    score.set_defaults(run=_print_scores)


def _print_tasks(args: argparse.Namespace) -> None:
    """Prints a JSON line for each task, and on stderr how the file was read."""
    from jaxagents.data.reading import read_source
    from jaxagents.scorers.table import DEFAULT_METRIC, scorer_for

    fields = {}
    for pair in args.field:
        key, equals, name = pair.partition("=")
        if not equals:
            raise UserError(f"--field takes KEY=NAME, as in question=Frage, not {pair!r}.")
        fields[key] = name
    reading = read_source(args.file, fields)
    scorers = (
        scorer_for(task) or (DEFAULT_METRIC if task.answers else "none, so it is up to the reward")
        for task in reading.tasks
    )
    print(reading.summary(scorers), file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8 in any locale.
    for task in reading.tasks:
        shown: dict[str, object] = {
            "id": task.id,
            "question": task.question,
            "answers": task.answers,
        }
        if args.full:
            for key, passages in (("passages", task.passages), ("evidence", task.evidence)):
                shown[key] = [{"title": p.title, "text": p.text} for p in passages]
            shown |= {"info": task.info, "gold": task.gold}
        line = json.dumps(shown, default=repr, ensure_ascii=False)
        print(_UNPRINTABLE.sub(lambda char: f"\\u{ord(char[0]):04x}", line))


def _print_scores(args: argparse.Namespace) -> None:
    """Prints the mean exact match and F1 of a file of predictions, with their standard errors."""
    from jaxagents.data.formats.sources import read_records
    from jaxagents.data.tasks.answers import ANSWERS, read_answers
    from jaxagents.scorers import words

    f1 = words.hotpotqa_f1 if args.metric == "hotpotqa" else words.squad_f1
    scores: dict[str, list[float]] = {"em": [], "f1": []}
    # Beside a prediction, `correct` is a verdict on it.
    golds = ("gold", *(name for name in ANSWERS if name != "correct"))
    for record in read_records(args.file, _PREDICTION, ANSWERS):
        # An empty prediction is a wrong answer, but a record without the field is a mistake.
        if not (field := record.first_present(_PREDICTION)):
            raise record.missing("prediction")
        prediction = record.text(field)
        gold = record.first_present(golds) or "gold"
        if not (answers := read_answers(record, gold)):
            raise record.missing(gold)
        scores["em"].append(words.exact_match(prediction, answers))
        scores["f1"].append(f1(prediction, answers))
    if not (n := len(scores["em"])):
        raise UserError(f"{args.file} holds no predictions.")

    result: dict[str, object] = {"n": n}
    for name, values in scores.items():
        result[name] = statistics.fmean(values)
        result[f"{name}_se"] = math.sqrt(statistics.variance(values) / n) if n > 1 else None
    print(json.dumps(result | {"metric": args.metric}))
