"""The programs that vclust runs: finding them, and fetching those that a host lacks."""
