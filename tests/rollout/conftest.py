import pytest

from jaxagents.rollout import encoding


@pytest.fixture
def tokenised(monkeypatch):
    """Each word that was not remembered, and so reached the tokenizer."""
    words, tokenise = [], encoding._Lexicon.__missing__

    def noting(lexicon, word):
        words.append(word)
        return tokenise(lexicon, word)

    monkeypatch.setattr(encoding._Lexicon, "__missing__", noting)
    return words
