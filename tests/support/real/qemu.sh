#!/bin/bash
# QEMU, tuned for a whole host. It gets room for all the code that it translates, and none of the
# CPU features that Linux prefers but that are slow to emulate. QEMU 7.2 gets two more wrong: xsave
# in a nested guest, and now and then the flags after cmpxchg16b, which crashes Linux 6.12.
without=$(printf '%s=off,' erms fsrm pku pks smap avx avx2 xsave cx16)
set -- "${@/tb-size=128/tb-size=768}"
set -- "${@/#max,/max,$without}"
exec "${VCLUST_QEMU:-qemu-system-x86_64}" "$@"
