"""The pages for reviews: the queue, one review, and several at once."""
