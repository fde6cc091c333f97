"""Facts about expressions, and forms of them that a kernel evaluates faster."""
