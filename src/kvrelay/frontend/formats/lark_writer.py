"""Gathers the rules of one grammar, and spells text in it as the model's tokenizer does.

llguidance's lexer is greedy and never goes back. So free text and what ends it have to be one terminal, unless it ends
with a token of its own.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from llguidance import regex_to_lark

from kvrelay.errors import RequestError
from kvrelay.frontend.formats.grammars import MAX_GRAMMAR_CHARS, text_rule
from kvrelay.frontend.formats.spelling import MARKER

AddedToken = Callable[[str], int | None]
"""Gives the id of a marker that the tokenizer keeps in one piece."""

ANYTHING = "(?s:.*)"
ANY_TEXT = f"/{ANYTHING}/"


class LarkWriter:
    def __init__(self, added_token: AddedToken) -> None:
        self.added_token = added_token
        self._names: dict[str, str] = {}
        self._rules: list[str] = []
        self._numbers = count()
        self._num_chars = 0

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str) -> str:
        return self._named("rule", body or '""')

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def reserve(self) -> str:
        """The name for a rule that refers to itself. `define` gives it its body."""
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._num_chars += len(body)
        if self._num_chars > MAX_GRAMMAR_CHARS:
            raise RequestError("grammar", f"this schema or grammar has more than {MAX_GRAMMAR_CHARS} characters")
        self._rules.append(f"{name}: {body}")

    def text(self, text: str) -> str:
        return " ".join(map(_spelt, self._pieces(text))) or '""'

    def words(self, text: str) -> str:
        """The same in short terminals, for texts of which one may be the start of another."""
        return " ".join(self.text(word) for word in re.split(r"(\s|(?<=>)(?=<))", text) if word) or '""'

    def text_through(self, ending: str, text: str = ANY_TEXT, *, unless: Sequence[str] = ()) -> str:
        """Text that the terminal `text` allows, and then the first `ending`. It holds none of `unless`."""
        pieces = self._pieces(ending)
        token = next((each for each in MARKER.findall(ending) if self.added_token(each) is not None), None)
        body = f"{text} & {without([token or ending.strip() or ending, *unless])}"
        if isinstance(pieces[0], str):
            first = self.terminal(f"({body}) {text_rule(pieces[0])}")
        else:
            first = f"{self.terminal(body)} {_spelt(pieces[0])}"
        return " ".join([first, *map(_spelt, pieces[1:])])

    def _pieces(self, text: str) -> list[str | int]:
        pieces: list[str | int] = []
        for piece in filter(None, MARKER.split(text)):
            if MARKER.fullmatch(piece) and (token := self.added_token(piece)) is not None:
                pieces.append(token)
            elif pieces and isinstance(pieces[-1], str):
                pieces[-1] += piece
            else:
                pieces.append(piece)
        return pieces

    def _named(self, kind: str, body: str) -> str:
        if (key := f"{kind}: {body}") not in self._names:
            self._names[key] = f"{kind}_{next(self._numbers)}"
            self.define(self._names[key], body)
        return self._names[key]


def any_of(rules: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(rules))})"


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/"


def escape(text: str) -> str:
    """For llguidance's regular expressions, in which not every character may be escaped."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def without(texts: Iterable[str]) -> str:
    """To follow `&` in a terminal. Alone, a complement would also admit bytes that are not UTF-8."""
    either = "|".join(map(escape, texts))
    return "~" + regex_rule(f"{ANYTHING}({either}){ANYTHING}")


def _spelt(piece: str | int) -> str:
    return text_rule(piece) if isinstance(piece, str) else f"<[{piece}]>"
