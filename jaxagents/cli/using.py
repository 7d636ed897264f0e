"""Defines the commands that use a trained team: `eval`, `ask` and `export`."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxagents.config.overrides import parse_flags
from jaxagents.support.files import local_path, write_lines
from jaxagents.types.errors import UserError

if TYPE_CHECKING:
    from jaxagents.inference.trained import TrainedTeam
    from jaxagents.types.tree import Tree

OVERRIDES = "Any config key can be set with --config.KEY=VALUE."
_FIELDS = {
    "--items": {"dataset", "id", "question", "answers", "predictions", "measures"},
    "--episodes": {"dataset", "step", "sample", "id", "question", "status", "calls", "tools"},
}
"""Every line that a flag writes has these fields, which tell its files from the user's."""


def add_step(parser: argparse.ArgumentParser) -> None:
    """Gives a command the flag `--step`."""

    def step(text: str) -> int | str:
        return text if text == "best" else int(text)

    parser.add_argument("--step", type=step, metavar="N", help="or best; 0 is the starting model")


def add_trust(parser: argparse.ArgumentParser) -> None:
    """Gives a command the flag `--trust`."""
    summary = "let another's run use the code and servers it names"
    parser.add_argument("--trust", action="store_true", help=summary)


def register(commands: argparse._SubParsersAction) -> None:
    """Adds `eval`, `ask` and `export` to the command line."""

    def command(name: str, run: Any, summary: str, folder: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary, epilog=OVERRIDES)
        parser.set_defaults(run=run, overrides={})
        parser.add_argument("run_folder", metavar="DIR", help=folder)
        add_step(parser)
        return parser

    summary = "Score a run, an untrained recipe or a comparison's best arm on task files."
    evaluate = command("eval", _eval, summary, "a run, a recipe or a comparison's folder")
    evaluate.add_argument("--data", nargs="+", metavar="FILE", help="default: the run's data.eval")
    evaluate.add_argument("--limit", type=int, metavar="N", help="the first N tasks of each file")
    evaluate.add_argument("--samples", type=int, metavar="K", help="K runs a task: avg@K, pass@K")
    evaluate.add_argument("--items", metavar="FILE", help="write a line for each task")
    evaluate.add_argument("--episodes", metavar="FILE", help="write a line for each episode")

    ask = command(
        "ask", _ask, "Run a team on a question, or on a file of them.", "a run or a recipe"
    )
    ask.add_argument("question", nargs="?")
    ask.add_argument("--info", metavar="JSON", help="the question's task.info")
    ask.add_argument("--file", metavar="FILE", help="a task file, or a .txt with a question a line")
    for parser in (evaluate, ask):
        parser.add_argument(
            "--show", action="store_true", help="print each call as text, on stderr"
        )
        add_trust(parser)

    export = command(
        "export", _export, "Write a run's weights as a Hugging Face model folder.", "a run"
    )
    export.add_argument("out", metavar="OUT")
    export.add_argument("--role", help="whose weights, if roles have weights of their own")
    export.add_argument("--adapter", action="store_true", help="only the LoRA adapter, for peft")


def _team(args: argparse.Namespace, overrides: dict[str, Any]) -> "TrainedTeam":
    from jaxagents.api import run_or_recipe

    return run_or_recipe(args.run_folder, overrides, args.step, args.trust)


def _rows(team: "TrainedTeam", trees: "list[Tree]", show: bool, scored: bool = True) -> list[dict]:
    from jaxagents.runs.logs.transcripts import as_text, episode_rows
    from jaxagents.support.progress import say

    vocabulary_of = team.rollout_config().vocabulary
    rows = [row for tree in trees for row in episode_rows(tree, vocabulary_of)]
    if show:
        for row in rows:
            say(as_text(row, scored))
    return rows


def _eval(args: argparse.Namespace) -> None:
    if args.limit is not None and args.limit < 1:
        raise UserError("--limit must be at least 1.")
    files = {flag: local_path(name, flag) for flag in _FIELDS if (name := vars(args)[flag[2:]])}
    if len({file.resolve() for file in files.values()}) < len(files):
        raise UserError("--items and --episodes need a file each.")
    # Files that are named here are scored whole, whatever limit the run had.
    flags = {
        "data.eval_limit": args.limit or (0 if args.data else None),
        "eval.samples": args.samples,
    }
    overrides = {key: value for key, value in flags.items() if value is not None}
    overrides |= parse_flags(args.overrides)
    from jaxagents.runs.logs.records import secrets_of_tools
    from jaxagents.runs.logs.scores import macro_mean
    from jaxagents.support.progress import print_json, show_scores
    from jaxagents.support.secrets import masked

    written: dict[str, list] = {flag: [] for flag in _FIELDS}
    for run_args, labels in _runs_to_score(args):
        team, summaries = _team(run_args, overrides), []
        for flag, file in files.items():
            _refuse_to_overwrite(
                flag, file, [args.data, team.config.data.eval, team.config.data.train]
            )
        for done in team.evaluations(args.data):
            print_json(labels | done.summary)
            summaries.append(done.summary)
            items = masked(done.items, secrets_of_tools(done.trees))
            written["--items"] += [labels | item for item in items]
            head = labels | {"dataset": done.summary["dataset"], "step": team.step}
            rows = _rows(team, done.trees, args.show) if args.show or args.episodes else []
            for n, row in enumerate(rows):
                written["--episodes"].append(head | {"sample": n % done.summary["samples"]} | row)
            for flag, file in files.items():
                write_lines(file, masked(written[flag]))
        if len(summaries) > 1:
            show_scores(summaries, macro_mean(summaries))


def _runs_to_score(args: argparse.Namespace) -> list[tuple[argparse.Namespace, dict[str, Any]]]:
    """Returns the arguments of each run to score, with the labels that its lines get.

    Of a comparison, only the best arm's seeds are scored, so that the test data picks nothing.
    """
    folder = Path(args.run_folder)
    if (folder / "config.json").exists() or not any(folder.glob("*/seed-*/config.json")):
        return [(args, {})]
    from jaxagents.runs.comparison.best import best_arm
    from jaxagents.support.progress import say

    if not args.data:
        raise UserError(
            "A comparison's best arm was picked on data.eval. Give --data to test it on."
        )
    step = "best" if args.step is None else args.step
    arm, runs, score, lost = best_arm(folder, step)
    outages = f", in which {lost} episodes were lost to outages" if lost else ""
    say(f"{arm} is the best arm, with {score:.3f} on its first evaluation set{outages}.")
    return [
        (
            argparse.Namespace(**vars(args) | {"run_folder": str(run.path), "step": step}),
            {"arm": arm, "seed": run.config["seed"]},
        )
        for run in runs
    ]


def _refuse_to_overwrite(flag: str, file: Path, inputs: list[Any]) -> None:
    """Refuses a file that this flag did not write, or that is among the `inputs`."""
    from jaxagents.data.ranges import without_range

    if not (file.is_file() and file.stat().st_size):
        return
    is_ours = False
    with suppress(ValueError, AttributeError), file.open("rb") as lines:
        is_ours = all(_FIELDS[flag] <= json.loads(line).keys() for line in lines)
    names = [name for data in inputs for name in (data if isinstance(data, list) else [data])]
    read = [Path(without_range(name)[0]) for name in names if isinstance(name, str)]
    is_read = any(path.is_file() and file.samefile(path) for path in read)
    in_a_run = (file.resolve().parent.parent / "config.json").exists() and file.stem.isdecimal()
    if is_read or in_a_run or not is_ours:
        raise UserError(f"{flag} would overwrite {file}. Name a new file.")


def _ask(args: argparse.Namespace) -> None:
    from jaxagents.runs.logs.records import secrets_of_tools
    from jaxagents.support.progress import print_json
    from jaxagents.support.secrets import masked
    from jaxagents.types.tree import Reward, Task, Tree

    if (args.question is None) == (args.file is None) or (args.file and args.info):
        raise UserError("Give either a question, with any --info, or --file.")
    if args.file is None and not args.question.strip():
        raise UserError("The question is empty.")
    try:
        tasks = [Task(args.question, info={**json.loads(args.info or "{}")})]
    except (ValueError, TypeError):
        raise UserError("--info must be a JSON object.") from None
    team = _team(args, parse_flags(args.overrides))
    if args.file is not None:
        from jaxagents.data.reading import read_questions

        tasks = read_questions(args.file, dict(team.config.data.fields))
    for task, episode in zip(tasks, team.run(tasks), strict=True):
        if args.show:
            episode.reward = Reward(0.0)
            _rows(team, [Tree(task, [episode])], show=True, scored=False)
        line: dict[str, Any] = {"question": task.question, "answer": str(episode.result)}
        if args.file is not None:
            line = {"id": task.id, **line}
            if episode.status != "done":
                line |= {"answer": None, "error": episode.error}
        elif episode.status != "done":
            raise UserError(f"The team did not finish: {episode.error}")
        else:
            line["calls"] = [
                {"role": call.role, "reply": call.reply.text} for call in episode.calls
            ]
        print_json(masked(line, secrets_of_tools([Tree(task, [episode])])))


def _export(args: argparse.Namespace) -> None:
    from jaxagents.api import load

    team = load(args.run_folder, parse_flags(args.overrides), step=args.step)
    team.export(args.out, role=args.role, adapter=args.adapter)
    print(json.dumps({"out": args.out, "step": team.step}))
