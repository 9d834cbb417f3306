"""Prompts for `bench`. Text that reads naturally sends tokens to many experts, as real prompts do."""

import random

WHO = (
    "the harbour pilot|a young chemist|our neighbour|the night nurse|an old beekeeper|the city council|a travelling "
    "musician|the railway engineer|my grandmother|a patient teacher|the software team|a retired judge|the ship's cook"
)
DID = (
    "measured|repaired|described|photographed|argued about|quietly ignored|wrote a report on|paid too much for|"
    "inspected|dreamed of|took apart|discovered|borrowed|made a careful drawing of|found an error in"
)
WHAT = (
    "a broken water pump|the northern bridge|last year's accounts|a sorting algorithm|the wheat harvest|a medieval map|"
    "the orbit of a comet|a recipe for lentil soup|the database schema|an unusual fossil|the rules of chess|"
    "a letter from Lisbon|the hospital's generator|a colony of penguins|the tax on imported steel|a violin sonata"
)
WHEN = (
    "before the storm arrived|during the long winter|while the market was closed|although nobody had asked|"
    "because prices had doubled|after the election|on a foggy Tuesday morning|as the law required|"
    "with help from two students|just as the lights went out|in spite of the noise|when the river froze"
)


def prompt(words: int, variant: int) -> str:
    """Variants start differently and order the same sentences differently, so their token counts all but agree."""
    writer = random.Random(0)
    sentences = []
    while words > 0:
        sentence = " ".join(writer.choice(part.split("|")) for part in (WHO, DID, WHAT, WHEN)).split()[:words]
        words -= len(sentence)
        sentences.append(" ".join([sentence[0].title(), *sentence[1:]]) + ".")
    shuffler = random.Random(variant)
    shuffler.shuffle(sentences)
    return " ".join([f"{shuffler.randrange(10**5, 10**6)}.", *sentences, "Now write a long story."])
