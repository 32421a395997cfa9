"""Where guests' writes go on the host: persistent drives, named volumes, and scratch space."""
