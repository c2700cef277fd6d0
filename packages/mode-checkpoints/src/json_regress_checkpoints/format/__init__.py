"""What a recording is, and how it is recognised, read and written."""
