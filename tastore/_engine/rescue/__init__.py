"""Reading what is left of an array that no longer opens."""
