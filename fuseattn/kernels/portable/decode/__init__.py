"""Split-K and stream-K decode."""
