"""What the privacy guarantee does not cover. Every report lists it, and so does docs/privacy.md.

After changing the list, run docs/write_not_covered.py.
"""

NOT_COVERED = {
    "A site on a stock SuperNode": "Flower's standard client runs whatever code the coordinator "
    "sends. That code can read the site's records and every key within its reach, including the "
    "key of a serving site. Even with this project's code, the timing of the replies can reveal "
    "whether one record is present.",
    "A serving site's machine, if it is overloaded or shared": "A missed deadline, or running out "
    "of memory or disk, reveals that the work was large. Someone who shares the machine may see "
    "when it is busy.",
    "What a site's operator decides or says": "This includes whether a job is approved, the limit "
    "on the number of rows, the names of the columns, whether the data file is well-formed, and "
    "any check that the site file turns off.",
    "A person whose records are at several sites": "At k sites, the person's influence is k times "
    "larger in the secure and trusted modes. In the local mode, the k sites' privacy costs add up.",
    "Anything taken from private data and then treated as public": "This means a schema drafted "
    "from the data, settings chosen by looking at private results other than through the tune "
    "command, and pretrained weights, initial weights or another model's scores that were made "
    "from private data and not given as an earlier run.",
    "Weights that were fitted to these records": "The guarantee takes each record's weight as "
    "given. If the weights were computed from these records, as by raking, post-stratification or "
    "balancing the classes, one record also changes the others' weights. Epsilon does not count "
    "that, nor a max that was read from the data.",
    "A network, an encoder or a data loader that lets one record affect another": "Networks and "
    "encoders are tested for this on synthetic records, but a test is not a proof.",
    "The published QOP algorithm, unless its conditions hold": "Its report lists the conditions, "
    "and marks its epsilon as conditional.",
    "Other training runs on the same records": "A report's total counts only the private queries "
    "and earlier runs that its result builds on. A site's ledger, its account of privacy spent, "
    "counts everything that was charged to it.",
    "What is shown to the data owner": "This means the exact results of --test and evaluate, a "
    "model made by adapt, and warnings and errors about data files.",
}
"""Each thing that the guarantee does not cover, with its explanation."""
