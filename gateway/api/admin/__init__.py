"""Routes for operators: health, metrics, control, adapters and the inspector."""
