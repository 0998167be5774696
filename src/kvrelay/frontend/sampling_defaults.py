"""How a checkpoint's makers want it sampled, from its `generation_config.json`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from kvrelay.checkpoint.json_files import read_json
from kvrelay.core.sampling import CHECKPOINT_FIELDS, MAX_INT, SamplingParams, check_range
from kvrelay.errors import ConfigError, RequestError

log = logging.getLogger(__name__)

DRAW_FIELDS = frozenset({"temperature", "top_k", "top_p", "min_p"})
"""A request that gives one of these asks for a random draw."""
_NOT_APPLIED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "stop_strings": None,
}
"""Other keys by which transformers shapes a reply, each with the value that leaves it off."""


@dataclass(frozen=True, slots=True)
class SamplingDefaults:
    values: Mapping[str, Any] = field(default_factory=dict)
    do_sample: bool | None = None
    max_new_tokens: int | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "generation_config.json"
        config = read_json(path) if path.is_file() else {}
        given = {key: whole_if_it_is(value) for key, value in config.items() if value is not None}
        defaults = cls(
            {name: given[name] for name in CHECKPOINT_FIELDS if name in given},
            given.get("do_sample"),
            given.get("max_new_tokens"),
        )
        try:
            defaults._check()
        except RequestError as error:
            raise ConfigError(f"{path}: {error}") from None
        if unused := [key for key, off in _NOT_APPLIED.items() if given.get(key) and given[key] != off]:
            log.warning("%s sets %s, which kvrelay does not apply", path, ", ".join(unused))
        return defaults

    @property
    def asks_for_draws(self) -> bool:
        return bool(DRAW_FIELDS & self.values.keys()) if self.do_sample is None else self.do_sample

    def fill(self, params: SamplingParams) -> SamplingParams:
        unset = params.unset_fields
        filled = {name: value for name, value in self.values.items() if name in unset}
        if self.do_sample is False and unset >= DRAW_FIELDS:
            filled["temperature"] = 0.0
        return replace(params, **filled) if filled else params

    def limit(self, params: SamplingParams, room: int) -> SamplingParams:
        """For a request that names no limit. The file knows nothing of its prompt, so it must not get it refused."""
        if self.max_new_tokens is None:
            return params
        limit = max(self.max_new_tokens, params.min_tokens)
        return replace(params, max_tokens=limit if limit <= room else None)

    def describe(self) -> str:
        named = {"do_sample": self.do_sample, **self.values, "max_new_tokens": self.max_new_tokens}
        return ", ".join(f"{name} {str(value).lower()}" for name, value in named.items() if value is not None)

    def _check(self) -> None:
        SamplingParams(**self.values)
        if self.max_new_tokens is not None:
            check_range("max_new_tokens", self.max_new_tokens, 1, MAX_INT)
        if not isinstance(self.do_sample, bool | None):
            raise RequestError("do_sample", f"do_sample must be true or false, not {str(self.do_sample)[:40]!r}")


def whole_if_it_is(value: object) -> Any:
    """To JSON Schema 64.0 is an integer, and programs that have only floats write it so."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
