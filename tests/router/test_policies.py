from dataclasses import dataclass

from kvrelay.cli.router import Policy
from kvrelay.router import policies
from kvrelay.router.policies import POLICIES, ConversationAffinity, LeastLoad, RoundRobin


@dataclass(eq=False)
class Server:
    name: str
    load: int = 0


def choices(policy, servers, conversations):
    return "".join(policy.choose(servers, conversation).name for conversation in conversations)


def test_the_command_offers_every_policy():
    assert set(Policy) == set(POLICIES)


def test_round_robin_ignores_load_and_stays_fair_when_a_server_is_missing():
    policy, (a, b, c) = RoundRobin(), (Server("a", 9), Server("b"), Server("c"))
    assert choices(policy, [a, b, c], "xxxx") == "abca"
    assert choices(policy, [a, c], "xxxx") == "caca"
    assert choices(policy, [a, b, c], "xxx") == "bca"


def test_least_load_takes_turns_among_the_idlest():
    assert choices(LeastLoad(), [Server("a", 2), Server("b", 1), Server("c", 1)], "xxxx") == "bcbc"


def test_a_conversation_stays_until_its_server_is_much_busier_and_then_moves_for_good():
    policy, servers = ConversationAffinity(), [a := Server("a"), b := Server("b")]
    assert choices(policy, servers, "xxyxy") == "aabab"
    a.load, b.load = 12, 8
    assert choices(policy, servers, ["x", None]) == "ab"
    a.load = 13
    assert choices(policy, servers, "x") == "b"
    a.load = b.load = 0
    assert choices(policy, servers, "xx") == "bb"
    assert choices(policy, [a], "x") == "a"


def test_the_conversation_that_was_silent_longest_is_forgotten(monkeypatch):
    monkeypatch.setattr(policies, "MAX_CONVERSATIONS", 2)
    policy, a, b = ConversationAffinity(), Server("a", 1), Server("b")
    choices(policy, [a], "xyxz")
    assert choices(policy, [a, b], "xzy") == "aab"
