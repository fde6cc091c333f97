"""Takes a `Match` and a `Choice` of how to call it. Puts the operator into the FX graph, in place of the region."""
