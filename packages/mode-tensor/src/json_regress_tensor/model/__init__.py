"""What a tensor is: its dtype, its shape, and values that are read a block at a time."""
