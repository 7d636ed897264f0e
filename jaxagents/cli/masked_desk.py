"""Keeps the process's secrets from the callers of `serve`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from starlette.exceptions import HTTPException

from jaxagents.inference.serving import TEAM
from jaxagents.rollout.gateway.request import Answer, ChatRequest
from jaxagents.rollout.gateway.server import Caller, Desk
from jaxagents.support.secrets import masked
from jaxagents.types.errors import ActionError, Outage, UserError
from jaxagents.types.tree import Reply, ToolCall


@dataclass(frozen=True)
class MaskedDesk:
    """Gives the answers and errors of another desk, with their secrets masked.

    A team's own gateway has no such layer, since an agent computes with the replies that it gets.
    """

    desk: Desk

    def models(self) -> Sequence[str]:
        """Returns the names that a request may ask for."""
        return self.desk.models()

    async def answer(self, request: ChatRequest, caller: Caller) -> Answer:
        """Returns the other desk's answer, masked."""
        try:
            answer = await self.desk.answer(request, caller)
        except HTTPException as error:
            error.detail = masked(error.detail)
            raise
        except (UserError, ActionError, Outage) as error:
            error.args = tuple(masked(error.args))
            raise
        replies = [_masked_reply(reply, request.model) for reply in answer.replies]
        texts = ["".join(text for text, _ in tokens) for tokens in answer.tokens]
        # A secret's tokens would spell it out, so an answer that has one gives none.
        return answer._replace(
            replies=replies, tokens=answer.tokens if masked(texts) == texts else ()
        )


def _masked_reply(reply: Reply, model: str) -> Reply:
    """Returns a reply with its secrets masked. Addresses are masked only in the team's answer.

    An address that a role wrote holds no secret of ours, and its caller may have to use it.
    """
    mask = partial(masked, addresses=model == TEAM)
    calls = (ToolCall.of(call.id, call.name, mask(call.arguments)) for call in reply.calls)
    return replace(reply, text=mask(reply.text), thinking=mask(reply.thinking), calls=tuple(calls))
