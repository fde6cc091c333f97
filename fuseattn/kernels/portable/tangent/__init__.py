"""The forward-mode derivative."""
