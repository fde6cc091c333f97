"""Prefill for Blackwell, in plain Triton. The compiler writes its barriers and places its tiles in tensor memory."""
