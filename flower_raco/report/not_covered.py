"""What the guarantee leaves out. The report lists this, and `make docs` writes it to the manual."""

NOT_COVERED = {
    "A site on a stock SuperNode": "It runs whatever code the coordinator sends, which can read "
    "its records and every key in its reach, a serving key too. Even with ours, the time of its "
    "replies can tell whether one record is there.",
    "A serving site's machine, if it is overloaded or shared": "A missed deadline, or a lack of "
    "memory or disk, tells that the work was large. Someone who shares the machine may see when it "
    "is busy.",
    "What an operator decides or says": "That includes whether a job is approved, the ceiling on "
    "rows, the names of the columns, whether the file is well-formed, and any check that the site "
    "file turns off.",
    "A person who is at several sites": "At k sites, their influence is k times larger under "
    "secure or trusted, and the k sites' costs add up under local.",
    "What was taken from private data and treated as public": "That is a drafted schema, settings "
    "chosen by looking at private results outside tune, and pretrained or initial weights that "
    "were made from such data and not given as a run.",
    "A network, an encoder or a loader that ties records together": "Networks and encoders are "
    "tested for that on synthetic records. A test is not a proof.",
    "The published QOP, unless its conditions hold": "Its report lists them, and calls its epsilon "
    "conditional.",
    "Other trainings on the same records": "A report's total counts only the descriptions and runs "
    "behind its result. A ledger counts all that it was charged.",
    "What the holder of the data is shown": "That is the exact figures from --test and evaluate, "
    "a model from adapt, and warnings and errors about files.",
}
"""Each thing that the guarantee does not cover, with its explanation."""
