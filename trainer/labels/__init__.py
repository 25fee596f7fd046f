"""Which labels to believe, and in what order to learn them. Functions on arrays only."""
