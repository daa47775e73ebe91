"""The published models that pooling is checked on, and texts of many lengths and kinds."""

import numpy as np

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "a",
    "",
    "  I LOVED this film!\n",
    "What a dull, tedious waste of two hours. " * 9,
    "Ça coûte 5 € à 東京 🦊",
]
TOO_LONG = "It goes on and on, and " * 100 + "then it ends."


def assert_close(got, wanted):
    assert np.shape(got) == np.shape(wanted)
    np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), rtol=0, atol=1e-4)


def ask(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()
