"""The public Python interface: the names in `vclust.__all__`."""
