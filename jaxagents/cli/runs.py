"""`train`, `eval`, `ask` and `export`."""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from jaxagents.config.overrides import parse_flags
from jaxagents.support.files import local_path, write_lines
from jaxagents.types.errors import UserError

_OVERRIDES = "Any config key can be set with --config.KEY=VALUE."


def register(commands: argparse._SubParsersAction) -> None:
    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary, epilog=_OVERRIDES)
        parser.set_defaults(run=run, overrides={})
        return parser

    train = command("train", _train, "Train a team, or resume its run.")
    train.add_argument("recipe", help="a name such as mhgpo:demo, or a path to a recipe")
    train.add_argument("--workdir", required=True, metavar="DIR", help="the run folder")

    train.add_argument("--distributed", action="store_true", help="this is one of several hosts")

    evaluate = command("eval", _eval, "Score a run, or an untrained recipe, on task files.")
    evaluate.add_argument("run_folder", metavar="DIR", help="a run folder or a recipe")
    evaluate.add_argument("--data", nargs="+", metavar="FILE", help="default: the run's data.eval")
    evaluate.add_argument("--limit", type=int, metavar="N", help="the first N tasks of each file")
    evaluate.add_argument("--samples", type=int, metavar="K", help="K runs a task: avg@K, pass@K")
    evaluate.add_argument("--items", metavar="FILE", help="write a line for each task")

    ask = command("ask", _ask, "Run a trained team on a question, or on a file of them.")
    ask.add_argument("run_folder", metavar="DIR")
    ask.add_argument("question", nargs="?")
    ask.add_argument("--file", metavar="FILE", help="a task file, or a .txt with a question a line")

    export = command("export", _export, "Write a run's weights as a Hugging Face model folder.")
    export.add_argument("run_folder", metavar="DIR")
    export.add_argument("out", metavar="OUT")
    export.add_argument("--role", help="whose weights, if roles have weights of their own")
    export.add_argument("--adapter", action="store_true", help="only the LoRA adapter, for peft")

    for parser in (evaluate, ask, export):
        parser.add_argument("--step", type=int, metavar="N", help="0 is the starting model")
    for parser in (train, evaluate, ask):
        parser.add_argument(
            "--trust",
            action="store_true",
            help="let another's run use the code and servers it names",
        )


def _train(args: argparse.Namespace) -> None:
    from jaxagents.config.recipes import build_config

    overrides = parse_flags(args.overrides)
    build_config(args.recipe, overrides)  # Before the slow import, so that a typo shows at once.
    with _as_one_host() if args.distributed else nullcontext():
        from jaxagents.training.stages import train

        team = train(args.recipe, args.workdir, overrides, trust=args.trust)
        print(json.dumps({"workdir": args.workdir, "step": team.step}))


@contextmanager
def _as_one_host() -> Iterator[None]:
    from jaxagents.support import hosts, progress

    hosts.connect()
    if not hosts.is_first():
        progress.silence()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, UserError | OSError | KeyboardInterrupt):
            print(progress.printable(traceback.format_exc()), end="", file=sys.stderr)
        cause = progress.printable(str(error).partition("\n")[0]) or "interrupted"
        hosts.announce_failure(cause)
        print(
            f"jaxagents: {cause}\nAll hosts stop. The same command resumes the run.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # An ordinary exit would wait minutes for the other hosts.


def _eval(args: argparse.Namespace) -> None:
    from jaxagents.config.recipes import build_config, names_recipe

    if args.limit is not None and args.limit < 1:
        raise UserError("--limit must be at least 1.")
    items_file = args.items and local_path(args.items, "--items")
    # Files that are named here are scored whole, whatever limit the run had.
    flags = {
        "data.eval_limit": args.limit or (0 if args.data else None),
        "eval.samples": args.samples,
    }
    overrides = {key: value for key, value in flags.items() if value is not None} | parse_flags(
        args.overrides
    )
    from jaxagents.config.unused import refuse_unused_servers
    from jaxagents.runs.scores import macro_mean
    from jaxagents.runs.stored_config import secrets_of
    from jaxagents.support.progress import show_scores
    from jaxagents.support.secrets import masked
    from jaxagents.training.trained import TrainedTeam, load

    if Path(args.run_folder).is_dir() or not names_recipe(args.run_folder):
        team = load(args.run_folder, overrides, step=args.step, trust=args.trust)
    elif args.step:
        raise UserError("An untrained recipe has only step 0.")
    else:
        team = TrainedTeam(build_config(args.run_folder, overrides), None, 0)
        refuse_unused_servers(team.config, overrides)
    if items_file:
        _refuse_to_overwrite(items_file, [*(args.data or ()), team.config.data.eval])
    summaries, items = [], []
    for done in team._evaluations(args.data):
        print(json.dumps(done.summary), flush=True)
        summaries.append(done.summary)
        items += masked(done.items, secrets_of(team.config))
        if items_file:
            write_lines(items_file, items)
    if len(summaries) > 1:
        show_scores(summaries, macro_mean(summaries))


def _refuse_to_overwrite(file: Path, inputs: list[Any]) -> None:
    """Only what an earlier `--items` wrote may be replaced, unless it is read now."""
    if not (file.is_file() and file.stat().st_size):
        return
    with file.open("rb") as stream:
        has_items = b'"predictions": ' in stream.readline(1 << 24)
    names = [name for one in inputs for name in (one if isinstance(one, list) else [one])]
    is_read = any(isinstance(n, str) and Path(n).is_file() and file.samefile(n) for n in names)
    in_a_run = (file.resolve().parent.parent / "metrics.jsonl").exists() and file.stem.isdecimal()
    if is_read or in_a_run or not has_items:
        raise UserError(f"--items would overwrite {file}. Name a new file.")


def _ask(args: argparse.Namespace) -> None:
    from jaxagents.training.trained import load

    if (args.question is None) == (args.file is None):
        raise UserError("Give either a question or --file.")
    if args.file is None and not args.question.strip():
        raise UserError("The question is empty.")
    team = load(args.run_folder, parse_flags(args.overrides), step=args.step, trust=args.trust)
    if args.file is not None:
        _ask_many(team, args.file)
        return
    (episode,) = team.run([args.question])
    if episode.status != "done":
        raise UserError(f"The team did not finish: {episode.error}")
    calls = [{"role": call.role, "reply": call.reply.text} for call in episode.calls]
    print(json.dumps({"question": args.question, "answer": str(episode.result), "calls": calls}))


def _ask_many(team: Any, file: str) -> None:
    """A question that the team does not finish has a null answer, and an `error`."""
    from jaxagents.data.reading import read_questions

    tasks = read_questions(file, dict(team.config.data.fields))
    for task, episode in zip(tasks, team.run(tasks), strict=True):
        done = episode.status == "done"
        result = (
            {"answer": str(episode.result)} if done else {"answer": None, "error": episode.error}
        )
        print(json.dumps({"id": task.id, "question": task.question, **result}))


def _export(args: argparse.Namespace) -> None:
    from jaxagents.training.trained import load

    team = load(args.run_folder, parse_flags(args.overrides), step=args.step)
    team.export(args.out, role=args.role, adapter=args.adapter)
    print(json.dumps({"out": args.out, "step": team.step}))
