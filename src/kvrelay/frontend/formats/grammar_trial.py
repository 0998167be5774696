"""A program that compiles the grammar on its standard input, and prints what is wrong with it, if anything.

llguidance overflows the stack on a long chain of rules or `$ref`s, and takes many seconds on some wide ones. Neither
can be caught or interrupted, so a client's grammar is first tried in a process that is allowed to die.
"""

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits

CPU_LIMIT_S = 1
MEMORY_LIMIT_BYTES = 1 << 30
STACK_BYTES = 1 << 20
"""Less than any thread of the engine has, so that what passes here is safe there."""


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_S, CPU_LIMIT_S + 1))  # SIGXCPU first, unlike a kill
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    threading.stack_size(STACK_BYTES)
    grammar, limits = sys.stdin.buffer.read().decode(), LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1) as thread:
        complaint = thread.submit(LLMatcher.validate_grammar, grammar, limits=limits).result()
    sys.stdout.buffer.write(complaint.encode())


if __name__ == "__main__":
    main()
