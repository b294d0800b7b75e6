"""Reading and checking a spec."""
