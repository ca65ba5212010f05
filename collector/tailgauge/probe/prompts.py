"""Prompts of a wanted length, no two of which begin alike."""

import random
from dataclasses import dataclass, field
from functools import cache

# Short and common, so that each is one token to nearly every tokenizer.
_WORDS = """
    time year day way man world life hand part child eye place work week case point number group
    problem fact water room mother area money story month book job word business side kind head
    house service friend father power hour game line end law car city name team idea body back
    face level office door health person art war history party result change morning reason girl
    moment air teacher force foot boy age music market sense plan road town field light paper
    space ground form table voice price street tree fire sea river stone night star sun food
    land home school state family country question night king ship window garden color letter
    old new good high small large young early long little great big open short dark cold white
    green red blue black find give tell ask feel leave keep begin help show hear play run move
""".split()  # noqa: SIM905
_OWN_WORDS = 12  # At the start, drawn anew for each prompt and each run, so that no prefix cache has them.
_STOCK_WORDS = 2**15
_TASK = "\nWrite a very long story with those words."


@dataclass
class Prompts:
    """A prompt has `fixed_tokens`, for the template and the task, and `tokens_per_word` for each word."""

    tokens_per_word: float = 1
    fixed_tokens: float = len(_TASK.split())
    _random: random.Random = field(default_factory=random.Random, repr=False)

    def words_for(self, tokens: int) -> int:
        return max(round((tokens - self.fixed_tokens) / self.tokens_per_word), _OWN_WORDS // 3)

    def tokens_of(self, words: int) -> float:
        return self.fixed_tokens + words * self.tokens_per_word

    def text(self, words: int) -> str:
        chosen = self._random.choices(_WORDS, k=min(words, _OWN_WORDS))
        # Drawing every word would hold up the event loop.
        while (missing := words - len(chosen)) > 0:
            start = self._random.randrange(_STOCK_WORDS)
            chosen += _stock()[start : start + missing]
        return " ".join(chosen) + _TASK


@cache
def _stock() -> list[str]:
    return random.Random().choices(_WORDS, k=_STOCK_WORDS)
