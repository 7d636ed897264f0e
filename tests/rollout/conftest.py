import pytest

from jaxagents.rollout import encoding


@pytest.fixture
def tokenised(monkeypatch):
    """Each text that reaches a tokenizer."""
    texts, tokenise = [], encoding._tokenise

    def noting(tokenizer, text):
        texts.append(text)
        return tokenise(tokenizer, text)

    monkeypatch.setattr(encoding, "_tokenise", noting)
    return texts
