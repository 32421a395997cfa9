# /etc/vclust/resources.yaml: named sets of networks and devices, which users choose with --resource-set.
# A VM gets one card for each network of its set, in this order.

# With no network of the site's, a cluster's traffic crosses hosts in user space, over TLS.
default:
  networks: []
  default: true

# In the kernel, and not encrypted. It needs nftables on the compute nodes.
vxlan:
  networks: [private]

# For a user who wants TLS whichever set is the default.
encrypted:
  networks: []

# Each VM gets one of these PCI devices. Under Slurm, `gpu` is the name of their GRES.
# gpu:
#   devices:
#     gpu:
#       addresses: [0000:3b:00.0, 0000:d8:00.0]
