"""What a caller does to running VMs as machines: power, snapshots, debugging and measuring."""
