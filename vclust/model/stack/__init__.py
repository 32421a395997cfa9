"""A stack: the services of a Compose file, and the networks that join a cluster's VMs."""
