"""Tasks as users ask for them and choose among them."""
