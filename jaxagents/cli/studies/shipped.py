"""The comparisons that the docs report, all in the generated world."""

from jaxagents.cli.studies.runner import Arm


def _budget(tokens: int) -> dict[str, str]:
    """Tokens that the sampler is asked for. Steps then set no limit."""
    return {"token_budget": str(tokens), "steps": "100000", "eval.every": "0"}


_MHGPO, _OPD, _BOTH = map(_budget, (1_500_000, 3_000_000, 6_000_000))
_TEACHER = "Stage 1"
_GAMES, _CONTROL = _budget(100_000), {"credit.shuffle": "true"}
_FOUR_UPDATES = {"learner.minibatches": "4", "steps": "60", "eval.every": "0"}
_LOSSES = {
    "ppo": {},
    "gspo": {"loss.rule": "gspo"},
    "cispo": {"loss.rule": "cispo"},
}

STUDIES: dict[str, list[Arm]] = {
    "branching": [
        Arm("FoF", "mhgpo:demo", _MHGPO),
        Arm("RR", "mhgpo:demo", _MHGPO | {"branching.rule": "rr"}),
        Arm("FoF (os)", "mhgpo:demo", _MHGPO | {"branching.rule": "fof_os"}),
        Arm("IS", "mhgpo:demo", _MHGPO | {"branching.rule": "is"}),
        Arm("MAPPO", "mappo:demo", _MHGPO),
        Arm(
            "Single-agent GRPO", "search_r1:demo", _MHGPO | {"reward_options.metric": "hotpotqa_f1"}
        ),
    ],
    # An arm with no stage 1 gets the tokens of both stages.
    "distillation": [
        Arm("MultiAgent-OPD", "opd:demo", _OPD, _TEACHER),
        Arm(_TEACHER, "cmas:demo", _OPD),
        Arm("C-MAS + RL", "cmas:demo", _BOTH),
        Arm("Prompted Critic", "prompted_critic:demo", _BOTH),
        Arm("No Searcher loss", "opd:demo", _OPD | {"roles.searcher.credit": "none"}, _TEACHER),
        Arm("Base model as teacher", "opd:demo", _BOTH | {"teacher.source": "start"}),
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
        *(Arm(rule, "agentflow:demo", _FOUR_UPDATES | own) for rule, own in _LOSSES.items()),
        Arm("Control", "agentflow:demo", _FOUR_UPDATES | _CONTROL),
    ],
    "credit_rules": [
        *(
            Arm(rule, "selfplay:demo", _GAMES | {"credit.rule": rule})
            for rule in ("outcome", "dr_mas", "gigpo")
        ),
        Arm(
            "at_grpo",
            "selfplay:demo",
            _GAMES | {"credit.rule": "at_grpo", "branching.rule": "turnwise"},
        ),
        Arm("Control", "selfplay:demo", _GAMES | _CONTROL),
    ],
    "baselines": [
        Arm("Direct answer", "direct_answer:demo"),
        Arm("Retrieve, then answer", "retrieve_answer:demo"),
        Arm("Search-o1", "search_o1:demo"),
        Arm("Search-R1, GRPO", "search_r1:demo"),
        Arm("Search-R1, PPO", "search_r1_ppo:demo"),
    ],
}
