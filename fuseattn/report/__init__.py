"""What was fused, what was declined and why."""
