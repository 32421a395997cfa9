"""Breaking a cluster on purpose: its network, its VMs' power, and its snapshots."""
