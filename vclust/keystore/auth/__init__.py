"""etcd's accounts and passwords at a site."""
