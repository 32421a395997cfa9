# Copy this to ~/.config/vclust/config.yaml, or to /etc/vclust/config.yaml for every user.
# Each setting is optional. From local-dir on, they show their defaults.

# Programs that are not on PATH. VCLUST_QEMU, VCLUST_ETCD and so on override these.
#qemu: /usr/libexec/qemu-kvm
#etcd: ~/opt/etcd/etcd
#busybox: ~/opt/busybox
#virtiofsd: ~/opt/virtiofsd

# The kernel of the tiny template, in place of the machine's own.
#kernel: ~/kernels/boot/vmlinuz

# The TCP ports on which a scheduler's job listens. Without it, those of Slurm's SrunPortRange, or any.
#port-range: 60001-63000

# The interface that carries the guests' traffic between hosts. * stands for any text.
#interface: ib0

# Sockets, etcd's data and warm images. It must be on this host's own storage, and outlive logout.
# VCLUST_LOCAL_DIR overrides it.
#local-dir: /tmp/vclust-%{uid}

# Records, logs and certificates of a scheduler's jobs. Login and compute nodes must share it.
# VCLUST_JOB_DIR overrides it.
#job-dir: ~/.local/state/vclust

# Your images, which those nodes must share too. VCLUST_IMAGE_DIR overrides it.
#image-dir: ~/.local/share/vclust/images
# The named volumes of Compose files. Compute nodes must share them too.
#volume-dir: ~/.local/share/vclust/volumes
# The programs that `vclust doctor --fix` fetches. Compute nodes must share them too.
#program-dir: ~/.local/share/vclust/programs

# Images for all users. `vclust image import --site` writes to the first.
#site-images: [/var/lib/vclust/images]

# false keeps every guest from the outside, whatever its template says.
#nat: true

# auto uses KVM where it works, and emulation (tcg) elsewhere.
#accelerator: auto

# Seconds that a VM may take to become ready; ten times that with a disk.
#boot-timeout: 60

# Seconds between TERM and KILL.
#grace-period: 5

# Seconds that the private etcd stays after its last use.
#etcd-idle-time: 5

# Disk for warm images. 0 turns warm start off.
#warm-cache-size: 2G

# What starts a task with --mpi, in its first VM. The task's own command follows.
#mpirun: mpirun -n %{slots} -machinefile %{machinefile}
