"""A job on simulated hosts, with a real launcher and real clients.

`python -m tests.support.wide HOSTS FILES COMMAND...` is `vclust alloc host:HOSTS -- COMMAND...`
with a rank on each host. FILES is the hard limit on open files of all but those hosts, which
leave what they have counted in ./counts.json.
"""
