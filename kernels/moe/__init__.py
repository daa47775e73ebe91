"""Mixture of experts: routing, and a product for each expert's rows."""
