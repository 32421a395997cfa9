"""Describes trees of files, in a directory or on a disk, so that two can be compared.

A disk is read by e2fsprogs, which shares no code with vclust.
"""

import hashlib
import os
import re
import stat
import subprocess
from collections import defaultdict
from unittest.mock import patch

from vclust.images.containers import sources


def _with_links(facts, inodes):
    for path in facts:
        facts[path]["links"] = next(sorted(it) for it in inodes.values() if path in it)
    return facts


def of_directory(top):
    facts, inodes = {}, defaultdict(list)
    for path in (top, *top.rglob("*")):
        found, name = path.lstat(), "/" + str(path.relative_to(top)).removesuffix(".")
        inodes[found.st_ino].append(name)
        names = os.listxattr(path, follow_symlinks=False)
        facts[name] = {
            "mode": found.st_mode,
            "owner": (found.st_uid, found.st_gid),
            "attributes": {it: os.getxattr(path, it, follow_symlinks=False) for it in names},
        }
        if stat.S_ISREG(found.st_mode):
            content = hashlib.sha256(path.read_bytes()).hexdigest()
            facts[name] |= {"content": content, "time": found.st_mtime_ns}
        elif stat.S_ISLNK(found.st_mode):
            facts[name]["content"] = os.readlink(path)
        elif found.st_rdev:
            facts[name]["content"] = os.major(found.st_rdev), os.minor(found.st_rdev)
    return _with_links(facts, inodes)


def of_source(source, work, size=64 << 20):
    """The tree that vclust makes of a source, on a disk that is small enough to check quickly."""
    with patch.object(sources, "ROOT_SIZE", size):
        sources.Conversion(work / "disk", lambda _: None).run(str(source), "", "it")
    return of_disk(work / "disk", work)


def check_disk(disk, work):
    """Return it as a raw file, once qemu-img and e2fsck have found nothing wrong."""
    raw = work / "raw"
    subprocess.run(["qemu-img", "check", "-q", disk], check=True)
    subprocess.run(["qemu-img", "convert", "-O", "raw", disk, raw], check=True)
    _debugfs(raw, ["mkdir lost+found"], "-w")
    found = subprocess.run(["/usr/sbin/e2fsck", "-fn", raw], capture_output=True, text=True)
    assert (found.returncode, "? no" in found.stdout) == (0, False), found.stdout
    return raw


def _debugfs(raw, commands, *options):
    """The output of each command."""
    argv = ["/usr/sbin/debugfs", *options, "-f", "-", raw]
    script = "".join(f"{command}\n" for command in commands)
    said = subprocess.run(argv, input=os.fsencode(script), capture_output=True, check=True).stdout
    return [part.partition("\n")[2] for part in os.fsdecode(said).split("debugfs: ")[1:]]


def of_disk(disk, work):
    return of_raw(check_disk(disk, work), work)


def of_raw(raw, work):
    numbers, modes, waiting = {"/": 2}, {"/": None}, ["/"]
    while level := waiting:
        waiting = []
        listings = _debugfs(raw, [f"ls -p <{numbers[it]}>" for it in level])
        for above, listing in zip(level, listings, strict=True):
            for number, mode, name in re.findall(
                r"(?m)^/([1-9]\d*)/(\d+)/-?\d+/-?\d+/([^/]+)/", listing
            ):
                if name not in (".", "..", "lost+found"):
                    numbers[path := os.path.join(above, name)] = int(number)
                    modes[path] = int(mode, 8)
                    waiting += [path] * stat.S_ISDIR(modes[path])
    facts, inodes, dumps = {}, defaultdict(list), work / "dumps"
    dumps.mkdir()
    stats = _debugfs(raw, [f"stat <{number}>" for number in numbers.values()])
    commands, later = [], []
    for (path, number), text in zip(numbers.items(), stats, strict=True):
        inodes[number].append(path)
        mode = modes[path] or stat.S_IFDIR | int(re.search(r"Mode: +(\d+)", text)[1], 8)
        owner = re.search(r"User: *(-?\d+) +Group: *(-?\d+)", text).groups()
        own = facts[path] = {"mode": mode, "owner": tuple(int(it) % 2**32 for it in owner)}
        own["attributes"] = {}
        for index, name in enumerate(re.findall(r"(?m)^  (\w+\.\S+) \(\d+\)", text)):
            commands.append(f"ea_get -f {dumps}/{number}.{index} <{number}> {name}")
            later.append((own["attributes"], name, f"{number}.{index}", bytes))
        if link := re.search(r'Fast link dest: "(.*)"', text):
            own["content"] = link[1]
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            commands.append(f"dump <{number}> {dumps}/{number}")
            later.append(
                (own, "content", str(number), _hash if stat.S_ISREG(mode) else os.fsdecode)
            )
        elif device := re.search(r"Device major/minor number: (\d+):(\d+)", text):
            own["content"] = int(device[1]), int(device[2])
        if stat.S_ISREG(mode):
            low, finer = (int(it, 16) for it in re.search(r"mtime: 0x(\w+):(\w+)", text).groups())
            own["time"] = ((low ^ 2**31) - 2**31 + (finer % 4 << 32)) * 10**9 + (finer >> 2)
    _debugfs(raw, commands)
    for place, key, name, convert in later:
        place[key] = convert((dumps / name).read_bytes())
    return _with_links(facts, inodes)


def _hash(data):
    return hashlib.sha256(data).hexdigest()
