"""Multi-head latent attention over a compressed cache, and the indexer that makes it sparse."""
