"""One reader for each format. Each checks the whole structure, and leaves the values for later."""
