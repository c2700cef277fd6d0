"""The trajectory format: reading, validating and writing steps."""
