"""The tokenizer stage: checks a request against the model, and turns it into jobs for executors."""
