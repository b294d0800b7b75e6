"""From a spec to the points that a store lacks."""
