"""A TCP connection between two VMs, whose state shows whether both have kept theirs."""

# One shell on vm0 keeps a count in its memory, and answers on one connection from vm1.
CONVERSATION = """
vclust run -w vm0 -- sh -c 'nc -l -p 7000 -e sh -c "while read n; do echo \\$((s += n)); done" \\
    >/dev/null 2>&1 & until netstat -ltn | grep -q :7000; do usleep 50000; done'
vclust run -w vm1 -- sh -c 'mkfifo /to /from; nc vm0 7000 <>/to 1<>/from 2>/dev/null &'
"""


def say(number):
    return f"vclust run -w vm1 --timeout 60 -- sh -c 'echo {number} >/to; head -1 /from'"
