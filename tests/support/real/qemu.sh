#!/bin/bash
# QEMU, tuned for a whole host. It gets room for all the code that it translates, and none of the
# CPU features that Linux prefers but that are slow to emulate. With xsave, which goes wrong in a
# nested guest, a program there would crash on its first signal.
set -- "${@/tb-size=128/tb-size=768}"
set -- "${@/#max,/max,erms=off,fsrm=off,pku=off,pks=off,smap=off,avx=off,avx2=off,xsave=off,}"
exec "${VCLUST_QEMU:-qemu-system-x86_64}" "$@"
