"""`tokenbus trace` and `tokenbus replay`: what became of one request, and which stage is to blame."""
