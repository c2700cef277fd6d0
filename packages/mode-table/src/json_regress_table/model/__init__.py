"""What every input becomes: a table whose columns are read one at a time, as Arrow arrays."""
