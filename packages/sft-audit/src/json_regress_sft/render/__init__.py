"""An audit as people read it: text for a terminal, and the blocks of a page."""
