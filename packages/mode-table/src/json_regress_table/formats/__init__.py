"""Reading files and DataFrames as tables, and writing tables for baselines and bundles."""
