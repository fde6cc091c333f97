"""Takes an FX graph and example inputs. Gives a `Trace`: the ATen values that a run on fake tensors makes."""
