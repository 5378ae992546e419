"""Addresses, readers, the result format and the safe writer."""
