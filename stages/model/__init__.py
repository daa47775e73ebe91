"""What every stage knows of a model: its files, config, vocabulary, markers and fingerprint."""
