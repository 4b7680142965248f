"""A synthetic English-German corpus, with gender, case and verb-final clauses."""

import random
from pathlib import Path
from typing import NamedTuple


class Phrase(NamedTuple):
    english: str
    german: str


def _entries(text: str) -> list[list[str]]:
    return [entry.split() for entry in text.split(",")]


# English, German, gender.
BEINGS = _entries(
    "dog Hund m, teacher Lehrer m, man Mann m, bird Vogel m, king König m, doctor Arzt m,"
    "cat Katze f, woman Frau f, mouse Maus f, sister Schwester f, queen Königin f, cow Kuh f,"
    "child Kind n, horse Pferd n, girl Mädchen n, sheep Schaf n, rabbit Kaninchen n"
)
PLACES = _entries(
    "garden Garten m, tree Baum m, school Schule f, bridge Brücke f, house Haus n, car Auto n"
)
ADJECTIVES = _entries(
    "small klein, big groß, old alt, young jung, happy glücklich, sad traurig,"
    "clever klug, strong stark"
)
# English, German, and the case that the German verb governs.
VERBS = _entries(
    "sees sieht accusative, finds findet accusative, hears hört accusative, loves liebt accusative,"
    "visits besucht accusative, helps hilft dative, follows folgt dative, thanks dankt dative,"
    "trusts vertraut dative"
)
PREPOSITIONS = _entries("behind hinter, beside neben, under unter")
CONJUNCTIONS = _entries("because weil, although obwohl, when wenn, while während")

# The German article and adjective ending, for masculine, feminine and neuter.
DECLENSION = {
    ("the", "nominative"): _entries("der e, die e, das e"),
    ("the", "accusative"): _entries("den en, die e, das e"),
    ("the", "dative"): _entries("dem en, der en, dem en"),
    ("a", "nominative"): _entries("ein er, eine e, ein es"),
    ("a", "accusative"): _entries("einen en, eine e, ein es"),
    ("a", "dative"): _entries("einem en, einer en, einem en"),
}


def _noun_phrase(rng: random.Random, nouns: list[list[str]], case: str) -> Phrase:
    english, german, gender = rng.choice(nouns)
    article = rng.choice(("the", "a"))
    german_article, ending = DECLENSION[article, case]["mfn".index(gender)]
    if rng.random() < 0.4:
        adjective, stem = rng.choice(ADJECTIVES)
        english, german = f"{adjective} {english}", f"{stem}{ending} {german}"
    if article == "a" and english[0] in "aeiou":
        article = "an"
    return Phrase(f"{article} {english}", f"{german_article} {german}")


def _clause(rng: random.Random, verb_last: bool) -> Phrase:
    subject = _noun_phrase(rng, BEINGS, "nominative")
    verb, german_verb, case = rng.choice(VERBS)
    rest = _noun_phrase(rng, BEINGS, case)
    if rng.random() < 0.25:
        preposition, german_preposition = rng.choice(PREPOSITIONS)
        place = _noun_phrase(rng, PLACES, "dative")
        rest = Phrase(
            f"{rest.english} {preposition} {place.english}",
            f"{rest.german} {german_preposition} {place.german}",
        )
    predicate = f"{rest.german} {german_verb}" if verb_last else f"{german_verb} {rest.german}"
    return Phrase(f"{subject.english} {verb} {rest.english}", f"{subject.german} {predicate}")


def _sentence(rng: random.Random) -> Phrase:
    english, german = _clause(rng, verb_last=False)
    if rng.random() < 0.5:
        conjunction, german_conjunction = rng.choice(CONJUNCTIONS)
        clause = _clause(rng, verb_last=True)
        english += f" {conjunction} {clause.english}"
        german += f" , {german_conjunction} {clause.german}"
    return Phrase(english, german)


def corpus(sizes: dict[str, int], seed: int = 1) -> dict[str, list[Phrase]]:
    """Splits of the given sizes. No sentence occurs twice, within a split or across them."""
    rng = random.Random(seed)
    unique: dict[Phrase, None] = {}
    while len(unique) < sum(sizes.values()):
        unique[_sentence(rng)] = None
    sentences = list(unique)
    rng.shuffle(sentences)
    return {split: [sentences.pop() for _ in range(size)] for split, size in sizes.items()}


def write_corpus(splits: dict[str, list[Phrase]], folder: Path) -> None:
    for split, pairs in splits.items():
        for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            (folder / f"{split}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
