"""Array utilities that are the same on every platform."""
