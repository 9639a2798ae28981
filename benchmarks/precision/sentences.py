"""Sentences to calibrate and to measure on: film reviews made of model-written clauses, and Python's manual.

Calibration and measurement share no clause and no sentence. Half of the reviews mix praise and blame, and the
manual is neutral, so both lie nearer to a sentiment model's boundary than most real reviews do.
"""

import random
import re
from pydoc_data.topics import topics

PRAISE = """the lead gives a performance of rare tenderness
every scene crackles with wit
the final act is quietly devastating
it earns each of its tears
the photography is ravishing from the first frame
the director trusts her audience and is rewarded
the jokes land far more often than they miss
a terrific supporting cast keeps things lively
it moves at an exhilarating clip
the script is smart about grief and money
children will adore it
the score lifts even the smallest moments
there is real chemistry between the two stars
it stays with you for days
the animation is a feast of colour
it finds something fresh in a tired genre
the twist is both fair and surprising
it is a warm and generous portrait of a family
the action is staged with clarity and verve
it is never less than watchable
the dialogue sounds like people really talking
this debut announces a major talent
the period detail is lovingly observed
it has a scruffy charm that is hard to resist
the documentary asks all the right questions
a few sequences are genuinely frightening
the villain is great fun
it is modest but satisfying
the ending feels just right
it is better than it has any right to be""".splitlines()

BLAME = """the plot collapses under the slightest scrutiny
nobody on screen seems to want to be there
it is at least forty minutes too long
the humour is crude and desperate
the characters are made of cardboard
it mistakes noise for excitement
the effects look cheap and unfinished
every turn can be seen from a mile away
the pacing is glacial
it wastes a gifted cast
the romance never catches fire
the message is delivered with a sledgehammer
the editing turns each fight into a blur
it is a cynical attempt to sell toys
the accents wander all over the map
the middle hour goes nowhere
it has nothing to add to the original
the music tells you what to feel at every step
the hero is an insufferable bore
it is forgotten before the credits end
the narration explains what we have just seen
the tone lurches from farce to tragedy
it takes itself far too seriously
the scares are all loud noises
the story is thin even for a short film
too many subplots are left dangling
the sentiment is laid on rather thick
it looks like a television pilot
the climax is a muddle
it falls a little short of its ambitions""".splitlines()

FORMS = "{}, and {}.", "{}, but {}.", "although {}, {}.", "{}; {}."
CALIBRATION_CLAUSES = 6
CALIBRATION_SENTENCES = 32


def _reviews(clauses, count):
    every = [form.format(a, b) for form in FORMS for a in clauses for b in clauses if a != b]
    return random.Random(0).sample(every, count)


def _manual():
    text = " ".join(" ".join(topics[key].split()) for key in sorted(topics))
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,'-]{30,160}\.", text)))
    return random.Random(0).sample(found, len(found))


def for_calibration():
    clauses = PRAISE[:CALIBRATION_CLAUSES] + BLAME[:CALIBRATION_CLAUSES]
    return _reviews(clauses, CALIBRATION_SENTENCES) + _manual()[:CALIBRATION_SENTENCES]


def held_out(count):
    clauses = PRAISE[CALIBRATION_CLAUSES:] + BLAME[CALIBRATION_CLAUSES:]
    return {
        "reviews": _reviews(clauses, count),
        "sentences of Python's manual": _manual()[CALIBRATION_SENTENCES:][:count],
    }
