"""From logits to tokens: masks, penalties, the thinking budget, top-k and top-p, the draw, and drafts."""
