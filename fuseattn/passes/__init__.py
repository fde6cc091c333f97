"""Finds attention in an FX graph and replaces it with the operator. `pipeline.rewrite` runs the stages.

    FX graph -trace-> Trace -match-> Match -absorb-> Match -planning-> Choice -rewrite-> FX graph

`index` and `sharding` serve the matcher. `listing` finds the sites that it misses, and `traffic` counts bytes.
Each site ends as an `Outcome`. Nothing here imports the kernels, the runtime or the report.
"""
