"""What a site means. This package imports no other part of fuseattn."""
