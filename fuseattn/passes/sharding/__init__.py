"""Takes the DTensors that a site reads. Gives a `Sharding`: the part of the loop variables that this rank computes."""
