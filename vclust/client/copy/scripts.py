"""The rank's half of a copy. It is shell, so that it needs nothing of the rank's agent."""

PRELUDE = r"""
PATH=$PATH:/run/vclust/runtime/bin:/.vclust/bin
unset CDPATH TAR_OPTIONS
prefix=.vclust

unstage() {
    trap '' TERM HUP PIPE
    rm -rf "$work" 2>/dev/null || { chmod -R u+rwx "$work"; rm -rf "$work"; }
}

# Makes $work in the directory $1, for as long as this shell or subshell lasts. A signal may come
# at any moment, so the directory is made last. The rank keeps VMs that share a mount apart.
stage() {
    work=$(mktemp -u "$1/$prefix.$VCLUST_RANK.XXXXXX") || exit
    trap 'unstage; exit 1' TERM HUP PIPE
    trap unstage EXIT
    (umask 077; exec mkdir "$work") || exit # busybox's -m would drop an inherited set-gid bit
}
"""

# Arguments: the target; the name of the one source, if that may take the target's name; how the
# directories for unfinished work begin; and whether that source is a `file` or a `tree`.
# All is unpacked beside the target first, and then renamed into place. Other VMs may be doing the
# same in one mount.
RECEIVE = r"""
prefix=$3
fail() { printf '%s\n' "$1" >&2; exit 1; }
exists() { [ -e "$1" ] || [ -L "$1" ]; }
is_tree() { [ -d "$1" ] && [ ! -L "$1" ]; }
device() { stat -Lc %d "$1"; }

put() {
    if is_tree "$1"; then
        put_tree "$1" "$2"
    elif is_tree "$2" || { [ -d "$2" ] && [ ! -L "$1" ]; }; then
        fail "cannot overwrite the directory $2 with a file"
    elif [ -L "$1" ] || [ ! -f "$1" ]; then
        { [ ! -d "$2" ] || rm "$2"; } && mv -f "$1" "$2"
    elif [ -e "$2" ] && [ ! -f "$2" ]; then
        cat "$1" >"$2"
    elif [ -L "$2" ] && [ -f "$2" ]; then
        real=$(readlink -f "$2") &&
            (stage "${real%/*}/"; cp -p "$1" "$work/it" && mv -f "$work/it" "$real")
    else
        mv -f "$1" "$2"
    fi
}

# A directory cannot be renamed if it is read-only, or if another VM has been quicker.
put_tree() (
    if [ -d "$2" ]; then merge "$1" "$2"; exit; fi
    ! exists "$2" || [ -d "$2" ] || fail "cannot overwrite the file $2 with a directory"
    mv -T "$1" "$2" 2>/dev/null && exit
    mode=$(stat -c %a "$1") time=$(stat -c %Y "$1")
    mkdir -p "$2" && merge "$1" "$2" && touch -d "@$time" "$2" && chmod "$mode" "$2"
)

merge() (
    from=$1 to=$2
    if [ "$(device "$from")" != "$(device "$to")" ]; then # only a rename is all or nothing
        stage "$to"
        cp -a "$from" "$work/it" || exit
        from=$work/it
    fi
    chmod u+w "$from"
    set --
    for path in "$from"/* "$from"/.[!.]* "$from"/..?*; do
        exists "$path" || continue
        place=$to/${path##*/}
        if is_tree "$path" || [ -L "$place" ] || { [ -e "$place" ] && [ ! -f "$place" ]; }; then
            put "$path" "$place" || exit
        else
            set -- "$@" "$path"
        fi
        [ $# -lt 200 ] || { mv -f "$@" "$to/" || exit; set --; }
    done
    [ $# = 0 ] || mv -f "$@" "$to/"
)

unpack() { stage "$1"; (cd "$work" && tar -xof -) || exit; }

[ "$2" != . ] || [ -d "$1" ] || mkdir "$1" || [ -d "$1" ] || exit
if [ -d "$1" ]; then
    if [ -n "$2" ] && [ "$2" != . ] && [ "$4" = tree ] && [ -d "$1/$2" ]; then
        unpack "$1/$2" # its parent may be closed
        merge "$work/$2" "$1/$2"
    else
        unpack "$1"
        merge "$work" "$1"
    fi
elif [ -z "$2" ]; then
    fail "$1 is not a directory"
elif [ "$4" = file ] && [ -e "$1" ] && [ ! -f "$1" ]; then
    tar -xOf - >"$1"
else
    parent=$(dirname "$1")
    [ -d "$parent" ] || fail "there is no directory $parent"
    unpack "$parent"
    put "$work/$2" "$1"
fi
"""

# Arguments: a directory, and names in it that each begin with `./`.
SEND = """
parent=${1%/}
shift
for name; do
    path=$parent/${name#./}
    [ -e "$path" ] || [ -L "$path" ] || { echo "there is no ${path%/.}" >&2; exit 1; }
done
cd "$parent/" || exit
# The files of /proc, /sys, cgroups, debugfs and tracefs have no true size, which tar goes by.
for kind in $(stat -fc %t "$@" 2>/dev/null); do
    case $kind in 9fa0 | 62656572 | 63677270 | 27e0eb | 64626720 | 74726163)
        stage "${TMPDIR:-/tmp}"
        cp -R "$@" "$work" && cd "$work" && tar -cf - "$@"
        exit
    esac
done
exec tar -cf - "$@"
"""

# Arguments: a path, and a pattern for the case that no file has that path. Prints what there is.
LIST = r"""
IFS=
if [ -e "$1" ] || [ -L "$1" ]; then printf '%s\0' "$1"; exit; fi
for path in $2; do
    if [ -e "$path" ] || [ -L "$path" ]; then printf '%s\0' "$path" || exit; fi
done
"""
