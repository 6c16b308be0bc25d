"""A site: the party that holds records, and answers a coordinator with noisy sums.

The coordinator is not trusted. Assume that it picks any job and any request, and that it reads
every bit of every reply, every refusal and every delay. Each module answers one such threat. They
are listed in a good order for reading:

- `protocol`: a message that is malformed or oversized, or whose numbers would let one record move a
  sum by more than the noise allows for.
- `policy`: a plan or a roster that the operator does not allow, such as one with invented peers.
- `site`: a round that is not charged to the privacy budget, or is asked for twice. This module
  fixes the order in which a round is checked, charged and computed.
- `summation`: a sum that one person can move by more than the noise allows for.
- `client_app`: private values in the text of an error.
- `site_file`: a job that probes records by choosing how they are parsed, or which code runs.
- `snapshots`: records that change in the middle of a run.

A site on a stock Flower SuperNode uses only those modules. It runs whatever app the coordinator
sends, and does not hide how long it works. A *serving* site (`flower-raco site serve`) runs only
its own code, and adds these:

- `approvals`: a plan that the operator has not seen, or more runs than were agreed.
- `pending`: an approval that depends on what one row holds, or a table too large for its deadlines.
- `serving`: what the time of a reply reveals. It ties the other modules together.
- `deadlines`: the same timing threat. It sets a deadline for each round, and waits for it.
- `worker`: the traces that records leave in a process, which later delays would reveal.
- `subnormals`: model weights that are chosen to make the arithmetic on one record slow.

A *plan* lists every noisy sum that a run may ask for. A *release* is one set of those sums over one
sample, and a *round* is one request for a release. The *roster* lists the sites of a run, with
their public keys. A *snapshot* is a stored copy of a site's encoded records. In this package, a
parameter called `training` is the id of a run.
"""
