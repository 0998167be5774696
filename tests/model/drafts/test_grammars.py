"""A grammar gives the same reply, or the same failure, with and without drafts."""

import json

import pytest

from kvrelay.frontend.formats.grammars import lark_grammar
from tests.model.drafts.checkpoints import read_config
from tests.support.drafts import eagle3
from tests.support.models import save_tiny_model
from tests.support.templates import HERMES, save_tokenizer

VOCAB = 49152
COUNTING = 'start: "one two three four five" /[0-9]/ " six seven" /[0-9]/ rest\n'
SIMPLE = COUNTING + "rest: /[a-z ]{9}/"
TOO_WIDE = COUNTING + "rest: " + " | ".join(f'"k{i}" end' for i in range(2500)) + '\nend: "a" | "b" end'
"""llguidance gives up on it only when it reaches `rest`."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tokenizer(folder, HERMES)
    return save_tiny_model(folder, vocab_size=VOCAB)


def dictate_drafts(engine, replies):
    """The head's guesses for each request are replaced by its reply's tokens at their places."""
    drafter = engine.engine._executor._drafter
    guess = drafter._guess

    def dictated(streams, shifts, hidden):
        guesses = guess(streams, shifts, hidden)
        for index, (chunk, shift) in enumerate(zip(streams, shifts.tolist(), strict=True)):
            rest = replies[chunk.request_id][chunk.draws[-1].generated + shift + 1 :]
            for column, token in zip(guesses, rest, strict=False):
                column[index] = token
        return guesses

    drafter._guess = dictated


@pytest.mark.parametrize(("max_draft_len", "overlap"), [(2, False), (3, True)])
@pytest.mark.parametrize("grammar", [SIMPLE, TOO_WIDE], ids=["simple", "too wide"])
@pytest.mark.slow
def test_drafts_change_nothing(grammar, max_draft_len, overlap, model, dense, start_engine, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(read_config(dense.head) | {"vocab_size": VOCAB}))
    options = {"grammar": lark_grammar(grammar), "max_tokens": 40}
    plain = start_engine(model, load_format="dummy").generate([5, 6], **options)
    config = eagle3(tmp_path, max_draft_len=max_draft_len)
    engine = start_engine(model, load_format="dummy", speculative_config=config, overlap=overlap)
    dictate_drafts(engine, [plain.tokens])

    drafted = engine.generate([5, 6], **options)

    assert engine.metric("draft_tokens_accepted_total") > 0
    assert (drafted.finish_reason, drafted.failure) == (plain.finish_reason, plain.failure)
    assert (plain.failure is None) == (grammar is SIMPLE)
    assert drafted.tokens == (plain.tokens[: len(drafted.tokens)] if plain.failure else plain.tokens)
