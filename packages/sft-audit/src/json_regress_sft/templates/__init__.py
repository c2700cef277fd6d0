"""Roles from a chat template: learn its markers from probe conversations, then scan token ids for them."""
