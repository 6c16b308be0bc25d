"""What the guarantee leaves out. The report lists this, and `make docs` writes it to the manual."""

NOT_COVERED = {
    "A site on a stock SuperNode": "It runs whatever code the coordinator sends. Even with ours, "
    "the time of its replies can tell its size, and with a job chosen for the purpose, whether one "
    "record is there.",
    "A serving site's overruns, and the load on its machine": "A missed deadline, which the site "
    "logs, tells that a round's work was long. With some networks, a coordinator can bring that "
    "about for records of its choice. Someone who shares the machine, or can time another of its "
    "services, may see when it is busy.",
    "What an operator decides or says": "That includes whether a job is approved, and the ceiling "
    "on the site's rows.",
    "A site that runs out of memory or disk": "That tells of its size, or that its network failed "
    "on a record. Its limits are there to keep every job within its means, but cannot bound a "
    "network that sizes an array by a record's values, or on a GPU computes an index from them: "
    "one record could then fail its rounds.",
    "A person who is at several sites": "At k sites, their influence is k times larger under "
    "secure or trusted, and the k sites' costs add up under local.",
    "What was taken from private data and treated as public": "That is a drafted schema, settings "
    "chosen by looking at private results outside tune, and pretrained weights or an anchor that "
    "were made from such data.",
    "A network or a loader that ties records together": "A site tries its network on made-up "
    "records for any mixing, down to the last bit. That is a test of the model and of the "
    "installed PyTorch, not a proof.",
    "A site's column names, and whether its file opens": "It takes no part in a job that names a "
    "column which it lacks, nor in any if its file is damaged as a whole.",
    "The published QOP, unless its conditions hold": "Its report lists them, and calls its epsilon "
    "conditional.",
    "Other trainings on the same records": "Each has a cost of its own, as has a run that this one "
    "started from. A ledger keeps the total.",
    "What the holder of the data is shown": "That is the exact figures from --test and evaluate, "
    "a model from adapt, and warnings and errors about files.",
    "Replies that flower-raco 0.1 sent": "Their rounding could give a record away to the "
    "coordinator. This includes the first rounds of a training that began under that version.",
}
"""Each thing that the guarantee does not cover, with its explanation."""
