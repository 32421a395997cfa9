#!/bin/sh
# Makes the image `etcd` from this host's etcd and etcdctl, and the libraries that they need.
set -eu
root=$(mktemp -d)
trap 'rm -r "$root"' EXIT
for program in "$(command -v etcd)" "$(command -v etcdctl)"; do
    install -D -t "$root/usr/bin" "$program"
    for library in $(ldd "$program" | grep -o '/[^ ]*'); do install -D "$library" "$root$library"; done
done
vclust image import "$root" etcd
