"""`vclust task` and its subcommands."""
