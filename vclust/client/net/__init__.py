"""What a caller does to a cluster's network: faults and captures."""
