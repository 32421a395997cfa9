"""The queue of tasks inside a cluster. It lives in the launcher."""
