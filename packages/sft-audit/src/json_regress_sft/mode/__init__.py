"""The `sft` comparison mode: the same samples, the same in every column, and no new finding."""
