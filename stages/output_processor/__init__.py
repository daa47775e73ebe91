"""The stage that decides when a sample has finished."""
