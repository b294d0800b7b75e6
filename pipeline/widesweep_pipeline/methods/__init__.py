"""One file per method. Each defines `METHOD`, which the registry finds by the file's name."""
