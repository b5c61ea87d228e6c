"""Each stage's code version, which enters its fingerprint.

Raise a stage's number when a change alters what it writes for the same inputs. They are not hashes of the
source, because then an upgrade that changed only a comment would retrain every model.
"""

REVISIONS = {
    "source": 1,
    "files": 1,
    "annotations": 1,
    "masks": 1,
    "splits": 1,
    "audit": 2,
    "profile": 1,
    "targets": 2,
    "search": 1,
    "model": 2,
    "predictions": 2,
    "metrics": 1,
    "report": 1,
    "submission": 1,
    "leaderboard": 1,
    "export": 1,
    "suggestions": 1,
}
