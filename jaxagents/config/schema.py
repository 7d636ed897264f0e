"""Every config key, with its default, meaning, range and behaviour on a resume.

To add a key, add it to `KEYS`, read it where it is needed, and give it a row in
docs/configuration.md. A test prints the row to add. Runs that were stored without the key get its
default, so the default must do what the code did before.
"""

from copy import deepcopy
from functools import lru_cache
from typing import Any

from jaxagents.config.keys import (
    ABOVE_ZERO,
    ANY_NUMBER,
    AUTO,
    BELOW_ONE,
    UP_TO_ONE,
    Key,
    Range,
    Trait,
)

MAY_CHANGE, CHANGES_SCORES = Trait.MAY_CHANGE, Trait.CHANGES_SCORES
FUNCTION, DATA, PATH = Trait.FUNCTION, Trait.DATA, Trait.PATH

_MATRICES = ("q", "k", "v", "o", "gate", "up", "down")
_REQUEST_FIELDS = ("max_tokens", "temperature", "seed")

_RUN = {
    "seed": Key(0, "Decides the order of tasks and every draw", traits=CHANGES_SCORES),
    "steps": Key(100, "How many steps the run takes", traits=MAY_CHANGE),
    "token_budget": Key(0, "Ends the run after so many prompt and reply tokens", traits=MAY_CHANGE),
    "team": Key("", "The team's function", traits=FUNCTION),
    "team_options": Key({}, "The team's keyword arguments", traits=CHANGES_SCORES),
    "tools": Key([], "The tools that a model may choose"),
    "tool_options.NAME": Key({}, "One tool's settings", traits=CHANGES_SCORES),
    "reward": Key(
        "jaxagents.teams.answers:answer_reward", "The reward's function", traits=FUNCTION
    ),
    "reward_options": Key({}, "The reward's keyword arguments", traits=CHANGES_SCORES),
    "redact": Key([], "Config keys and environment variables that are secret", traits=MAY_CHANGE),
}

_MODEL = {
    "model.name": Key("HuggingFaceTB/SmolLM2-135M-Instruct", "The model to train", traits=PATH),
    "model.dtype": Key(
        AUTO, "The compute type", (AUTO, "float32", "bfloat16", "float16"), CHANGES_SCORES
    ),
    "model.replay_routing": Key(True, "Sends each token to the experts that the sampler chose"),
    "lora.rank": Key(0, "Trains LoRA adapters of this rank in place of the weights"),
    "lora.alpha": Key(16.0, "Scales the adapters, by alpha over the rank", ABOVE_ZERO),
    "lora.targets": Key(list(_MATRICES), "The matrices that get adapters", (*_MATRICES, "experts")),
}

_DATA = {
    # The training data may move, as a resume compares it by its content.
    "data.train": Key("", "The training tasks", traits=PATH | DATA | MAY_CHANGE),
    "data.eval": Key("", "The held-out tasks", traits=PATH | DATA | MAY_CHANGE),
    "data.eval_limit": Key(0, "Scores only so many tasks of each set", traits=MAY_CHANGE),
    "data.weights": Key(
        [], "How training sets are mixed", traits=FUNCTION | DATA, type=list[float]
    ),
    "data.fields": Key({}, "Says which fields of a file make a task"),
    "data.corpus": Key("", "What `team.search` searches", traits=PATH | DATA),
    "data.encoder": Key("", "The embedding model for dense search"),
}

# `role.KEY` is what all roles have in common. `roles.NAME.KEY` sets it for one of them.
_ROLES = {
    "role.system": Key("", "A system prompt", traits=CHANGES_SCORES),
    "role.temperature": Key(1.0, "The temperature of its replies", traits=CHANGES_SCORES),
    "role.top_p": Key(1.0, "Draws only from this much probability", UP_TO_ONE, CHANGES_SCORES),
    "role.top_k": Key(0, "Draws only from so many tokens", traits=CHANGES_SCORES),
    "role.max_tokens": Key(128, "The longest reply", ABOVE_ZERO, CHANGES_SCORES),
    "role.max_prompt_tokens": Key(1024, "The longest prompt", ABOVE_ZERO, CHANGES_SCORES),
    "role.weights": Key(
        "policy",
        "The weights that it runs on",
        ("policy", "adapter", "frozen", "earlier", "endpoint"),
        CHANGES_SCORES,
    ),
    "role.chat": Key(True, "Sends prompts through the chat template", traits=CHANGES_SCORES),
    "role.template_args": Key({}, "The chat template's arguments", traits=CHANGES_SCORES),
    "role.ignore_eos": Key(False, "Gives every reply the full length", traits=CHANGES_SCORES),
    "role.model": Key("", "A model of its own, or an endpoint's", traits=CHANGES_SCORES),
    "role.url": Key("", "An endpoint's address", traits=CHANGES_SCORES | MAY_CHANGE),
    "role.key_variable": Key(
        "", "The environment variable with an endpoint's key", traits=CHANGES_SCORES | MAY_CHANGE
    ),
    "role.request_fields": Key(
        list(_REQUEST_FIELDS),
        "What an endpoint is sent besides the model and the messages",
        (*_REQUEST_FIELDS, "max_completion_tokens"),
        CHANGES_SCORES | MAY_CHANGE,
    ),
    "roles.NAME.kl": Key(0.0, "One role's own `loss.kl`", traits=CHANGES_SCORES),
    "roles.NAME.credit": Key("", "One role's own `credit.rule`", traits=FUNCTION | CHANGES_SCORES),
    "roles.NAME.credit_options": Key({}, "One role's own `credit.options`", traits=CHANGES_SCORES),
    "roles.NAME.learning_rate": Key(
        0.0, "The rate of weights that one role has to itself", ABOVE_ZERO, CHANGES_SCORES
    ),
}

_ROLLOUT = {
    "rollout.tasks": Key(8, "The tasks in a step", ABOVE_ZERO),
    "rollout.tool_timeout": Key(
        120.0, "Seconds for each try of a tool or a reward", ABOVE_ZERO, MAY_CHANGE | CHANGES_SCORES
    ),
    "rollout.max_calls": Key(
        256, "The most calls and tool uses in a scope", ABOVE_ZERO, CHANGES_SCORES
    ),
    "rollout.max_episode_calls": Key(
        10_000, "The most model calls in a whole episode", ABOVE_ZERO, CHANGES_SCORES
    ),
    "rollout.failure_reward": Key(
        0.0, "The most that a failed episode scores", ANY_NUMBER, CHANGES_SCORES
    ),
    "rollout.max_excluded": Key(
        0.5, "The share of episodes that outages may take", traits=MAY_CHANGE
    ),
    "rollout.overlap": Key(False, "Decodes while slow tools run", traits=MAY_CHANGE),
    "rollout.lag": Key(0, "How many later steps are sampled during an update"),
    "rollout.refill": Key(False, "Replaces trees whose rewards are all equal"),
    "rollout.refill_rounds": Key(
        4, "The most refills in a step", ABOVE_ZERO, needs="rollout.refill"
    ),
    "rollout.overlong_buffer": Key(0, "Penalises a reply in the last so many tokens of its limit"),
    "rollout.overlong_penalty": Key(
        1.0, "That penalty at the limit", needs="rollout.overlong_buffer"
    ),
    "rollout.earlier_every": Key(
        25, "Steps between opponent snapshots", ABOVE_ZERO, needs="earlier"
    ),
    "branching.rule": Key("fof", "Decides where a tree forks", traits=FUNCTION),
    "branching.options": Key({}, "The branching rule's keyword arguments"),
    "branching.group": Key(4, "The branches at a fork", ABOVE_ZERO),
    "branching.roles": Key([], "The roles, in the order in which the team calls them"),
    "branching.probabilities": Key(
        [], "The chance of a fork at each role", type=list[float], needs="probabilities"
    ),
    "branching.factors": Key(
        [], "The branches at each later role", type=list[int], needs="factors"
    ),
}

_CREDIT = {
    "credit.rule": Key("outcome", "Turns rewards into advantages", traits=FUNCTION),
    "credit.options": Key({}, "The credit rule's keyword arguments"),
    "credit.advantage": Key(
        "zscore", "How a group is compared", ("zscore", "mean", "leave_one_out"), needs="estimator"
    ),
    "credit.shuffle": Key(False, "Deals each step's rewards out at random, as a control"),
    "teacher.source": Key("", "The teacher's weights", traits=PATH),
    "teacher.recipe": Key("", "A recipe that is trained first, to be the teacher"),
    "teacher.steps": Key(100, "The steps of that recipe", needs="teacher"),
    "critic.learning_rate": Key(1e-5, "The critic's peak rate", needs="critic"),
    "critic.clip": Key(0.2, "How far a value may move in a step", ABOVE_ZERO, needs="critic"),
}

_LEARNING = {
    "loss.rule": Key("ppo", "The policy's loss", traits=FUNCTION),
    "loss.options": Key({}, "The loss rule's keyword arguments"),
    "loss.average": Key(
        "role", "The unit that the loss is a mean over", ("token", "call", "episode", "role")
    ),
    "loss.clip_low": Key(0.2, "Clips the probability ratio this far below 1", BELOW_ONE),
    "loss.clip_high": Key(0.2, "Clips the probability ratio this far above 1"),
    "loss.dual_clip": Key(
        0.0,
        "Bounds the ratio of a negative advantage",
        Range("above 1, or 0 for off", lambda number: number > 1 or number == 0),
    ),
    "loss.kl": Key(0.001, "The KL term's coefficient"),
    "loss.kl_estimator": Key("k3", "How the KL is estimated", ("k1", "k2", "k3")),
    "loss.anchor": Key("start", "The KL term's reference", ("start", "teacher")),
    "loss.entropy": Key(0.0, "The coefficient of an entropy bonus"),
    "loss.importance_cap": Key(AUTO, "Caps the weights of importance sampling", type=float),
    "loss.drop_flat": Key(False, "Leaves out groups that have no advantage"),
    "learner.minibatches": Key(1, "Splits a batch into so many updates", ABOVE_ZERO),
    "learner.epochs": Key(1, "The passes over a batch", ABOVE_ZERO),
    "optimizer.rule": Key("adamw", "The optimizer", traits=FUNCTION),
    "optimizer.options": Key({}, "The optimizer's keyword arguments"),
    "optimizer.learning_rate": Key(1e-5, "The peak rate"),
    "optimizer.warmup_steps": Key(0, "The rate rises in a line over so many steps"),
    "optimizer.decay_steps": Key(0, "The rate then falls by a cosine to a tenth"),
    "optimizer.beta1": Key(0.9, "The decay of the first moment", BELOW_ONE),
    "optimizer.beta2": Key(0.999, "The decay of the second moment", BELOW_ONE),
    "optimizer.eps": Key(1e-8, "Keeps the optimizer from dividing by zero", ABOVE_ZERO),
    "optimizer.weight_decay": Key(0.0, "The decoupled weight decay"),
    "optimizer.max_grad_norm": Key(1.0, "Clips the gradient to this norm"),
}

_WARM_START = {
    "warm_start.source": Key("", "The demonstrations", traits=FUNCTION | DATA | PATH),
    "warm_start.tasks": Key(
        "", "The tasks that a function demonstrates", traits=DATA | PATH, needs="warm_start.steps"
    ),
    "warm_start.steps": Key(0, "The supervised updates before step 0"),
    "warm_start.eval": Key("", "Chats whose loss is logged", traits=PATH, needs="warm_start.steps"),
    "warm_start.batch": Key(16, "The examples in an update", ABOVE_ZERO, needs="warm_start.steps"),
    "warm_start.learning_rate": Key(1e-5, "The warm start's peak rate", needs="warm_start.steps"),
    "warm_start.seed": Key(0, "Decides the order of examples", needs="warm_start.steps"),
}

_EVAL_OPTION = MAY_CHANGE | CHANGES_SCORES
_RECORDS = {
    "eval.every": Key(0, "Steps between evaluations", traits=MAY_CHANGE, needs="data.eval"),
    "eval.patience": Key(
        0, "Ends the run after so many evaluations with no gain", traits=MAY_CHANGE
    ),
    "eval.samples": Key(1, "The episodes for each task", ABOVE_ZERO, _EVAL_OPTION),
    "eval.sample": Key(False, "Samples even a task's only episode", traits=_EVAL_OPTION),
    "eval.team_options": Key({}, "The team's options outside training", traits=_EVAL_OPTION),
    "eval.reward_options": Key({}, "The reward's options outside training", traits=_EVAL_OPTION),
    "checkpoint.every": Key(25, "Steps between checkpoints", traits=MAY_CHANGE),
    "checkpoint.keep": Key(2, "How many of the latest are kept", ABOVE_ZERO, MAY_CHANGE),
    "log.episodes_every": Key(10, "Steps between saves of trees", traits=MAY_CHANGE),
    "log.trees": Key(4, "How many trees are saved then", traits=MAY_CHANGE),
    "log.trackers": Key(
        ["tensorboard"], "Where metrics also go", ("tensorboard", "wandb"), MAY_CHANGE
    ),
    "log.profile_steps": Key([], "The steps to profile", traits=MAY_CHANGE, type=list[int]),
}

_DEVICES = {
    "mesh.data": Key(1, "The copies of the model that train", ANY_NUMBER, MAY_CHANGE),
    "mesh.fsdp": Key(-1, "The devices that share one copy's weights", ANY_NUMBER, MAY_CHANGE),
    "mesh.expert": Key(1, "The devices that share a layer's experts", ANY_NUMBER, MAY_CHANGE),
    "mesh.context": Key(1, "The devices that share one pack's tokens", ANY_NUMBER, MAY_CHANGE),
    "mesh.tensor": Key(1, "The devices that share each product", ANY_NUMBER, MAY_CHANGE),
    "mesh.sampler_devices": Key(0, "The devices that only sample", traits=MAY_CHANGE),
    "model.remat": Key(
        AUTO, "What the backward pass computes again", (AUTO, "none", "light", "full"), MAY_CHANGE
    ),
    "model.fused_attention": Key(True, "Uses the fused kernels", traits=MAY_CHANGE),
    "backend": Key(AUTO, "Which device's code runs", (AUTO, "accelerator"), MAY_CHANGE),
    "learner.pack_tokens": Key(AUTO, "The sizes of a pack", ABOVE_ZERO, MAY_CHANGE, list[int]),
    "sampler.pool_tokens": Key(AUTO, "The size of the KV pool", ABOVE_ZERO, MAY_CHANGE, int),
    "sampler.decode_rows": Key(AUTO, "The decoding batch sizes", ABOVE_ZERO, MAY_CHANGE, list[int]),
    "sampler.prefill_tokens": Key(AUTO, "The prefill sizes", ABOVE_ZERO, MAY_CHANGE, list[int]),
    "sampler.steps_per_dispatch": Key(16, "Tokens decoded at a time", ABOVE_ZERO, MAY_CHANGE),
}

KEYS: dict[str, Key] = (
    _RUN
    | _MODEL
    | _DATA
    | _ROLES
    | _ROLLOUT
    | _CREDIT
    | _LEARNING
    | _WARM_START
    | _RECORDS
    | _DEVICES
)
"""Holds every key by its dotted name. `NAME` stands for the name of any role or tool."""


@lru_cache(4096)
def find_key(name: str) -> Key | None:
    """Returns the schema's entry for a dotted name such as `roles.critic.top_p`, if it has one."""
    match name.split("."):
        case ["roles", _, last]:
            return KEYS.get(f"roles.NAME.{last}") or KEYS.get(f"role.{last}")
        case ["tool_options", _]:
            return KEYS["tool_options.NAME"]
    return KEYS.get(name)


def is_option(name: str) -> bool:
    """Returns whether a dotted name is inside a section of options, such as `team_options.hits`."""
    section = find_key(name.rpartition(".")[0])
    return section is not None and section.python_type is dict


def has_trait(name: str, trait: Trait) -> bool:
    """Returns whether a key has all of `trait`. An option has the traits of its section."""
    key = find_key(name.rpartition(".")[0] if is_option(name) else name)
    return key is not None and trait in key.traits


def default_of(name: str) -> Any:
    """Returns a new copy of one key's default."""
    return deepcopy(KEYS[name].default)


def defaults() -> dict[str, Any]:
    """Returns a config of nested dicts in which every key has its default."""
    config: dict[str, Any] = {}
    for name in KEYS:
        first, _, rest = name.partition(".")
        if not rest:
            config[first] = default_of(name)
        elif rest.startswith("NAME"):
            config[first] = {}
        else:
            config.setdefault(first, {})[rest] = default_of(name)
    return config
