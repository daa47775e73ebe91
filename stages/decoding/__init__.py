"""From token ids to text: the logic that the output processor and the detokenizer share."""
