"""A gazetteer of made-up places and firms, from a seed."""

import re
from collections.abc import Callable
from random import Random

from eval.corpora import Corpus, Question

_SYLLABLES = ["bran", "cor", "del", "fen", "gar", "hal", "ist", "kel", "lom", "mar", "nor", "os", "pel", "quin", "tav"]
_ENDINGS = ["wick", "mere", "by", "ton", "holt", "ey", "ard", "ow"]
_CRAFTS = ["rope", "glass", "cider", "felt", "slate", "candles", "barrels", "lace", "cheese", "bells", "sails", "ink"]
_ANIMALS = ["heron", "badger", "otter", "falcon", "hare", "boar", "pike", "stag", "wren", "lynx"]
_MONTHS = ["January", "February", "April", "June", "July", "August", "September", "October", "November", "December"]


def _name(rng: Random) -> str:
    return ("".join(rng.sample(_SYLLABLES, 2)) + rng.choice(_ENDINGS)).capitalize()


# For each kind of page: a value, how the page says it, and how the question asks for it.
Fact = tuple[Callable[[Random], object], str, str]
_KINDS: dict[str, list[Fact]] = {
    "{}": [
        (
            lambda r: r.randint(1100, 1790),
            "The town received its charter in {}.",
            "Since what year has {} been a town?",
        ),
        (lambda r: r.randint(210, 990), "The last census counted {} households.", "How many homes are there in {}?"),
        (_name, "Its streets climb from the banks of the river {}.", "What water flows through {}?"),
        (lambda r: r.choice(_CRAFTS), "Most families live by the making of {}.", "What product is {} known for?"),
        (lambda r: r.choice(_ANIMALS), "The coat of arms bears a silver {}.", "Which creature is the emblem of {}?"),
        (lambda r: r.choice(_MONTHS), "A fair fills the square every {}.", "What time of year is the fair in {}?"),
        (_name, "The council is chaired by Alderman {}.", "Who leads the local government of {}?"),
    ],
    "{} Works": [
        (_name, "The firm was set up by a widow called {}.", "Who is the founder of {}?"),
        (lambda r: r.randint(14, 99), "It keeps {} people on its payroll.", "What is the size of the workforce at {}?"),
        (lambda r: r.choice(_CRAFTS), "Its workshops turn out nothing but {}.", "What does {} manufacture?"),
        (_name, "The head office stands in {} Street.", "What is the address of {}?"),
        (lambda r: r.randint(1810, 1990), "A fire destroyed the old premises in {}.", "When did {} burn down?"),
        (lambda r: r.randint(11, 60), "Orders are delivered within {} days.", "How long does shipping from {} take?"),
        (lambda r: r.choice(_MONTHS), "The books are closed each {}.", "When does the financial year of {} end?"),
    ],
}


def generated(seed: int, pages: int = 64, asked: int = 2) -> Corpus:
    """Each page leaves one fact out. Of the others, `asked` are asked for, and on every third page the missing one."""
    rng, texts, questions = Random(seed), dict[str, str](), list[Question]()
    while len(texts) < pages:
        form = list(_KINDS)[len(texts) % len(_KINDS)]
        title = form.format(_name(rng))
        file = f"{title.lower().replace(' ', '-')}.md"
        if file in texts:
            continue
        *told, (_, _, unanswered) = rng.sample(_KINDS[form], len(_KINDS[form]))
        values = [value(rng) for value, _, _ in told]
        sentences = [sentence.format(value) for (_, sentence, _), value in zip(told, values, strict=True)]
        texts[file] = f"# {title}\n\n{' '.join(sentences)}\n"
        for place in rng.sample(range(len(told)), asked):
            questions.append(Question(told[place][2].format(title), file, rf"\b{re.escape(str(values[place]))}"))
        if len(texts) % 3 == 0:
            questions.append(Question(unanswered.format(title), file, None))
    return Corpus(texts, questions)
