"""Parameters: their rules, and how they resolve to one point."""
