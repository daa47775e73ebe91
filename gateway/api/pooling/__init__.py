"""The routes that give a vector for each input: embeddings, labels and scores."""
