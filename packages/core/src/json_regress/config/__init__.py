"""Rules: what they may hold, where they come from, and which mode and rules a pair of inputs gets."""
