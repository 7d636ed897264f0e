"""Defines the command `signal`, which compares branching and credit rules with no training."""

import argparse
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from jaxagents.cli.reports import add_vary, varied_in
from jaxagents.cli.using import OVERRIDES, add_step, add_trust
from jaxagents.config.overrides import parse_flags
from jaxagents.types.errors import UserError

_MAY_VARY = (
    *("branching.*", "credit.*", "loss.*", "rollout.*", "critic.*", "learner.minibatches"),
    *("reward", "reward_options.*", "roles.*.credit*", "roles.*.kl"),
)
"""Any other key would change the policy or its tasks, or else would not change a gradient."""
_LEAST_BATCHES = 4
_REFERENCE_BATCHES = 2
"""All arms share the reference and its error, so it gets this many times their batches."""


def register(commands: argparse._SubParsersAction) -> None:
    """Adds `signal` to the command line."""
    summary = "Measure how much of each rule's gradient points towards a better outcome."
    parser = commands.add_parser("signal", help=summary, description=summary, epilog=OVERRIDES)
    parser.add_argument("source", metavar="SOURCE", help="a recipe, or a run")
    add_vary(parser)
    parser.add_argument("--batches", type=int, default=32, metavar="N", help="for each arm")
    add_step(parser)
    add_trust(parser)
    parser.set_defaults(run=_signal, overrides={})


def _signal(args: argparse.Namespace) -> None:
    from jaxagents.api import run_or_recipe
    from jaxagents.assembly.method import Method
    from jaxagents.cli.studies.runner import Arm, grid
    from jaxagents.config.unused import check_unused
    from jaxagents.gradients.drawing import checked_setup, draw, reference_config, warm_starts_of
    from jaxagents.gradients.estimates import pace, signal_and_alignment
    from jaxagents.inference.trained import TrainedTeam
    from jaxagents.support.progress import print_json, say, show_table

    varied = varied_in(args)
    for key in varied:
        if not any(fnmatchcase(key, pattern) for pattern in _MAY_VARY):
            raise UserError(f"`signal` cannot vary {key}. It can vary {', '.join(_MAY_VARY)}.")
    if args.batches < _LEAST_BATCHES:
        raise UserError(f"An estimate and its error need --batches of {_LEAST_BATCHES} or more.")

    def team_with(flags: Mapping[str, str]) -> TrainedTeam:
        overrides = parse_flags({**args.overrides, **flags})
        team = run_or_recipe(args.source, overrides, args.step, args.trust)
        if team.folder and not args.trust:
            team.folder.refuse_untrusted(team.config, set(overrides), training=True)
        return team

    team, setups = team_with({}), {}
    recipe = team.folder.config() if team.folder else args.source
    for arm in grid([Arm("", args.source)], varied):  # Every arm is checked before any is drawn.
        config = team_with(arm.flags).config
        check_unused(config, recipe, lambda other: Method(other).reads, bool(team.folder))
        setups[arm.name.strip() or args.source] = checked_setup(team, config)
    plain = checked_setup(team, reference_config(team.config))
    starts = warm_starts_of(team)
    reference = draw("the reference", team, starts, plain, _REFERENCE_BATCHES * args.batches, True)
    if not reference.squared_norms.any():
        raise UserError(
            "Every task's episodes had the same outcome, so there is no gradient to compare with. "
            "`jaxagents diagnose` says which roles could learn."
        )
    rows = []
    for name, setup in setups.items():
        gradients = draw(name, team, starts, setup, args.batches, False)
        row: dict[str, Any] = {"arm": name, **signal_and_alignment(gradients, reference)}
        tokens_an_update = float(gradients.tokens.mean()) / setup.config.learner.minibatches
        row |= pace(row["signal"], row["signal_se"], tokens_an_update)
        rows.append(row | {"batches": args.batches, "tokens": int(gradients.tokens.sum())})
        print_json(rows[-1])
    show_table(_as_table(rows))
    say("± is one standard error. Signal and pace are for a thousand sampled tokens.")
    if not rows[0]["reference_is_clear"]:
        say("The reference's own gradient cannot be told from noise yet. Raise --batches.")


def _as_table(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    lines = [["Arm", "Signal", "Alignment", "Pace", "Tokens"]]
    for row in rows:
        alignment = f"{row['alignment']:z.2f} ± {row['alignment_se']:.2f}"
        if not row["arm_is_clear"]:
            alignment += ", no clear gradient"
        signal, pace = (f"{row[key]:z.3g} ± {row[f'{key}_se']:.2g}" for key in ("signal", "pace"))
        lines.append([row["arm"], signal, alignment, pace, f"{row['tokens']:,}"])
    return lines
