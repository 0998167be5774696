"""`truncation: "auto"`: leaves out the oldest turns of a conversation that is too long."""

from bisect import bisect_left
from dataclasses import replace

from kvrelay.errors import ContextLengthError
from kvrelay.frontend.frontend import Frontend
from kvrelay.server.conversation import Conversation
from kvrelay.server.turns import count_tokens

TURNS_PER_CUT = 4
"""A cut loses the hit, so it makes room for more than the next turn."""
CONTEXTS_PER_REPLY = 1 / 8
"""The room that is left for the reply, unless it asks for less."""


def truncated(conversation: Conversation, max_tokens: int | None, frontend: Frontend) -> Conversation:
    """The last turn stays even if it does not fit, and is then refused like any other prompt."""
    context = min(frontend.info.max_seq_len, frontend.info.cache_tokens)
    room = context - min(max_tokens or context, int(context * CONTEXTS_PER_REPLY))

    def fits(cut: int) -> bool:
        try:
            return count_tokens(_from(cut, conversation), frontend) <= room
        except ContextLengthError:
            return False

    turns = [place for place, each in enumerate(conversation.messages) if each["role"] in ("user", "assistant")]
    if not turns or fits(0):
        return conversation
    cuts = [*turns[TURNS_PER_CUT:-1:TURNS_PER_CUT], turns[-1]]
    return _from(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)], conversation)


def _from(cut: int, conversation: Conversation) -> Conversation:
    """The opening system message stays, and so does the question that the first turn left is working on."""
    messages = conversation.messages
    kept = [0] if cut and messages[0]["role"] == "system" else []
    if messages[cut]["role"] == "assistant":
        kept += [place for place in range(cut) if messages[place]["role"] == "user"][-1:]
    places = {old: new for new, old in enumerate([*kept, *range(cut, len(messages))])}
    points = [
        each._replace(message=places[each.message]) for each in conversation.breakpoints if each.message in places
    ]
    return replace(conversation, messages=[messages[place] for place in places], breakpoints=points)
