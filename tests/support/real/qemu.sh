#!/bin/bash
# QEMU, tuned for a whole host: room for all the code that it translates, and none of the CPU
# features that Linux prefers but that are slow to emulate.
set -- "${@/tb-size=128/tb-size=768}"
set -- "${@/#max,la57=off/max,la57=off,erms=off,fsrm=off,pku=off,pks=off,smap=off,avx=off,avx2=off}"
exec "${VCLUST_QEMU:-qemu-system-x86_64}" "$@"
