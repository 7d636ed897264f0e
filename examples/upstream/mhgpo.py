"""MHGPO's team with a frozen Answerer that reads one passage, so any gain is the other roles'.

jaxagents train examples/upstream/mhgpo.py --workdir runs/up_mhgpo \\
  --config.data.train=[popqa_train.json,hotpotqa_train.json] --config.data.weights=[2,1]
"""


def get_config():
    return {
        "steps": 24,
        "team": "jaxagents.teams.search:search_team",
        "team_options": {
            "prompts": "quoted",
            "queries": 1,
            "hits": 3,
            "pick": 1,
            "passage_tokens": 80,
        },
        "reward": "jaxagents.teams.search:search_reward",
        "reward_options.answer_penalty": 0.0,
        "role": {"max_prompt_tokens": 320, "temperature": 0.8},
        "roles": {
            "rewriter.max_tokens": 16,
            "reranker": {"max_prompt_tokens": 192, "max_tokens": 96},
            # Greedy, so that it adds no noise to the other roles' groups.
            "answerer": {"weights": "frozen", "temperature": 0.0, "max_tokens": 8},
        },
        "rollout.tasks": 6,
        "branching": {"rule": "fof", "group": 8},
        "credit": {"rule": "backward", "advantage": "mean"},
        "loss": {"kl": 0.0, "drop_flat": True, "average": "token"},
        "optimizer": {"learning_rate": 2e-5, "warmup_steps": 4, "decay_steps": 70},
        "eval.sample": True,
        "checkpoint.every": 12,
    }
