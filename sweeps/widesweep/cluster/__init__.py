"""Clients, workers, and what runs on them. Dask's scheduler imports this, so it stays light."""
