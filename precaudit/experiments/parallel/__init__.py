"""One process against many: the strategies, and the ranks that run them."""
