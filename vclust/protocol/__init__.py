"""The typed messages between host-side processes, and the RPC that carries them."""
