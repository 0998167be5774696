"""How long a request's blocks should outlast others in the cache. The field names are TensorRT-LLM's."""

from dataclasses import dataclass

from kvrelay.core.sampling import check_range
from kvrelay.errors import RequestError

DEFAULT_PRIORITY = 35
LONG_TOKENS = 4096
"""Computing so many tokens again costs more than keeping one more snapshot of a hybrid model."""
MAX_PRIORITY = 100
MAX_RANGES = 64
_FIELD = "kv_cache_retention"
_LARGEST = 2**53


@dataclass(frozen=True, slots=True)
class TokenRangeRetention:
    token_start: int = 0
    token_end: int | None = None
    """Exclusive. None reaches to the prompt's end."""
    priority: int = DEFAULT_PRIORITY
    duration_ms: int | None = None
    """After this long the priority returns to the default. None never does."""

    def __post_init__(self) -> None:
        check_range(f"{_FIELD}.token_start", self.token_start, 0, _LARGEST)
        check_range(f"{_FIELD}.priority", self.priority, 0, MAX_PRIORITY)
        if self.token_end is not None:
            check_range(f"{_FIELD}.token_end", self.token_end, self.token_start + 1, _LARGEST)
        if self.duration_ms is not None:
            check_range(f"{_FIELD}.duration_ms", self.duration_ms, 0, _LARGEST)


@dataclass(frozen=True, slots=True)
class Retention:
    token_range_retention_configs: tuple[TokenRangeRetention, ...] = ()
    decode_retention_priority: int | None = None
    decode_duration_ms: int | None = None

    def __post_init__(self) -> None:
        if len(self.token_range_retention_configs) > MAX_RANGES:
            raise RequestError(_FIELD, f"{_FIELD} takes at most {MAX_RANGES} token ranges")
        self._decode_range()

    def rule_for(self, start: int, end: int, prompt_length: int) -> TokenRangeRetention | None:
        """The highest rule that touches the tokens from `start` to `end`."""
        rules = [
            rule
            for rule in self.token_range_retention_configs
            if max(start, rule.token_start) < min(end, rule.token_end or end, prompt_length)
        ]
        if end > prompt_length and self.decode_retention_priority is not None:
            rules.append(self._decode_range())
        return max(rules, key=lambda rule: rule.priority, default=None)

    def _decode_range(self) -> TokenRangeRetention:
        return TokenRangeRetention(priority=self.decode_retention_priority or 0, duration_ms=self.decode_duration_ms)
