"""Turns the places that a client has marked in a conversation into the retention of its prompt's tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kvrelay.core.retention import Retention, TokenRangeRetention
from kvrelay.frontend.frontend import Frontend, Job
from kvrelay.frontend.text.chat import ChatMessage
from kvrelay.server.conversation import Breakpoint, Conversation
from kvrelay.server.fields import KEPT_PRIORITY

_MARK = {"type": "text", "text": "\N{SECTION SIGN}"}


def with_breakpoints(job: Job, conversation: Conversation, frontend: Frontend) -> Job:
    """Each time to live reaches as far as its last breakpoint. This tokenises, so it blocks."""
    block, ranges = frontend.info.tokens_per_block, []
    for point in {point.ttl_ms: point for point in conversation.breakpoints}.values():
        if end := _tokens_before(point, job.prompt, conversation, frontend) // block * block:
            ranges.append(TokenRangeRetention(0, end, KEPT_PRIORITY, point.ttl_ms))
    if not ranges:
        return job
    retention = job.cache.retention or Retention()
    ranges += retention.token_range_retention_configs
    ranges.sort(key=lambda each: -(each.duration_ms or 0))  # of rules with one priority, the first counts
    retention = replace(retention, token_range_retention_configs=tuple(ranges))
    return replace(job, cache=replace(job.cache, retention=retention))


def newly_kept(job: Job, cached_tokens: int, block: int) -> Counter[int]:
    """By their time to live: the prompt's tokens that were computed, and are now kept for a time."""
    counts, start = Counter[int](), cached_tokens
    for rule in job.cache.retention.token_range_retention_configs if job.cache.retention else ():
        if rule.priority == KEPT_PRIORITY and rule.duration_ms:
            end = max(start, min(rule.token_end or len(job.prompt), len(job.prompt)) // block * block)
            counts[rule.duration_ms] += end - start
            start = end
    return counts


def _tokens_before(point: Breakpoint, prompt: list[int], conversation: Conversation, frontend: Frontend) -> int:
    """A template may put things in any order. So what follows the point is changed, to see where that first shows."""
    if (messages := _changed_after(point, conversation.messages)) is None:
        return len(prompt)
    chat = replace(conversation, messages=messages).chat(frontend.tokenizer.dialect)
    changed = frontend.prompts.encode_chat(chat, must_fit=False).token_ids
    differences = (place for place, (one, other) in enumerate(zip(prompt, changed, strict=False)) if one != other)
    return next(differences, len(prompt))


def _changed_after(point: Breakpoint, messages: Sequence[ChatMessage]) -> list[ChatMessage] | None:
    index, place = point.message, point.parts
    if place == len(messages[index]["content"]):
        index, place = index + 1, 0
    if index == len(messages):
        return None
    parts = messages[index]["content"]
    changed = {**messages[index], "content": [*parts[:place], _MARK, *parts[place:]]}
    return [*messages[:index], changed, *messages[index + 1 :]]
