"""Compare JSON and JSON Lines under path rules."""
