"""Records, checkpoints and the Zarr view of a widesweep store. Not a public API."""
