"""Defines the studies: the comparisons that the docs report, all in the generated world."""

from jaxagents.cli.studies.runner import Arm


def _budget(tokens: int, eval_every: int = 0) -> dict[str, str]:
    """Returns the flags of a run that ends after sampling this many tokens, at whatever step."""
    return {"token_budget": str(tokens), "steps": "100000", "eval.every": str(eval_every)}


# Steps differ in their tokens, so each kind has the interval that gives its curve ten points.
_MHGPO = _budget(1_500_000, eval_every=12)
_MHGPO_LONG_STEPS = _budget(1_500_000, eval_every=5)
_SINGLE_AGENT = _budget(1_500_000, eval_every=8) | {"reward_options.metric": "hotpotqa_f1"}
_OPD = _budget(3_000_000)
_TWO_STAGES = _budget(6_000_000)
_TEACHER = "Stage 1"
_GAMES = _budget(100_000)
_WORKERS = _budget(700_000)
_CONTROL = {"credit.shuffle": "true"}
_AT_GRPO = {"credit.rule": "at_grpo", "branching.rule": "turnwise"}
_FOUR_UPDATES = {"learner.minibatches": "4", "steps": "60", "eval.every": "0"}

STUDIES: dict[str, list[Arm]] = {
    "branching": [
        Arm("FoF", "mhgpo:demo", _MHGPO),
        Arm("RR", "mhgpo:demo", _MHGPO | {"branching.rule": "rr"}),
        Arm("FoF (os)", "mhgpo:demo", _MHGPO_LONG_STEPS | {"branching.rule": "fof_os"}),
        Arm("IS", "mhgpo:demo", _MHGPO_LONG_STEPS | {"branching.rule": "is"}),
        Arm("Entropy", "mhgpo:demo", _budget(1_500_000, 8) | {"branching.rule": "entropy"}),
        Arm("MAPPO", "mappo:demo", _MHGPO),
        Arm("Single-agent GRPO", "search_r1:demo", _SINGLE_AGENT),
    ],
    # An arm with no stage 1 gets the tokens of both stages.
    "distillation": [
        Arm("MultiAgent-OPD", "opd:demo", _OPD, _TEACHER),
        Arm(_TEACHER, "cmas:demo", _OPD),
        Arm("C-MAS + RL", "cmas:demo", _TWO_STAGES),
        Arm("Prompted Critic", "prompted_critic:demo", _TWO_STAGES),
        Arm("No Searcher loss", "opd:demo", _OPD | {"roles.searcher.credit": "none"}, _TEACHER),
        Arm("Base model as teacher", "opd:demo", _TWO_STAGES | {"teacher.source": "start"}),
        Arm(
            "Searcher on the outcome",
            "opd:demo",
            _OPD | {"roles.searcher.credit": "outcome"},
            _TEACHER,
        ),
    ],
    "collab_credit": [
        Arm(f"{task} {rule}", f"collab_{task}:demo", {"credit.rule": rule, "eval.every": "0"})
        for task in ("writing", "coding")
        for rule in ("joint", "counterfactual", "central", "factorised")
    ],
    "losses": [
        Arm("ppo", "agentflow:demo", _FOUR_UPDATES),
        Arm("gspo", "agentflow:demo", _FOUR_UPDATES | {"loss.rule": "gspo"}),
        Arm("cispo", "agentflow:demo", _FOUR_UPDATES | {"loss.rule": "cispo"}),
        Arm("Control", "agentflow:demo", _FOUR_UPDATES | _CONTROL),
    ],
    "credit_rules": [
        Arm("outcome", "selfplay:demo", _GAMES | {"credit.rule": "outcome"}),
        Arm("dr_mas", "selfplay:demo", _GAMES | {"credit.rule": "dr_mas"}),
        Arm("gigpo", "selfplay:demo", _GAMES | {"credit.rule": "gigpo"}),
        Arm("at_grpo", "selfplay:demo", _GAMES | _AT_GRPO),
        Arm("Control", "selfplay:demo", _GAMES | _CONTROL),
    ],
    "context": [
        Arm("summarise", "diary:demo"),
        Arm("drop", "diary:demo", {"team_options.context": "drop"}),
        Arm("Control", "diary:demo", _CONTROL),
    ],
    "workers": [
        Arm("Shared outcome", "survey:demo", _WORKERS | {"reward_options.each_worker": "false"}),
        Arm("Credit for each worker", "survey:demo", _WORKERS),
        Arm("Control", "survey:demo", _WORKERS | _CONTROL),
    ],
    "baselines": [
        Arm("Direct answer", "direct_answer:demo"),
        Arm("Retrieve, then answer", "retrieve_answer:demo"),
        Arm("Search-o1", "search_o1:demo"),
        Arm("Search-R1, GRPO", "search_r1:demo"),
        Arm("Search-R1, PPO", "search_r1_ppo:demo"),
    ],
}
