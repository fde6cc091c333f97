"""Takes a `Match`. Gives a wider one, whose spec also holds a prologue, an epilogue or the reading of a cache."""
