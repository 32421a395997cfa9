# A sample of /etc/vclust/batch.yaml; `vclust admin init` writes the real one. A user's own
# ~/.config/vclust/batch.yaml replaces it for that user; the setup helper reads only the site's.

# The backend that allocations use without --backend: local, slurm or drmaa.
type: local

settings:
  # The members of the site's etcd, as HOST or HOST:PORT. With none, each user gets a private etcd.
  etcd-servers:
    - etcd1.example.org
    - etcd2.example.org
    - etcd3.example.org
  etcd-client-port: 2379

  # http or https. Passwords are sent over http only to the loopback.
  etcd-protocol: https
  etcd-ca-cert: /etc/vclust/etcd-ca.pem

  # For an etcd with --client-cert-auth. Every user must be able to read both, and the
  # certificate's common name must not be an etcd user.
  #etcd-client-cert: /etc/vclust/etcd-client.pem
  #etcd-client-key: /etc/vclust/etcd-client.key

  # Releases that have known permission advisories, and whose build here has the fixes.
  # `vclust admin init --etcd-is-patched` writes this.
  #etcd-patched: [3.5.16]

  # none, password (handed out by the helper) or munge (handed out by vclust-broker).
  etcd-auth-type: password
  #munge-brokers: [admin1.example.org, "admin2.example.org:2381"]
  #munge-socket: /run/munge/munge.socket.2

  # The root helper, at the path that the sudo rules or the plugin have.
  setup-helper: /opt/vclust/bin/vclust-setup

  # For `type: slurm`: whether Slurm has vclust's plugin, and the name under which this Slurm
  # cluster's jobs are in etcd.
  spank-plugin: false
  slurm-cluster: slurm

  # These take effect at the next `vclust admin init`. Write none if etcd compacts by itself.
  etcd-compaction: hourly
  #sudo-group: hpcusers

  # Options for salloc and sbatch, such as [--partition=kvm]. A user's own win over them.
  batch-args: []

  # For Grid Engine and PBS. The parallel environment is a name, or a template of qsub's options.
  #queue: all.q
  #parallel-environment: -pe mpi %{slots}
  #native-specification: -l h_vmem=4G
  #drmaa-library: /opt/sge/lib/lx-amd64/libdrmaa.so

  # What starts node agents on a job's other hosts: ssh, qrsh, pbsdsh, aprun, or a template.
  #launcher: ssh
