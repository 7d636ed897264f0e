"""Turns an assistant's message into the ids that a warm start teaches for it."""

import re

from jaxagents.text.placeholders import Placeholders
from jaxagents.text.prompts import Marked, Message
from jaxagents.text.rendering import Framing, escaped_tools, thought_after
from jaxagents.text.thoughts import Thought, ThoughtTags
from jaxagents.text.turns import TurnWriter
from jaxagents.types.errors import UserError

_USER = {"role": "user", "content": "?"}


def taught_ids(message: Message, framing: Framing, thought: Thought) -> tuple[int, ...]:
    """Returns what the template renders for a turn, up to and with the id that stops it.

    `thought` is where the turn's prompt leaves the thought. The turn is rendered after a made-up
    question, because a template may rewrite a real chat's past once another turn follows it.
    """
    template = framing.template
    placeholders = Placeholders(template.vocabulary)
    writer = TurnWriter(template, placeholders, inlines_thoughts=True)
    arguments = escaped_tools(framing.arguments, placeholders)
    speaker, parts = message
    opening = ""
    if framing.prefix:
        reply_start = placeholders.for_text("")
        opening = writer.prefix(framing.prefix) + reply_start
    elif thought is Thought.OPEN and _only_closes(str(parts[0]), template.tags):
        opening = template.tags.open
    # A template that trims a reply would put its first line out of step with the others.
    if isinstance(parts[0], Marked) and (indent := re.match(r"[ \t]+(?=\S.*\n.)", parts[0].text)):
        opening += placeholders.for_text(indent[0])
        parts = (Marked(parts[0].text[indent.end() :]), *parts[1:])
    turn = writer.write((speaker, parts), cap=0, opening=opening)
    whole = template.render([_USER, turn], arguments, opens_reply=False)
    if not framing.prefix:
        turns_thought = turn.get(template.thought_field) or template.tags.split(turn["content"])[0]
        prompt = template.render([_USER], arguments)
        text = _after_prompt(whole, prompt, framing, thought, (turns_thought or "").strip())
    elif reply_start in whole:
        text = whole.partition(reply_start)[2]
    else:
        raise UserError("The model's chat template has no place for a prefix in such a turn.")
    text, stop_id = template.until_end_of_turn(text)
    return *placeholders.tokenize(text).ids, stop_id


def _only_closes(text: str, tags: ThoughtTags) -> bool:
    return tags.close in text and tags.open not in text


def _after_prompt(whole: str, prompt: str, framing: Framing, state: Thought, thought: str) -> str:
    """Returns the part of a rendered chat that the model writes, given the prompt before it."""
    tags = framing.template.tags
    left = thought_after(prompt, tags)
    # After a tool's result, Gemma 4's prompt does not show that thinking is off. A question's does.
    if thought and Thought.CLOSED in (state, left):
        raise UserError(
            "A reply has a thought (`reasoning_content`), but its prompt turns thinking off. "
            "Remove the thought, or turn thinking on in role.template_args."
        )
    header = prompt if left is Thought.UNOPENED else prompt[: prompt.rfind(tags.open)]
    if not whole.startswith(header):
        header = _shared_header(whole, framing)
    rendered, rest = tags.split(whole[len(header) :])
    if left is state and whole.startswith(prompt) and (rendered is not None or not thought):
        return whole[len(prompt) :]
    # The template writes a past turn otherwise than its prompt begins one: it leaves the thought
    # out, or its opening tag. The model still has to write them.
    rest = rest.lstrip("\n")
    if state is Thought.OPEN:
        return thought + tags.ending + rest
    return tags.around(thought) + rest if thought else rest


def _shared_header(whole: str, framing: Framing) -> str:
    """Returns the text before a past turn's content, where the prompt does not lead up to it."""
    word = "zqword"
    turns = [_USER, {"role": "assistant", "content": word}]
    header = framing.template.render(turns, framing.arguments, opens_reply=False).partition(word)[0]
    if not whole.startswith(header):
        raise UserError("The model's chat template writes this turn so that no prompt leads to it.")
    return header
