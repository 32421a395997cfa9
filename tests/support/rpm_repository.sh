#!/bin/sh
# Makes a dnf repository in /var/tmp/repository, of Debian's programs where RHEL would have them.
# It runs in a Debian root with rpm and dnf. Its key is left in ~/key.asc.
set -eu
mkdir -p /var/tmp/repository /var/tmp/making
cd /var/tmp/making
python - <<'END'
from pathlib import Path
from vclust.model.report import Reporter
from vclust.programs.apt import Apt
apt = Apt(Path.cwd(), Reporter())
names = ["qemu-system-x86", "qemu-utils", "busybox-static"]
apt.unpack(apt.download_with_needs(names), Path.cwd() / "debian")
END

# Arguments: its name, what it requires, and pairs of files and their directory in the package.
package() {
    name=$1 requires=$2
    shift 2
    while [ $# != 0 ]; do
        mkdir -p "$name/$2"
        # shellcheck disable=SC2086
        (cd debian && cp -RL $1 "../$name/$2")
        shift 2
    done
    cat >spec <<END
Name: $name
Version: 1
Release: 1
Summary: test
License: none
AutoReqProv: no
${requires:+Requires: $requires}
%description
%install
cp -R $PWD/$name/usr %{buildroot}
%files
/usr/*
END
    rpmbuild --quiet -bb -D '__os_install_post %{nil}' -D '_binary_payload w1.zstdio' \
        -D '_build_id_links none' -D "_topdir $PWD/top" -D '_rpmdir /var/tmp/repository' spec
}
find debian -xtype l -delete
lib=x86_64-linux-gnu
package glibc '' "lib/$lib/*.so*" usr/lib64
package libraries glibc "usr/lib/$lib/*.so*" usr/lib64
package seabios-bin '' 'usr/share/seabios/*' usr/share/seabios
package qemu-img libraries usr/bin/qemu-img usr/bin
package qemu-kvm-common libraries usr/lib/qemu/virtiofsd usr/libexec \
    'usr/share/qemu/*' usr/share/qemu-kvm "usr/lib/$lib/qemu/*" usr/lib64/qemu-kvm
mv debian/usr/bin/qemu-system-x86_64 debian/qemu-kvm
package qemu-kvm-core 'qemu-kvm-common seabios-bin' qemu-kvm usr/libexec
package busybox '' bin/busybox usr/sbin

gpg --quiet --batch --passphrase '' --quick-generate-key packager rsa2048
gpg --armor --export packager >~/key.asc
createrepo_c --quiet /var/tmp/repository
