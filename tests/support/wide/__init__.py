"""A job on simulated hosts, with a real launcher and real clients.

`python -m tests.support.wide HOSTS FILES COMMAND...` is `vclust alloc host:HOSTS -- COMMAND...` with
a rank on each host, and with FILES as the hard limit on open files of all but those hosts. They
leave what they have counted in ./counts.json.
"""
