"""The processes that serve a VM's shares, and what confines them."""
