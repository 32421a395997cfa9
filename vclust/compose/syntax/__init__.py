"""The keys of the Compose specification: their forms, and what vclust makes of each."""
