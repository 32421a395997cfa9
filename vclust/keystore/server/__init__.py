"""The etcd servers that vclust starts itself: one for a user, or one for a job."""
