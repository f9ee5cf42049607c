"""The library: the plumbing that the numbered scripts share. It imports none of them, and not common.py."""
