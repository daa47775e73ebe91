"""New weights for a running server. An executor copies and checks them while it serves, and then restarts.

So an update needs no memory for two models, and leaves nothing of the old weights: no cache, state or graph.
"""
