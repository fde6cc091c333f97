"""How the pass joins `torch.compile`: the backend, what it sets in Inductor, and `explain`, which only observes."""
