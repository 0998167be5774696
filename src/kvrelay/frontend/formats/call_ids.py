"""Ids for calls, which also record how the model spelt them.

A client gets a call as a name and JSON, and many parse the JSON and write it anew. But all send the id back unchanged.
So any server can tell from the id how to show the call in the next prompt, with no state.
"""

import secrets
from dataclasses import dataclass
from string import ascii_letters, ascii_lowercase, digits

CALL_ID_CHARS = 9
"""Mistral's templates take ids of just so many letters and digits, and no other template minds."""
_OURS = "k"


@dataclass(frozen=True, slots=True)
class Habit:
    spelling: int = 0
    """A place in `CallFormat.spellings`."""
    is_compact: bool = False
    """Whether the JSON had no space after its first colon."""


def new_call_id(habit: Habit) -> str:
    head = _OURS + ascii_lowercase[2 * habit.spelling + habit.is_compact]
    return head + "".join(secrets.choice(ascii_letters + digits) for _ in range(CALL_ID_CHARS - len(head)))


def habit_of(call_id: object, num_spellings: int) -> Habit | None:
    """None for an id from elsewhere. One that looks like ours by chance changes only the spelling of its call."""
    if not (isinstance(call_id, str) and len(call_id) == CALL_ID_CHARS and call_id.startswith(_OURS)):
        return None
    code = ascii_lowercase[: 2 * num_spellings].find(call_id[1])
    return None if code < 0 else Habit(code // 2, bool(code % 2))
