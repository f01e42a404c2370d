"""What is kept on disk. Nothing here is sent.

    checkpoint.py   a run's state at the coordinator
    standing.py     a standing federation's, and its members'
    store.py        a site's
    models.py       a model's folder

A file of an earlier format is migrated as it is opened, so no other code knows that it was old.
"""
