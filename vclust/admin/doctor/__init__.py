"""`vclust doctor`: checks of a host, each with the fix for what it finds."""
