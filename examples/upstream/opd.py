"""MultiAgent-OPD in which only the Searcher trains, so any gain is what the teacher taught it.

jaxagents train examples/upstream/opd.py --workdir runs/up_opd \\
  --config.data.train=popqa_train.json
"""

FROZEN = {"weights": "frozen", "temperature": 0.0}
COMMON = {
    "team_options": {
        "prompts": "quoted",
        "searches": 1,
        "hits": 1,
        "candidates": 1,
        "passage_tokens": 80,
    },
    "reward_options": {"metric": "hotpotqa_f1", "format_penalty": 0.2},
    "role": {"max_prompt_tokens": 320, "max_tokens": 12, "temperature": 0.8},
    "roles.answerer": FROZEN | {"max_tokens": 8},
    "loss": {"kl": 0.0, "average": "token"},
    "optimizer": {"learning_rate": 2e-5, "warmup_steps": 2},
    "eval.sample": True,
    "checkpoint.every": 8,
}
TEACHER = {
    "team": "jaxagents.teams.hierarchy:cascade_team",
    "reward": "jaxagents.teams.hierarchy_rewards:cascade_reward",
    "rollout.tasks": 5,
    "branching.group": 6,
    "credit": {"rule": "local", "advantage": "mean"},
    "loss.drop_flat": True,
}
STUDENT = {
    "steps": 16,
    "team": "jaxagents.teams.hierarchy:leader_team",
    "reward": "jaxagents.teams.hierarchy_rewards:leader_reward",
    "team_options.waves": 1,
    "team_options.width": 1,
    "roles.leader": FROZEN | {"max_tokens": 20},
    "rollout.tasks": 5,
    "branching": {"group": 2, "roles": ["searcher"]},
    "credit.rule": "teacher",
    "teacher": {"recipe": f"{__file__}:teacher", "steps": 16},
}


def get_config(stage="student"):
    return COMMON | {"teacher": TEACHER, "student": STUDENT}[stage]
