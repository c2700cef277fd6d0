"""Mode `table`: Parquet, Arrow, CSV and DataFrames. `docs/table.md` is its manual."""
