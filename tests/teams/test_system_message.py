"""Every shipped team shows a task's system message to the role that answers."""

from dataclasses import replace

import pytest

from jaxagents.assembly.setup import Setup
from jaxagents.config.recipes import build_config
from jaxagents.rollout.runner import Rollout, roll_out
from tests.scripted import Scripted


def prompts_of(recipe, chat, message, **overrides):
    """The prompts of one episode, by role."""
    limits = {"role.max_prompt_tokens": 4000, "role.max_tokens": 99}
    config = build_config(f"{recipe}:demo", limits | overrides)
    for role in config.roles.values():
        role.unlock().update({key.partition(".")[2]: limit for key, limit in limits.items()})
    setup = Setup(config)
    task = setup.training[0].tasks[0]
    task = replace(task, info={**task.info, "messages": [message]})
    rollouts = setup.team.rollout_config({"": chat}, scored=False)
    rollouts = replace(rollouts, open_search=setup.corpora.for_sets(setup.training).open)
    (tree,) = roll_out(rollouts, Scripted(chat.vocabulary), [Rollout(task, (0,))])
    return {call.role: chat.vocabulary.decode(call.prompt) for call in tree.calls}


@pytest.mark.parametrize(
    ("recipe", "role"),
    [
        ("mhgpo", "answerer"),
        ("agentflow", "generator"),
        ("cmas", "answerer"),
        ("opd", "answerer"),
        ("direct_answer", "answerer"),
        ("search_r1", "agent"),
        ("collab_writing", "planner"),
        ("selfplay", "player"),
    ],
)
def test_the_answering_role_sees_it(recipe, role, chat):
    prompts = prompts_of(recipe, chat, {"role": "system", "content": "Reply in Welsh."})
    assert prompts[role].count("Reply in Welsh.") == 1


def test_it_follows_the_roles_own_in_any_form_that_a_client_sends(chat):
    message = {"role": "developer", "content": [{"type": "text", "text": "Reply in Welsh."}]}
    prompts = prompts_of("mhgpo", chat, message, **{"role.system": "Be brief."})
    assert "Be brief.\n\nReply in Welsh." in prompts["answerer"]
    assert "Welsh" not in prompts["rewriter"]
