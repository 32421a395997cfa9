"""A TCP connection between two VMs, whose state shows whether both have kept theirs."""

# One shell on vm0 keeps a count in its memory, and answers on one connection from vm1.
CONVERSATION = """
vclust run -w vm0 -- sh -c 'nc -l -p 7000 -e sh -c "while read n; do echo \\$((s += n)); done" \\
    >/dev/null 2>&1 & until netstat -ltn | grep -q :7000; do usleep 50000; done'
vclust run -w vm1 -- sh -c 'mkfifo /to /from; nc vm0 7000 <>/to 1<>/from 2>/dev/null &'
"""


def say(number):
    return f"vclust run -w vm1 --timeout 60 -- sh -c 'echo {number} >/to; head -1 /from'"


# Prints two checksums, of what vm1 has sent and of what vm0 has got. It takes large TCP segments.
TRANSFER = """
vclust run -w vm0 -- sh -c 'nc -l -p 7001 -e sh -c "head -c 2000000 | md5sum" >/dev/null 2>&1 &
    until netstat -ltn | grep -q :7001; do usleep 50000; done'
vclust run -w vm1 --timeout 120 -- sh -c 'head -c 2000000 /dev/urandom >/sent; md5sum </sent
    nc vm0 7001 </sent'
"""
# Prints whether vm0's card may leave checksums and TCP's segmentation to the host: 11, or 00.
OFFLOADS = "vclust run -w vm0 -- cut -c1,12 /sys/class/net/eth0/device/features"
