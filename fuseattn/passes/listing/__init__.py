"""Takes a `Trace` and what the matcher has judged. Gives each remaining attention, with why it is unfused."""
